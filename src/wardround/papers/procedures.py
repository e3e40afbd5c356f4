"""The procedures that run OmniMed-FL's trials. Every metric is computed on the test records."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from wardround.encoders.dataset import EncodedDataset
from wardround.errors import DataError
from wardround.evaluation.modality_ablation import ablate_text
from wardround.evaluation.point_metrics import compute_point_metrics
from wardround.methods.protocol import Aggregate, Method, Release, ServerState, Site
from wardround.methods.training import MODEL_PREFIX, Trainer
from wardround.models.classifier import Tensors
from wardround.models.neural.network import Network
from wardround.papers.experiment import Trial, TrialResult
from wardround.papers.retrieval import compute_retrieval_scores
from wardround.seeds import create_rng
from wardround.serialization import add_prefix
from wardround.simulation.comparison import Comparison
from wardround.simulation.controls import run_control
from wardround.simulation.partitioning import assign_proportionally, partition_records
from wardround.synthetic.notes import CLASSES
from wardround.transports.in_process import FederationResult, run_federation

GIB = 2**30
MIN_LOCAL_RECORDS = 8
COLLAPSE_DIVERSITY = 0.4

# The two partitions that OmniMed-FL drew at its strongest skew, by (sites, α, seed): counts (sites, labels).
# At that skew the partition affects the score more than the method does, so only equal partitions are comparable.
PUBLISHED_COUNTS = {
    (5, 0.1, 0): [
        [31, 107, 427, 0, 81],
        [35, 0, 11, 359, 0],
        [0, 27, 0, 0, 0],
        [5, 0, 48, 105, 0],
        [429, 325, 7, 1, 402],
    ],
    (5, 0.1, 1): [
        [1, 0, 69, 0, 0],
        [0, 0, 0, 107, 41],
        [209, 0, 0, 6, 35],
        [289, 457, 29, 0, 403],
        [1, 2, 395, 352, 4],
    ],
}


@dataclass(frozen=True)
class TrialSetup:
    """A trial with one seed: its method, and its records under that method's study."""

    trial: Trial
    method: Method
    training: EncodedDataset
    test: EncodedDataset

    def compute_metrics(self, probabilities: np.ndarray) -> dict[str, float]:
        """Return the point metrics and the diversity of `probabilities` (test records, labels)."""
        metrics = compute_point_metrics(self.test.targets, probabilities.argmax(axis=1))
        return metrics | {"diversity": compute_diversity(probabilities)}

    def describe_run(self, sites: Mapping[str, EncodedDataset], outcome: FederationResult) -> dict[str, Any]:
        """Return a federation's entry for `runs`, with the keys of results.json."""
        comparison = Comparison(sites, self.training, self.test, alpha=self.trial.alpha)
        run = comparison.score_model(outcome.model, outcome.costs, rounds=outcome.rounds)
        return run.result.model_dump(mode="json")

    def create_trainer(self, name: str, dataset: EncodedDataset) -> Trainer:
        """Create a trainer of a new network for a control."""
        settings = self.method.settings
        return Trainer(settings.build_network(self.method.study), Site(name, dataset), settings)


@dataclass
class AbortBranch:
    """The paper's rule for pooled training: raise the learning rate after 2 collapsed epochs, and stop after 3."""

    optimizer: torch.optim.Optimizer
    collapsed_epochs: int = 0

    def record_epoch(self, diversity: float) -> bool:
        """Record an epoch's `diversity` on held-out records, and return whether training should stop."""
        self.collapsed_epochs = self.collapsed_epochs + 1 if diversity <= COLLAPSE_DIVERSITY else 0
        if self.collapsed_epochs == 2:
            for group in self.optimizer.param_groups:
                group["lr"] = min(5 * group["lr"], 1e-3)
        return self.collapsed_epochs >= 3


def run_federated(setup: TrialSetup, checkpoint_directory: Path) -> TrialResult:
    """Run the method over the trial's partition, and score it after each round."""
    durations: list[float] = []
    method, sites = _record_durations(setup.method, durations), partition_trial(setup.training, setup.trial)

    def score_round(state: ServerState, _: Aggregate) -> dict[str, float]:
        seconds = sum(durations)
        durations.clear()
        probabilities = method.build_classifier(state).predict_probabilities(setup.test)
        return setup.compute_metrics(probabilities) | {"training_seconds": seconds}

    has_cuda = torch.cuda.is_available()
    if has_cuda:
        torch.cuda.reset_peak_memory_stats()
    outcome = run_federation(method, sites, checkpoints=checkpoint_directory, observe=score_round)
    parameters = method.settings.build_network(method.study).get_trainable_parameters()
    parameter_count = sum(parameter.numel() for parameter in parameters.values())
    measures = _summarize_steps(outcome.rounds) | {
        "parameters": parameter_count,
        "state_gib": 4 * parameter_count / GIB,
        "nominal_gib": compute_nominal_traffic(len(sites), method.rounds, parameter_count) / GIB,
        "serialised_gib": (outcome.costs.bytes_up + outcome.costs.bytes_down) / GIB,
        "round_seconds": median(step["training_seconds"] for step in outcome.rounds),
        "memory_gib": ((has_cuda and torch.cuda.max_memory_allocated()) or outcome.costs.peak_memory_bytes) / GIB,
    }
    if setup.trial.sites_with_notes is not None:
        model, dataset = ablate_text(outcome.model, setup.test)
        measures["macro_f1_without_notes"] = setup.compute_metrics(model.compute_probabilities(dataset))["macro_f1"]
    partition = {
        name: dict(zip(method.study.labels, dataset.indicators.sum(axis=0).tolist(), strict=True))
        for name, dataset in sites.items()
    }
    return TrialResult(measures, outcome.rounds, partition=partition, run=setup.describe_run(sites, outcome))


def run_local(setup: TrialSetup) -> TrialResult:
    """Train one network per site that has `MIN_LOCAL_RECORDS` records, and average their metrics."""

    def train_and_score(name: str, dataset: EncodedDataset) -> dict[str, float]:
        trainer = setup.create_trainer(name, dataset)
        trainer.run_epochs()
        return setup.compute_metrics(trainer.network.predict_probabilities(setup.test))

    sites = partition_trial(setup.training, setup.trial)
    metrics = run_control("local", sites, setup.training, train_and_score, min_records=MIN_LOCAL_RECORDS)
    if not metrics:
        raise DataError(f"No site has the {MIN_LOCAL_RECORDS} records that local training needs. Add records.")
    return TrialResult({name: fmean(site_metrics[name] for site_metrics in metrics) for name in metrics[0]})


def run_pooled(setup: TrialSetup) -> tuple[TrialResult, Network]:
    """Train one network on all training records and score it after each epoch. Also returns the final network."""
    [trainer] = run_control("pooled", {}, setup.training, setup.create_trainer)
    abort_branch = AbortBranch(trainer.optimizer)
    steps = []
    for _ in range(trainer.settings.local_epochs):
        loss = trainer.run_epoch()
        steps.append({"training_loss": loss} | setup.compute_metrics(trainer.network.predict_probabilities(setup.test)))
        if setup.trial.abort_branch and abort_branch.record_epoch(steps[-1]["diversity"]):
            break
    return TrialResult(_summarize_steps(steps) | {"epochs": len(steps)}, steps), trainer.network


def run_retrieval(setup: TrialSetup) -> TrialResult:
    """Query the training notes with each test note."""
    overall, per_label = compute_retrieval_scores(setup.training, setup.test)
    return TrialResult(asdict(overall), parts={label: asdict(scores) for label, scores in per_label.items()})


def partition_trial(training: EncodedDataset, trial: Trial) -> dict[str, EncodedDataset]:
    """Return each site's records: in the proportions of `PUBLISHED_COUNTS` if it applies, else by a Dirichlet draw."""
    seed = training.study.seed
    counts = PUBLISHED_COUNTS.get((trial.sites, trial.alpha, seed))
    if counts and training.study.labels == CLASSES:
        site_indices = assign_proportionally(training.targets, np.array(counts), create_rng(seed, "partition"))
        partition = {f"site-{site + 1}": np.flatnonzero(site_indices == site) for site in range(len(counts))}
    else:
        partition = partition_records(training.raw_records, "omnimed", trial.sites, trial.alpha, seed)
    sites = {}
    for site, (name, indices) in enumerate(partition.items()):
        has_notes = trial.sites_with_notes is None or site in trial.sites_with_notes
        sites[name] = training.take(indices) if has_notes else _drop_notes(training.take(indices))
    return sites


def compute_diversity(probabilities: np.ndarray) -> float:
    """Return the fraction of labels that are the top prediction for some row of `probabilities` (records, labels)."""
    return len(np.unique(probabilities.argmax(axis=1))) / probabilities.shape[1]


def compute_nominal_traffic(site_count: int, round_count: int, parameter_count: int) -> int:
    """Return the paper's eq. 3: the bytes of float32 weights sent to and from every site in every round."""
    return 2 * site_count * round_count * parameter_count * 4


def enable_warm_start(weights: Tensors, method: Method) -> Method:
    """Return a copy of the averaging `method` whose initial state has `weights`."""

    class WarmStartMethod(type(method)):  # type: ignore[misc]
        def initialize_state(self, enrollment: Aggregate) -> ServerState:
            return ServerState(tensors=super().initialize_state(enrollment).tensors | add_prefix(MODEL_PREFIX, weights))

    return WarmStartMethod(method.study)


def _record_durations(method: Method, durations: list[float]) -> Method:
    """Append to `durations` what the paper's timer covers: local training and aggregation, without setup or I/O."""
    trainers: list[Trainer] = []

    class TimedMethod(type(method)):  # type: ignore[misc]
        def create_trainer(self, network: Network, state: ServerState, site: Site) -> Trainer:
            trainers.append(super().create_trainer(network, state, site))
            return trainers[-1]

        def compute_update(self, state: ServerState, site: Site, release: Release) -> Tensors | None:
            client_state = super().compute_update(state, site, release)
            durations.extend(trainer.training_seconds for trainer in trainers)
            trainers.clear()
            return client_state

        def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
            start_time = time.perf_counter()
            next_state = super().aggregate_updates(state, aggregate)
            durations.append(time.perf_counter() - start_time)
            return next_state

    return TimedMethod(method.study)


def _drop_notes(dataset: EncodedDataset) -> EncodedDataset:
    """Return the records with empty notes, in a new dataset that shares no features with `dataset`."""
    return EncodedDataset(replace(dataset.raw_records, notes=np.full(len(dataset), "", dtype=object)), dataset.study)


def _summarize_steps(steps: list[dict[str, float]]) -> dict[str, float]:
    return steps[-1] | {
        "first_macro_f1": steps[0]["macro_f1"],
        "best_macro_f1": max(step["macro_f1"] for step in steps),
        "least_diversity": min(step["diversity"] for step in steps),
    }
