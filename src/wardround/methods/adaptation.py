"""Adapts a shared classifier to one site, by stacking it with the site's own on cross-validated scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from wardround.data.splits import assign_patient_folds
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import DataError
from wardround.evaluation.site_comparison import compute_site_metrics
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.fit import THRESHOLD_EXPONENT, fit_heads, fit_one_vs_rest
from wardround.methods.closed_form.groups import count_groups
from wardround.methods.closed_form.private_fit import fit_private_heads
from wardround.methods.closed_form.private_statistics import (
    NoisyStatistics,
    compute_round_vector,
    deserialize_statistics,
    get_projection_widths,
    unpack_round_vector,
)
from wardround.methods.closed_form.statistics import SufficientStatistics, compute_statistics
from wardround.models.blend import BlendedClassifier
from wardround.models.centred import CentredClassifier
from wardround.models.classifier import Classifier
from wardround.models.heads import compute_thresholds
from wardround.models.linear import LinearClassifier
from wardround.models.refined import RefinedClassifier
from wardround.models.stacked import MIN_EVIDENCE, Stack, StackedClassifier, compute_log_probabilities, split_tasks
from wardround.progress import track_progress
from wardround.study import MethodSpec

FOLD_COUNT = 5  # also the minimum number of patients
PSEUDO_COUNT = 0.5  # added to the site's count of each label
HALF_RELIABLE_PATIENTS = 1.0  # a label with this many patients at the site has a reliability of 0.5

# The Gaussian prior of the weights of `Stack.compute_terms`. Each bias has a standard normal prior.
LOCAL_WEIGHT, FEDERATED_WEIGHT, UNCOVERED_WEIGHT = 0.8, 0.3, 0.8  # the sources divide `FEDERATED_WEIGHT` evenly
WEIGHT_PRECISION = 10.0

# A model that has memorized the site's records wins any test on them, so without held-out scores its weight is capped.
# The exact closed form is the local estimator with more records, so it gets more than a network does.
MAX_LINEAR_WEIGHT, MAX_OTHER_WEIGHT = 0.5, 0.25


@dataclass(frozen=True, eq=False)
class TrainingOverlap:
    """How a site's records relate to those that trained the shared model.

    Attributes:
        trained: (records,) whether each record may have trained it.
        is_exact: Whether the sums of the `trained` records are known to be in the study's totals.
        is_known: False if nothing shows whether the site took part.
    """

    trained: np.ndarray
    is_exact: bool = False
    is_known: bool = True


@dataclass(frozen=True, eq=False)
class LocalFit:
    """The closed form of a site's records alone.

    Attributes:
        folds: (records,) each record's fold.
        held_out: (records, labels) probabilities from the fit to all other folds.
        held_out_at_half: On request, the same from a fit to half of the other folds.
    """

    classifier: LinearClassifier
    folds: np.ndarray
    held_out: np.ndarray
    held_out_at_half: np.ndarray | None = None


@dataclass(frozen=True)
class Adaptation:
    """The scores of an adapted classifier on the site's training records. The field names are public JSON keys.

    Attributes:
        weight: The study's fraction of the stacking weights, for a label that the site covers well.
        shared: The shared classifier's scores, with each patient left out where the model allows it.
        alone: The local classifier's cross-validated scores.
        blended: The adapted classifier's cross-validated scores.
        optimistic: Whether `shared` and `blended` are too high if the shared model was trained on these records.
        missing: The labels that the site has no record of.
        uses_totals: Whether the study's noisy totals were refitted with the site's exact sums.
    """

    weight: float
    shared: dict[str, float | None]
    alone: dict[str, float | None]
    blended: dict[str, float | None]
    optimistic: bool
    missing: tuple[str, ...]
    uses_totals: bool


@dataclass(frozen=True, eq=False)
class AdaptedFit:
    """`held_out` (records, labels) are probabilities without optimism, on which label sets can be fitted."""

    classifier: StackedClassifier
    adaptation: Adaptation
    held_out: np.ndarray


def can_adapt(dataset: EncodedDataset) -> bool:
    """Return whether `dataset` has enough patients for cross-validation."""
    return len(np.unique(dataset.patients)) >= FOLD_COUNT


def adapt_classifier(
    shared: Classifier, dataset: EncodedDataset, overlap: TrainingOverlap, local: LocalFit | None = None
) -> AdaptedFit:
    """Adapt a shared classifier to one site. The result depends on `dataset` without noise, and must stay there.

    Args:
        shared: The study's classifier. Of an adapted one, only the shared component is used.
        dataset: The site's training records.
        overlap: Which of them trained `shared`.
        local: `fit_local_classifier(dataset)`, if the caller has it already.
    """
    if isinstance(shared, BlendedClassifier | StackedClassifier):
        shared = shared.shared
    local = local or fit_local_classifier(dataset)
    shared_scores, max_weight = _score_shared_classifier(shared, dataset, overlap.trained)
    refits: tuple[Classifier, ...] = ()
    federated_scores = [shared_scores]
    if isinstance(shared, CentredClassifier) and shared.totals and overlap.is_exact:
        refits, federated_scores = _refit_totals(shared, dataset, overlap.trained, local.folds)
    stack = fit_stack(dataset, local.held_out, federated_scores, max_weight)
    stacked_scores = held_out = stack.combine_probabilities(local.held_out, federated_scores)
    if max_weight is not None:
        held_out = stack.combine_probabilities(local.held_out, [local.held_out])

    thresholds = None
    if dataset.study.multi_label:
        thresholds = compute_thresholds(np.exp(stack.log_prior[:, 1]), THRESHOLD_EXPONENT)
    classifier = StackedClassifier(shared, local.classifier, refits, stack, thresholds)

    def compute_metrics(source: Classifier, probabilities: np.ndarray) -> dict[str, float | None]:
        return compute_site_metrics(dataset, (probabilities, source.predict_labels(probabilities)))

    is_missing = ~dataset.indicators.any(axis=0)
    adaptation = Adaptation(
        weight=float(stack.weights[1:-1].sum() / max(stack.weights[:-1].sum(), 1e-9)),
        shared=compute_metrics(shared, shared_scores),
        alone=compute_metrics(local.classifier, local.held_out),
        blended=compute_metrics(classifier, stacked_scores),
        optimistic=max_weight is not None,
        missing=tuple(dataset.study.labels[index] for index in np.flatnonzero(is_missing)),
        uses_totals=bool(refits),
    )
    return AdaptedFit(classifier, adaptation, held_out)


def fit_local_classifier(dataset: EncodedDataset, *, learning_curve: bool = False) -> LocalFit:
    """Fit and cross-validate the noise-free closed form on `dataset`. `learning_curve` adds `held_out_at_half`."""
    if not can_adapt(dataset):
        raise DataError(
            f"{dataset.raw_records.source} has {len(np.unique(dataset.patients))} training patients, but adaptation "
            f"needs at least {FOLD_COUNT}. Use the shared model as it is."
        )
    study = dataset.study
    method_spec = study.method if study.method.name == ClosedForm.name else MethodSpec(name=ClosedForm.name)
    method = ClosedForm(study.replace(method=method_spec, privacy={"level": "open"}))

    def fit_classifier(statistics: list[SufficientStatistics]) -> LinearClassifier:
        arguments = sum(statistics[1:], statistics[0]), method.layout, method.settings.shrinkage
        fit = fit_one_vs_rest(*arguments) if study.multi_label else fit_heads(*arguments)
        return LinearClassifier(method.layout, fit.heads)

    folds = assign_patient_folds(dataset.patients, dataset.strata, FOLD_COUNT, study.seed)
    subsets = [dataset.take(folds == fold) for fold in range(FOLD_COUNT)]
    statistics = [compute_statistics(subset, method.layout) for subset in subsets]

    def cross_validate(training_fold_count: int) -> np.ndarray:
        held_out = np.empty(dataset.indicators.shape)
        with track_progress("Cross-validating", FOLD_COUNT) as advance:
            for fold, subset in enumerate(subsets):
                classifier = fit_classifier((statistics[fold + 1 :] + statistics[:fold])[:training_fold_count])
                held_out[folds == fold] = classifier.predict_probabilities(subset)
                advance(1)
        return held_out

    at_half = cross_validate((FOLD_COUNT - 1) // 2) if learning_curve else None
    return LocalFit(fit_classifier(statistics), folds, cross_validate(FOLD_COUNT - 1), at_half)


def fit_stack(
    dataset: EncodedDataset, local: np.ndarray, federated: Sequence[np.ndarray], max_weight: float | None = None
) -> Stack:
    """Fit the weights and the biases by penalized log loss.

    Args:
        dataset: The site's records.
        local: (records, labels) the local classifier's held-out probabilities.
        federated: (records, labels) the probabilities of each source that the study gives.
        max_weight: If `federated` is not held out, its maximum weight. The local weight is then at least the rest.
    """
    multi_label = dataset.study.multi_label
    truth = split_tasks(dataset.indicators.astype(float), multi_label)
    counts = truth.sum(axis=0) + PSEUDO_COUNT
    log_prior = np.log(counts / counts.sum(axis=1, keepdims=True))
    patient_counts = np.tensordot(1 / np.bincount(dataset.patients)[dataset.patients], truth, 1)
    reliability = patient_counts / (patient_counts + HALF_RELIABLE_PATIENTS)
    logits = (np.maximum(compute_log_probabilities(source, multi_label), MIN_EVIDENCE) for source in federated)
    no_terms = np.zeros((*truth.shape, 0))
    shift = np.array([_minimize_log_loss(truth, offset, no_terms, np.zeros(0), [])[1] for offset in logits])

    means = np.array([LOCAL_WEIGHT, *[FEDERATED_WEIGHT / len(federated)] * len(federated), UNCOVERED_WEIGHT])
    bounds = [(0.0, np.inf)] * len(means)
    if max_weight is not None:
        bounds = [(1 - max_weight, 1.0), *[(0.0, max_weight)] * len(federated), (0.0, 1.0)]
    stack = Stack(multi_label, log_prior, reliability, shift, means, np.zeros_like(log_prior))
    weights, bias = _minimize_log_loss(truth, log_prior, stack.compute_terms(local, federated), means, bounds)
    return replace(stack, weights=weights, bias=bias)


def _minimize_log_loss(
    truth: np.ndarray, offset: np.ndarray, terms: np.ndarray, means: np.ndarray, bounds: list[tuple[float, float]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (terms,) and bias (tasks, classes) of the logits `offset` + `terms` @ weights + bias."""
    term_count, bias_shape = len(bounds), truth.shape[1:]
    mean = np.append(means, np.zeros(bias_shape))
    precision = np.append(np.full(term_count, WEIGHT_PRECISION), np.ones(bias_shape))
    design = terms.reshape(truth.size, term_count)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = parameters[:term_count], parameters[term_count:].reshape(bias_shape)
        log_probabilities = log_softmax(offset + (design @ weights).reshape(truth.shape) + bias, axis=2)
        residuals, penalty = np.exp(log_probabilities) - truth, precision * (parameters - mean)
        loss = penalty @ (parameters - mean) / 2 - (truth * log_probabilities).sum()
        return loss, penalty + np.append(residuals.ravel() @ design, residuals.sum(axis=0))

    all_bounds = bounds + [(-np.inf, np.inf)] * (len(mean) - term_count)
    solution = minimize(compute_loss, mean, jac=True, method="L-BFGS-B", bounds=all_bounds).x
    return solution[:term_count], solution[term_count:].reshape(bias_shape)


def _score_shared_classifier(
    shared: Classifier, dataset: EncodedDataset, trained: np.ndarray
) -> tuple[np.ndarray, float | None]:
    """Return (records, labels) probabilities with the `trained` patients left out or, failing that, a weight limit."""
    probabilities = shared.predict_probabilities(dataset)
    if not trained.any():
        return probabilities, None
    base, subset = shared.base if isinstance(shared, RefinedClassifier) else shared, dataset.take(trained)
    predict_leave_one_out = getattr(base, "predict_leave_one_out", None)
    if predict_leave_one_out is None or (held_out := predict_leave_one_out(subset)) is None:
        return probabilities, MAX_LINEAR_WEIGHT if isinstance(base, LinearClassifier) else MAX_OTHER_WEIGHT
    # A residual head is too small to memorize records, unless it reads words. Then the base's scores stand in for it.
    if isinstance(shared, RefinedClassifier) and shared.evidence is None:
        held_out = held_out * (probabilities[trained] + 1e-12) / (base.predict_probabilities(subset) + 1e-12)
        held_out /= held_out.sum(axis=1, keepdims=True)
    probabilities[trained] = held_out
    return probabilities, None


def _refit_totals(
    shared: CentredClassifier, dataset: EncodedDataset, trained: np.ndarray, folds: np.ndarray
) -> tuple[tuple[Classifier, ...], list[np.ndarray]]:
    """Return `StackedClassifier.refits`, and their probabilities (records, labels) with each record's fold left out.

    The site's noise share stays in the totals. If every site removed its own, their models together would reveal them.
    """
    study, projections = dataset.study, shared.projections

    def unpack_exact(vector: np.ndarray) -> dict[str, NoisyStatistics]:
        return unpack_round_vector(vector, 0.0, get_projection_widths(projections), count_groups(study))

    def fit_classifier(local: dict[str, NoisyStatistics] | None) -> CentredClassifier:
        fit = fit_private_heads(study, others, local=local)
        return CentredClassifier(study, projections, fit.heads, fit.optimism)

    subsets = [dataset.take(folds == fold) for fold in range(FOLD_COUNT)]
    vectors = [compute_round_vector(subset, projections) for subset in subsets]
    total = np.sum(vectors, axis=0)
    contributed = unpack_exact(total if trained.all() else compute_round_vector(dataset.take(trained), projections))
    others = {name: deserialize_statistics(shared.totals, name) - exact for name, exact in contributed.items()}
    held_out = np.empty(dataset.indicators.shape)
    for fold, subset in enumerate(subsets):
        held_out[folds == fold] = fit_classifier(unpack_exact(total - vectors[fold])).predict_probabilities(subset)
    refits = fit_classifier(None), fit_classifier(unpack_exact(total))
    return refits, [refits[0].predict_probabilities(dataset), held_out]
