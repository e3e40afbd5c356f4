"""Train methods and controls on one partition of the data, and score them on the same test records."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.evaluation.local import score_predictions
from wardround.evaluation.metrics import Scores
from wardround.evaluation.modality_ablation import ablate_text
from wardround.evaluation.paired_differences import compute_paired_differences
from wardround.evaluation.point_metrics import MAIN_METRICS
from wardround.evaluation.results import CostSummary, RunResult, SiteComparison
from wardround.evaluation.site_comparison import classify_records, compare_site_models
from wardround.methods.adaptation import TrainingOverlap, adapt_classifier, can_adapt
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.protocol import Aggregate, Method, ServerState
from wardround.methods.registry import build_method
from wardround.models.classifier import Classifier
from wardround.models.model import Model
from wardround.privacy.noise import MIN_SITES
from wardround.simulation.controls import CONTROLS, run_control
from wardround.simulation.partitioning import PartitionScheme
from wardround.simulation.statistics_cache import CachedClosedForm, StatisticsCache
from wardround.study import DEFAULT_METHOD, PrivacyLevel, Study
from wardround.transports.costs import Costs
from wardround.transports.in_process import run_federation

ADAPTED_METHODS = (DEFAULT_METHOD, "refine")  # their local control has the features that adaptation uses


@dataclass(frozen=True, eq=False)
class Run:
    """A trained model, its entry in results.json, and its (test records, labels) bool predictions.

    `modality_models` are the single-modality models that training produced as a by-product.
    """

    result: RunResult
    model: Model
    predicted: np.ndarray
    modality_models: Mapping[str, Model] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """A partitioned data set, and the runs that can be made on it.

    Attributes:
        sites: Each site's training records.
        training: The same records, pooled.
        test: The records that every run is scored on.
        test_rows: For each site, the indices in `test` of its own held-out patients' records.
        alpha: The partition's Dirichlet concentration, for the results.
        scheme: The partition scheme, for the results. None if a column assigned the sites.
        checkpoint_directory: Where a multi-round method saves each round.
        statistics_cache: Lets local closed-form runs reuse the shared run's statistics, which their time then excludes.
        adapted: The main model as each site has adapted it. For a site without an entry, it is adapted here.
    """

    sites: Mapping[str, EncodedDataset]
    training: EncodedDataset
    test: EncodedDataset
    test_rows: Mapping[str, np.ndarray] = field(default_factory=dict)
    alpha: float | None = None
    scheme: PartitionScheme | None = None
    checkpoint_directory: Path | None = None
    statistics_cache: StatisticsCache | None = None
    adapted: Mapping[str, Classifier] = field(default_factory=dict)

    def run_method(self, name: str, study: Study) -> list[Run]:
        """Train the study's method: federated or, if `name` is one of `CONTROLS`, as that control."""
        if name not in CONTROLS:
            return [self._train(name, study, self.sites)]
        study = with_privacy_level(study, "open")  # a control sends nothing, so it needs no noise
        return run_control(name, self.sites, self.training, lambda site, data: self._train(name, study, {site: data}))

    def run_baselines(self, runs: list[Run]) -> list[Run]:
        """Return what the report adds to `runs`: controls, the other privacy setting and modality ablations.

        Only the default method, which is cheap to train, gets all of these.
        """
        main = get_main_run(runs)
        study, requested = main.model.study, {run.result.method for run in runs}
        if main.result.method != DEFAULT_METHOD:
            # Generated text can be fluent and wrong, so its contribution is always measured.
            return self.run_ablations(main) if study.reports else []
        is_private, other_privacy = study.privacy.level == "private", []
        if is_private or len(self.sites) >= MIN_SITES:
            other_study = with_privacy_level(study, "open" if is_private else "private")
            other_privacy = self.run_method(DEFAULT_METHOD, other_study)
        exact = other_privacy[0] if is_private else main
        controls = [] if "local" in requested else self.run_method("local", study)
        controls += [] if "pooled" in requested else self._derive_pooled_run(exact)
        return controls + other_privacy + self.run_ablations(exact) + (self.run_ablations(main) if is_private else [])

    def run_ablations(self, run: Run) -> list[Run]:
        """Score the run's `modality_models` or, if it has none, its model without the text."""
        study = run.model.study
        test = self.test.with_study(study)
        if len(study.input_names) == 1 or sum(test.get_presence(name).any() for name in study.input_names) < 2:
            return []
        ablations = [([name], model, self.test) for name, model in run.modality_models.items()]
        if study.text and not ablations:
            ablations = [([name for name in study.input_names if name != "text"], *ablate_text(run.model, self.test))]
        inherited = run.result.model_dump(include={"method", "site", *CostSummary.model_fields})
        return [
            replace(self, test=dataset).score_model(model, None, **inherited, modalities=modalities, part=True)
            for modalities, model, dataset in ablations
        ]

    def score_model(self, model: Model, costs: Costs | None, **fields: Any) -> Run:
        """Score a trained model on `test`. `fields` override those of its `RunResult`."""
        scores, predicted = self._compute_scores(model)
        fields = {"sites": len(self.sites), "alpha": self.alpha} | fields
        return Run(build_run_result(model, scores, costs, **fields), model, predicted)

    def compare_runs(self, runs: list[Run]) -> list[RunResult]:
        """Return the runs' results with `main`, `ahead` and, for a site's own model, `own_patients` filled in."""
        main, results = get_main_run(runs), []
        for run in runs:
            update: dict[str, Any] = {"main": run is main}
            if run is not main and main.result.method != "local":
                update["ahead"] = compute_paired_differences(
                    self.test.indicators, main.predicted, run.predicted, self.test.patients, self.test.study.multi_label
                )
                if run.result.site is not None and run.result.site in self.test_rows:
                    update["own_patients"] = self._compare_at_site(main, run, run.result.site)
            results.append(run.result.model_copy(update=update))
        return results

    def _compare_at_site(self, main: Run, local: Run, site: str) -> SiteComparison:
        study = main.model.study
        training, test = self.sites[site].with_study(study), self.test.take(self.test_rows[site]).with_study(study)
        adapted = self.adapted.get(site)
        if not adapted and main.result.method in ADAPTED_METHODS and len(test) and can_adapt(training):
            overlap = TrainingOverlap(np.ones(len(training), bool), is_exact=True)
            adapted = adapt_classifier(main.model.classifier, training, overlap).classifier
        adapted_predictions = classify_records(adapted, test) if adapted and len(test) else None
        return compare_site_models(test, local.model.classify(test), main.model.classify(test), adapted_predictions)

    def _compute_scores(self, model: Model) -> tuple[Scores, np.ndarray]:
        test, multi_label = self.test, self.test.study.multi_label
        probabilities, predicted = model.classify(test)
        scores = score_predictions(test.indicators, probabilities, predicted, test.patients, model.labels, multi_label)
        return scores, predicted

    def _train(self, name: str, study: Study, sites: Mapping[str, EncodedDataset]) -> Run:
        method, directory = build_method(study), self.checkpoint_directory
        if self.statistics_cache is not None and type(method) is ClosedForm and name != "pooled":
            method = CachedClosedForm(study, self.statistics_cache, store=name != "local")
        if directory and hasattr(method.settings, "recipe"):
            from wardround.simulation.teacher_cache import enable_teacher_cache  # imports torch

            method = enable_teacher_cache(method, directory, directory)
        is_multi_round = method.rounds > 1
        outcome = run_federation(
            method,
            sites,
            checkpoints=directory if is_multi_round else None,
            observe=partial(self._score_round, method) if is_multi_round and name != "local" else None,
        )
        costs = replace(outcome.costs, bytes_up=0, bytes_down=0) if name in CONTROLS else outcome.costs
        site = next(iter(sites)) if name == "local" else None
        run = self.score_model(outcome.model, costs, method=name, site=site, rounds=outcome.rounds)
        if name == "local":
            return replace(run, model=run.model.with_local_classifier(run.model.classifier))
        if name == "pooled" or not isinstance(method, ClosedForm):
            return run
        classifiers = method.build_input_classifiers(outcome.state)
        models = {modality: replace(run.model, classifier=classifier) for modality, classifier in classifiers.items()}
        return replace(run, modality_models=models)

    def _score_round(self, method: Method, state: ServerState, _: Aggregate) -> dict[str, Any]:
        scores = self._compute_scores(Model.from_classifier(method.study, method.build_classifier(state)))[0]
        return {name: getattr(scores, name).value for name in MAIN_METRICS}

    def _derive_pooled_run(self, exact: Run) -> list[Run]:
        """Exact statistics give the pooled model, so it is only trained if a patient is at two sites."""
        if sum(len(set(dataset.patients)) for dataset in self.sites.values()) > len(set(self.training.patients)):
            return self.run_method("pooled", exact.model.study)
        update = {"method": "pooled", "privacy": "open", "bytes_up": 0, "bytes_down": 0, "same_as_shared": True}
        return [replace(exact, result=exact.result.model_copy(update=update))]


def build_run_result(model: Model, scores: Scores | None, costs: Costs | None, **fields: Any) -> RunResult:
    """Build a model's entry in results.json. `fields` override the derived ones; what was not measured is None."""
    study, is_private = model.study, model.study.privacy.level == "private"
    metrics = {name: getattr(scores, name) for name in (*MAIN_METRICS, "auroc", "calibration_error") if scores}
    derived = {
        "method": study.method.name,
        "trained_with": study.method.name,
        "modalities": study.input_names,
        "seed": study.seed,
        "sites": len(model.sites),
        "privacy": study.privacy.level,
        "epsilon": study.privacy.epsilon if is_private else None,
        "delta": study.privacy.delta if is_private else None,
        **{name: metrics[name].value for name in MAIN_METRICS if scores},
        **(asdict(costs) if costs else {}),
        "metrics": metrics,
        "drowned": model.drowned,
        "confusion": scores.confusion if scores else None,
    }
    return RunResult.model_validate(derived | fields)


def get_main_run(runs: list[Run]) -> Run:
    """Return the run that a report is about: the first that is not a single site's, or else the first."""
    return next((run for run in runs if run.result.method != "local"), runs[0])


def with_privacy_level(study: Study, level: PrivacyLevel) -> Study:
    """Return `study` at another privacy `level`, without its roster."""
    return study.replace(privacy=study.privacy.model_copy(update={"level": level}), roster=())
