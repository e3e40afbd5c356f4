"""A site's enrolment and updates as functions of explicit state. `SiteClient` adds the ledger's checks to them."""

from dataclasses import dataclass

from wardround.encoders.pretrained import encode_probes
from wardround.encoders.weights import compute_weights_digest
from wardround.federation.messages import PROBE_PREFIX, RELEASED_PREFIX, RoundConfig, UpdateHeader
from wardround.federation.phases import Phase
from wardround.methods.protocol import Method, ServerState, Site
from wardround.models.classifier import Tensors
from wardround.privacy.enrollment import check_remaining_sites, sign_enrollment
from wardround.privacy.keys import SiteKeys, generate_secret
from wardround.privacy.noise import FULL_NOISE, compute_first_share, compute_retry_share, get_min_site_count
from wardround.privacy.release import GaussianMechanism
from wardround.privacy.secure_aggregation import add_masks
from wardround.serialization import TensorFile, add_prefix
from wardround.study import Enrollment, validate_config


@dataclass(frozen=True)
class UpdateResult:
    """An update, the state that stays at the site for the next round, and the fraction of the budget spent."""

    update: TensorFile
    client_state: Tensors
    budget_fraction: float


def create_enrollment(method: Method, site: Site, keys: SiteKeys) -> tuple[Enrollment, float]:
    """Return a site's enrolment and the fraction of the budget spent. It is not masked, so it has the full noise."""
    mechanism = GaussianMechanism(method.study.privacy, site.name, 1, generate_secret(), FULL_NOISE)
    if method.study.privacy.level == "private":
        method.compute_enrollment(site, mechanism)
    return sign_enrollment(method.study, keys, mechanism), mechanism.spent


def create_update(
    phase: Phase,
    config: RoundConfig,
    state: ServerState,
    site: Site,
    keys: SiteKeys | None,
    secret: bytes,
    dropped_count: int = 0,
) -> UpdateResult:
    """Compute a site's update, then noise, mask and sign it.

    Args:
        phase: The study and the method.
        config: The round's config.
        state: The state that the round starts from.
        site: The site's name, records and client state.
        keys: The site's keys; None only in an `open` study without a roster.
        secret: Seeds the noise. It must be new in each round, and the same in both attempts at one round.
        dropped_count: The number of absent sites that the first attempt at this round included; 0 in that attempt.
    """
    study, method, level = phase.study, phase.method, phase.study.privacy.level
    present = [enrollment for enrollment in study.roster if enrollment.name not in config.absent]
    check_remaining_sites(study, config.absent)
    remaining_count = len(study.roster) - len(config.absent)
    if level == "open":
        noise_share = FULL_NOISE
    elif dropped_count:
        noise_share = compute_retry_share(remaining_count + dropped_count, remaining_count)
    elif study.format >= 2:
        noise_share = compute_first_share(remaining_count, get_min_site_count(len(study.roster)))
    else:
        noise_share = compute_first_share(remaining_count)
    mechanism = GaussianMechanism(study.privacy, site.name, max(len(present), 1), secret, noise_share)
    client_state = method.compute_update(state, site, mechanism) or {}
    if level != "open":
        assert keys
        peers = [enrollment for enrollment in present if enrollment.name != site.name]
        add_masks(mechanism.tensors, site.name, keys, peers, config.model_dump(mode="json"))

    encoders = {name: compute_weights_digest(spec) for name, spec in study.encoders.items()}
    fields = {"terms": config, "site": site.name, "method": method.name, "level": level, "encoders": encoders}
    header = validate_config(UpdateHeader, {**fields, "noise": mechanism.noise}, "The site's update")
    tensors = add_prefix(RELEASED_PREFIX, mechanism.tensors) | add_prefix(PROBE_PREFIX, encode_probes(study))
    update = TensorFile("update", header.model_dump(mode="json"), tensors)
    if keys:
        update = update.with_signature(keys.sign("update", update.checksum))
    return UpdateResult(update, client_state, mechanism.spent)
