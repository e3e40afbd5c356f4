"""Label sets by split conformal prediction, label-conditional where a label has enough cases (Vovk, 2012)."""

import math

import numpy as np
from scipy.special import expit, logit

from wardround.evaluation.counts import (
    CORRECT,
    INCORRECT,
    CountLayout,
    Counts,
    LabeledPredictions,
    compute_counts,
    get_cell_indices,
)
from wardround.evaluation.intervals import CellMoments, Metric, compute_wilson_interval
from wardround.evaluation.point_metrics import FN, NO_CASE_REASON, TP
from wardround.evaluation.results import SetScores
from wardround.models.calibration import LabelSets

COVERAGE = 0.9
MISCOVERAGE = 1 - COVERAGE
MIN_PATIENTS = 10
PER_LABEL_FACTOR = 2  # a label needs this multiple of the minimum for its own threshold, which is unstable below that
NOISE_MARGIN = 1.0  # noise standard deviations by which a threshold is biased towards larger sets


def fit_label_sets(counts: Counts, fold: int | None = None) -> LabelSets | None:
    """Fit thresholds on all patients, or on one `fold`. Return None if they are too few to guarantee `COVERAGE`."""
    layout, moments = counts.layout, CellMoments.from_counts(counts)
    assert layout.edges is not None
    histograms = counts.sums["positives"].sum(axis=0) if fold is None else counts.sums["positives"][fold]
    noise = counts.noise.get("positives", 0.0)

    def compute_sample_ratio(group: list[int]) -> float:
        """Return the group's patients over the number required for its allowed misses to exceed the noise."""
        required = MIN_PATIENTS + 1.5 * noise * math.sqrt(len(group)) / MISCOVERAGE
        return histograms[group].sum() / _compute_cluster_size(moments, group) / required

    # Rare labels share one threshold. The next rarest labels join them until the group is large enough.
    ranked = sorted(range(len(histograms)), key=lambda label: compute_sample_ratio([label]))
    rare_count = sum(compute_sample_ratio([label]) < PER_LABEL_FACTOR for label in ranked)
    while rare_count and compute_sample_ratio(ranked[:rare_count]) < 1:
        if (rare_count := rare_count + 1) > len(ranked):
            return None
    groups = [group for group in (ranked[:rare_count], *([label] for label in ranked[rare_count:])) if group]

    thresholds = np.zeros(len(ranked))
    for group in groups:
        group_noise, cluster_size = noise * math.sqrt(len(group)), _compute_cluster_size(moments, group)
        thresholds[group] = _compute_threshold(histograms[group].sum(axis=0), layout.edges, group_noise, cluster_size)
    assured = tuple(name for label, name in enumerate(layout.labels) if [label] in groups)
    return LabelSets(coverage=COVERAGE, thresholds=tuple(thresholds.tolist()), assured=assured)


def fit_local_label_sets(
    predictions: LabeledPredictions, labels: tuple[str, ...], multi_label: bool
) -> LabelSets | None:
    """Run `fit_label_sets` on one site's held-out or cross-validated `predictions`, without noise."""
    layout = CountLayout.create_mergeable(labels, multi_label, noisy=False)
    return fit_label_sets(Counts(layout, compute_counts(layout, predictions)))


def score_cross_fitted_sets(counts: Counts) -> SetScores | None:
    """Score each fold's label sets with the thresholds fitted on the other. Return None if either cannot be fitted."""
    layout, moments = counts.layout, CellMoments.from_counts(counts)
    if layout.fold_count == 1:
        return None
    assert layout.edges is not None
    is_in_set = []  # (folds, labels, bins)
    for fold in (0, 1):
        if not (sets := fit_label_sets(counts, 1 - fold)):
            return None
        is_in_set.append(np.r_[0, layout.edges] >= np.array(sets.thresholds)[:, None])
    positives, negatives = counts.sums["positives"], counts.sums["negatives"]
    covered, cases = (positives * is_in_set).sum(axis=(0, 2)), positives.sum(axis=(0, 2))

    def estimate_coverage(group: list[int]) -> Metric:
        if not (total := cases[group].sum()):
            return Metric(reason=NO_CASE_REASON)
        return compute_wilson_interval(covered[group].sum() / total, total / _compute_cluster_size(moments, group))

    return SetScores(
        coverage=estimate_coverage(list(range(len(cases)))),
        size=Metric(value=((positives + negatives) * is_in_set).sum() / moments.sum_cells([CORRECT, INCORRECT])),
        empty=Metric(reason="the pooled counts do not show it; `evaluate` at a site does"),
        labels={name: estimate_coverage([label]) for label, name in enumerate(layout.labels)},
    )


def _compute_cluster_size(moments: CellMoments, group: list[int]) -> float:
    return moments.compute_cluster_size([cell for label in group for cell in get_cell_indices(label, [TP, FN])])


def _compute_threshold(histogram: np.ndarray, edges: np.ndarray, noise: float, cluster_size: float) -> float:
    """Return the highest threshold that misses at most `MISCOVERAGE` of the cases, plus one more missed patient."""
    bins_below = np.arange(1, len(histogram))
    deviations = noise * np.sqrt(COVERAGE**2 * bins_below + MISCOVERAGE**2 * (len(histogram) - bins_below))
    allowed_misses = MISCOVERAGE * (histogram.sum() + cluster_size)
    excess = histogram.cumsum()[:-1] + cluster_size + NOISE_MARGIN * deviations - allowed_misses
    valid_count = int(np.append(excess > 1e-9, True).argmax())
    if valid_count == 0:
        return 0.0
    if not noise or valid_count == len(edges):
        return float(edges[valid_count - 1])
    bracket = slice(valid_count - 1, valid_count + 1)  # noisy bins are coarse, so interpolate within one
    return float(expit(np.interp(0, excess[bracket], logit(edges[bracket]))))
