"""The coordinator's side of a round: validate each update and add it to a running sum."""

import math
from dataclasses import replace

import numpy as np

from wardround.encoders.pretrained import check_probes
from wardround.encoders.weights import compute_weights_digest
from wardround.errors import ProtocolError, WardroundError, format_list
from wardround.federation.messages import (
    PROBE_PREFIX,
    RELEASED_PREFIX,
    StateMessage,
    UpdateHeader,
    check_method_version,
)
from wardround.federation.phases import Phase, format_without_flags
from wardround.log import get_logger
from wardround.methods.protocol import Aggregate, Method
from wardround.models.classifier import Tensors
from wardround.models.model import Model
from wardround.privacy.enrollment import get_enrollment
from wardround.privacy.keys import is_signed_by
from wardround.privacy.secure_aggregation import check_range, decode_fixed_point, encode_fixed_point
from wardround.serialization import TensorFile, strip_prefix
from wardround.study import normalize_label, validate_config

logger = get_logger(__name__)


class RoundAggregator:
    """One round's running sum. A rejected update leaves it unchanged.

    Args:
        phase: The phase that the round belongs to.
        previous: The state that the round starts from.
        update_count: The expected number of updates, which bounds the values of each.
        without: The sites to exclude, in addition to `previous.absent`.
    """

    def __init__(self, phase: Phase, previous: StateMessage, update_count: int, without: tuple[str, ...] = ()) -> None:
        self._phase, self._method, self._study = phase, phase.method, phase.study
        self._previous, self._update_count = previous, update_count
        self.config = phase.create_round_config(previous, previous.absent + without)
        self._dropped = tuple(name for name in self.config.absent if name not in previous.absent)
        self._is_masked = self._study.privacy.level != "open"
        self._shapes = self._method.get_update_shapes(previous.state)
        self._sources: dict[str, str] = {}
        self._checksums: dict[str, str] = {}
        self._fixed_point_sums: Tensors = {}
        self._noise: dict[str, list[float]] = {name: [] for name in self._shapes}
        self._parts: dict[str, Tensors] = {}

    def add_update(self, update: TensorFile, source: str) -> None:
        """Validate `update` and add it to the sum. `source` names it in error messages."""
        header = validate_config(UpdateHeader, update.header, source)
        description = f"{source} (site {header.site!r})"
        self._check_origin(header, update, description)
        self._check_round_config(header, description)
        check_probes(strip_prefix(PROBE_PREFIX, update.tensors), self._study, description)
        released = strip_prefix(RELEASED_PREFIX, update.tensors)
        self._check_tensors(released, description)

        self._sources[normalize_label(header.site)] = source
        self._checksums[header.site] = update.checksum
        if not self._method.summable:
            self._parts[header.site] = released
            return
        for name, tensor in released.items():
            total = self._fixed_point_sums.setdefault(name, np.zeros(tensor.shape, np.uint64))
            total += tensor if self._is_masked else encode_fixed_point(tensor)
            self._noise[name].append(header.noise.get(name, 0.0))

    def compute_aggregate(self) -> Aggregate:
        """Return the round's aggregate. Every site that is not absent must have sent its update."""
        if missing := sorted(set(self._previous.sites) - set(self._checksums) - set(self.config.absent)):
            raise ProtocolError(
                f"There is no update from {format_list(missing, 50)} for round {self.config.round}. Wait for it. "
                + self._phase.format_dropout_remedy(self._previous, (*self._dropped, *missing))
            )
        sums = {name: decode_fixed_point(total) for name, total in self._fixed_point_sums.items()}
        noise = {name: math.hypot(*sorted(self._noise[name])) for name in sums}
        return Aggregate(tuple(sorted(self._checksums)), sums, noise, dict(sorted(self._parts.items())))

    def advance_state(self, aggregate: Aggregate) -> tuple[StateMessage, TensorFile]:
        """Return the state after this round's `aggregate`, and its serialized form."""
        state = self._method.aggregate_updates(self._previous.state, aggregate)
        if not all(np.isfinite(tensor).all() for tensor in state.tensors.values()):
            raise WardroundError(
                f"Round {self.config.round} over {format_list(aggregate.sites)} gave NaN or infinity, so the state is "
                "unchanged. If training diverged, lower the learning rate."
            )
        message = StateMessage(state, aggregate.sites, self.config.absent, tuple(sorted(self._checksums.values())))
        file = message.serialize(self._method, self._study)
        return replace(message, checksum=file.checksum), file

    def _check_origin(self, header: UpdateHeader, update: TensorFile, source: str) -> None:
        if header.encoders.keys() == self._study.encoders.keys():
            for name, spec in self._study.encoders.items():
                if header.encoders[name] != compute_weights_digest(spec):
                    raise ProtocolError(
                        f"{source} was made with other {name} encoder weights than the study's {spec.encoder!r}. "
                        "Send that site the study file and the encoder's directory, and have it contribute again."
                    )
        if header.terms.study != self.config.study:
            raise ProtocolError(
                f"{source} was made for another study, another roster or an edited copy of this study. "
                "Have that site contribute with this study file."
            )
        if self._study.roster:
            enrollment = get_enrollment(self._study, header.site)
            if not is_signed_by(enrollment, "update", update.checksum, update.signature):
                raise ProtocolError(f"{source} has a forged or damaged signature. Ask that site to send it again.")
        if (first_source := self._sources.get(normalize_label(header.site))) is not None:
            raise ProtocolError(
                f"Site {header.site!r} is given twice, in {first_source} and {source}. Give one update for each site."
            )

    def _check_round_config(self, header: UpdateHeader, source: str) -> None:
        actual, expected = header.terms, self.config
        check_method_version(actual.method_version, self._method, source)
        if actual.round != expected.round:
            raise ProtocolError(
                f"{source} is for round {actual.round}, but the round to combine is {expected.round}. "
                "Give the updates of that round, and the newest state with --state."
            )
        if actual.state != expected.state:
            raise ProtocolError(f"{source} started from another state. Send that site the newest state file.")
        if header.site in expected.absent:
            raise ProtocolError(f"{source} is from a site that the study has excluded. Omit this file.")
        if self._is_masked and actual.absent != expected.absent:
            if excluded := tuple(name for name in actual.absent if name not in self._previous.absent):
                flags = format_without_flags(excluded)
                remedy = f"It excludes {format_list(excluded)}: if all updates do, add {flags} here."
            else:
                remedy = self._phase.format_dropout_remedy(self._previous, self._dropped)
            raise ProtocolError(
                f"{source} is masked for other sites than those being combined, so the masks would not cancel. {remedy}"
            )

    def _check_tensors(self, released: Tensors, source: str) -> None:
        shapes = {name: tensor.shape for name, tensor in released.items()}
        wrong_shape = sorted(name for name in {*shapes, *self._shapes} if shapes.get(name) != self._shapes.get(name))
        wrong_type = [name for name, tensor in released.items() if (tensor.dtype == np.uint64) != self._is_masked]
        if invalid := wrong_shape or wrong_type:
            raise ProtocolError(
                f"{source} has tensors that are missing, extra or of the wrong shape or type: {format_list(invalid)}. "
                "Have that site contribute again with the same release of wardround."
            )
        if not self._is_masked:
            for name, tensor in released.items():
                check_range(tensor, self._update_count, f"{source}, in {name},")


def build_final_model(method: Method, final: StateMessage) -> Model:
    """Return the shared model for the state after the last round."""
    classifier, low_snr_labels = method.build_classifier(final.state), method.get_low_snr_labels(final.state)
    return Model.from_classifier(method.study, classifier, sites=final.sites, drowned=low_snr_labels)


def warn_low_snr_labels(model: Model) -> None:
    """Log a warning if the privacy noise has made some of the model's labels unreliable."""
    if model.drowned:
        labels = format_list(model.drowned, 50)
        logger.warning("The privacy noise has drowned %s: do not rely on the model for these labels.", labels)
