"""A whole federation in one process: the same enrolments, noise, masks and checks as by files, without ledgers."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError, WardroundError
from wardround.federation.aggregator import RoundAggregator, build_final_model
from wardround.federation.evaluation import FederatedEvaluation
from wardround.federation.messages import StateMessage
from wardround.federation.phases import TrainingPhase
from wardround.federation.updates import create_enrollment, create_update
from wardround.methods.protocol import Aggregate, Method, ServerState, Site
from wardround.models.classifier import Tensors
from wardround.models.model import Model
from wardround.privacy.enrollment import check_roster
from wardround.privacy.keys import SiteKeys, generate_secret
from wardround.privacy.noise import MIN_SITES
from wardround.privacy.release import check_within_budget
from wardround.progress import track_progress
from wardround.serialization import TensorFile, add_prefix, strip_prefix
from wardround.study import Study, compute_json_digest
from wardround.transports.costs import Costs

# Stored: hashed into checkpoint names, by method name and optionally privacy level. These are labels, not import paths.
CHECKPOINT_IDENTITIES = {
    "fedavg": "wardround.methods.fedavg:FedAvg",
    "fedprox": "wardround.methods.fedprox:FedProx",
    "pfin": "wardround.methods.pfin:PFin",
    "refine": "wardround.methods.refine.exact:ExactRefine",
    "refine/private": "wardround.methods.refine.private:PrivateRefine",
    "scaffold": "wardround.methods.scaffold:Scaffold",
    "scaffold-adamw": "wardround.experiments.scaffold_adamw:ScaffoldAdamW",
}

# Receives each round's new state and aggregate, and returns JSON to record for the round.
type RoundCallback = Callable[[ServerState, Aggregate], dict[str, Any]]


@dataclass(frozen=True)
class FederationResult:
    """A finished run. Each item of `rounds` has `round`, `seconds`, the method's progress and the callback's result."""

    model: Model
    state: ServerState
    costs: Costs
    rounds: list[dict[str, Any]]


@dataclass
class _Checkpoint:
    """All that is needed to resume after a round."""

    message: StateMessage
    costs: Costs
    budget_fraction: float
    client_states: dict[str, Tensors] = field(default_factory=dict)
    rounds: list[dict[str, Any]] = field(default_factory=list)

    def save(self, path: Path) -> None:
        message, state = self.message, self.message.state
        header = {"round": state.round, "info": state.info, "sites": message.sites, "checksum": message.checksum}
        header |= {"costs": asdict(self.costs), "spent": self.budget_fraction, "rounds": self.rounds}
        tensors = add_prefix("state", state.tensors)
        for index, name in enumerate(message.sites):
            tensors |= add_prefix(f"memory{index}", self.client_states[name])
        TensorFile("checkpoint", header, tensors).write(path, private=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        file = TensorFile.read(path, "checkpoint")
        header, sites = file.header, tuple(file.header["sites"])
        state = ServerState(header["round"], strip_prefix("state", file.tensors), header["info"])
        client_states = {name: strip_prefix(f"memory{index}", file.tensors) for index, name in enumerate(sites)}
        message = StateMessage(state, sites, checksum=header["checksum"])
        return cls(message, Costs(**header["costs"]), header["spent"], client_states, header["rounds"])


def run_federation(
    method: Method,
    datasets: Mapping[str, EncodedDataset],
    *,
    checkpoints: Path | None = None,
    observe: RoundCallback | None = None,
) -> FederationResult:
    """Run every round of a method.

    Args:
        method: The method, with its study.
        datasets: Each site's training records, by site name.
        checkpoints: A directory in which to save each round. A run of the same method and records resumes from it.
        observe: Called after each round.
    """
    sites = [Site(name, dataset.with_study(method.study)) for name, dataset in datasets.items()]
    costs = Costs()
    with costs.measure():
        study, keys, budget_fraction = _enroll_sites(method, sites, costs)
        phase = TrainingPhase(method, study)
        path = checkpoints / _build_checkpoint_name(method, sites) if checkpoints else None
        resumed = path and path.is_file() and _Checkpoint.load(path)
        run = resumed or _Checkpoint(phase.create_initial_state(), costs, budget_fraction)

    with track_progress(f"Training {method.name}", (method.rounds - run.message.state.round) * len(sites)) as advance:
        while run.message.state.round < method.rounds:
            start_seconds = run.costs.seconds
            try:
                with run.costs.measure():
                    aggregate = _run_round(phase, sites, keys, run, advance)
            except WardroundError as error:
                if path and path.is_file():
                    raise type(error)(f"{error} The last good round is saved in {path}.") from error
                raise
            state = run.message.state
            log = {"round": state.round, "seconds": run.costs.seconds - start_seconds, **state.info.get("progress", {})}
            run.rounds.append(log | (observe(state, aggregate) if observe else {}))
            del aggregate
            if path:
                run.save(path)

    model = build_final_model(method, run.message)
    costs = replace(run.costs, bytes_down=run.costs.bytes_down + len(sites) * model.serialize().compute_size())
    return FederationResult(model, run.message.state, costs, run.rounds)


def simulate_evaluation(model: Model, datasets: Mapping[str, EncodedDataset]) -> tuple[Model, Costs]:
    """Evaluate `model` on each site's held-out records at its own privacy level, and return it calibrated."""
    method = FederatedEvaluation(model.study, model)
    result = run_federation(method, datasets)
    return method.build_calibrated_model(result.state), result.costs


def _enroll_sites(method: Method, sites: list[Site], costs: Costs) -> tuple[Study, dict[str, SiteKeys], float]:
    """Return the study with a new roster, each site's keys, and the largest fraction of the budget spent."""
    study = method.study.replace(roster=())
    if study.privacy.level == "open":
        return study, {}, 0.0
    if len(sites) < MIN_SITES:
        raise ConfigurationError(
            f"Too few sites for masking: the {study.privacy.level} level needs at least {MIN_SITES}, and there "
            f"are {len(sites)}. Use more sites, or --privacy open."
        )
    keys = {site.name: SiteKeys() for site in sites}
    roster, fractions = zip(*(create_enrollment(method, site, keys[site.name]) for site in sites), strict=True)
    study = study.replace(roster=roster)
    check_roster(study)
    roster_bytes = sum(len(enrollment.model_dump_json()) for enrollment in roster)
    costs.bytes_up += roster_bytes
    costs.bytes_down += roster_bytes * len(sites)
    return study, keys, max(fractions)


def _run_round(
    phase: TrainingPhase, sites: list[Site], keys: dict[str, SiteKeys], run: _Checkpoint, advance: Callable[[int], None]
) -> Aggregate:
    aggregator, budget_fraction = RoundAggregator(phase, run.message, len(sites)), 0.0
    for site in sites:
        site = replace(site, client_state=run.client_states.get(site.name, {}))
        result = create_update(
            phase, aggregator.config, run.message.state, site, keys.get(site.name), generate_secret()
        )
        budget_fraction = max(budget_fraction, result.budget_fraction)
        check_within_budget(run.budget_fraction + budget_fraction)
        aggregator.add_update(result.update, "The update")
        run.client_states[site.name] = result.client_state
        run.costs.bytes_up += result.update.compute_size()
        del result
        advance(1)
    aggregate = aggregator.compute_aggregate()
    run.message, state_file = aggregator.advance_state(aggregate)
    run.budget_fraction += budget_fraction
    if run.message.state.round < phase.method.rounds:
        run.costs.bytes_down += len(sites) * state_file.compute_size()
    return aggregate


def _build_checkpoint_name(method: Method, sites: list[Site]) -> str:
    records = {site.name: [digest.hex() for digest in site.dataset.compute_record_digests()] for site in sites}
    level = method.study.privacy.level
    identity = CHECKPOINT_IDENTITIES.get(f"{method.name}/{level}") or CHECKPOINT_IDENTITIES.get(
        method.name, method.name
    )
    digest = compute_json_digest([*identity.split(":"), method.version, method.study.protocol_fingerprint, records])
    return f"{method.name}-{digest[:16]}.safetensors"
