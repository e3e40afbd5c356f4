"""Metrics with confidence intervals, from the counts of one site or of all. Without noise they equal scikit-learn's."""

from collections.abc import Sequence

import numpy as np

from wardround.evaluation.consistency import make_consistent, project_counts
from wardround.evaluation.counts import CORRECT, INCORRECT, Counts, get_cell_indices
from wardround.evaluation.curves import (
    ReliabilityBin,
    compute_auroc,
    compute_calibration_error,
    compute_reliability_curve,
    compute_roc_curve,
)
from wardround.evaluation.intervals import LOW_SNR_REASON, CellMoments, Metric, average_metrics
from wardround.evaluation.point_metrics import (
    FN,
    FP,
    PROPORTIONS,
    TN,
    TP,
    convert_jaccard_to_f1,
    get_balanced_accuracy_terms,
)
from wardround.study import FrozenConfig


class LabelScores(FrozenConfig):
    """One-vs-rest metrics of one label. `roc` has (false positive rate, true positive rate) points."""

    cases: int
    sensitivity: Metric
    specificity: Metric
    ppv: Metric
    npv: Metric
    f1: Metric
    auroc: Metric
    roc: list[tuple[float, float]]


class Scores(FrozenConfig):
    """All metrics of a model. Macro averages omit labels that never occur. If `noisy`, all counts are of patients.

    If multi-label, `accuracy` is the exact-match ratio, `balanced_accuracy` the macro average of sensitivity and
    specificity, and `confusion` (true label by predicted label) is None.
    """

    records: int
    patients: int
    noisy: bool
    accuracy: Metric
    balanced_accuracy: Metric
    macro_f1: Metric
    auroc: Metric
    calibration_error: Metric
    labels: dict[str, LabelScores]
    confusion: list[list[int]] | None
    reliability: list[ReliabilityBin]


def compute_scores(counts: Counts) -> Scores:
    """Compute all metrics. Under noise, every count and every ratio of counts comes from one confusion table."""
    counts = make_consistent(counts)
    layout, moments = counts.layout, CellMoments.from_counts(counts)
    labels = {name: _compute_label_scores(counts, moments, label) for label, name in enumerate(layout.labels)}
    record_count = _round_count(moments.sum_cells([CORRECT, INCORRECT]))
    table = counts.sums["reliability"][:, len(layout.scored_temperatures) // 2].sum(axis=0)
    noise = counts.noise.get("reliability", 0.0)
    # The calibration error corrects for noise itself, so only the curve's counts are projected.
    curve_table = np.column_stack([project_counts(table[:, :2], record_count), table[:, 2]]) if noise else table
    return Scores(
        records=record_count,
        patients=record_count if layout.noisy else _round_count(counts.sums["patients"][0]),
        noisy=layout.noisy,
        accuracy=moments.estimate_proportion([CORRECT], [INCORRECT], "no records"),
        balanced_accuracy=_compute_macro_average(moments, labels, get_balanced_accuracy_terms(layout.multi_label)),
        macro_f1=_compute_macro_average(moments, labels, ["f1"]),
        auroc=_compute_macro_auroc([scores.auroc for scores in labels.values()]),
        calibration_error=compute_calibration_error(table, noise, moments.compute_cluster_size([CORRECT, INCORRECT])),
        labels=labels,
        confusion=None if layout.multi_label else [list(map(_round_count, row)) for row in counts.sums["confusion"]],
        reliability=compute_reliability_curve(curve_table, noise),
    )


def _compute_label_scores(counts: Counts, moments: CellMoments, label: int) -> LabelScores:
    metrics = {
        name: moments.estimate_proportion(get_cell_indices(label, hits), get_cell_indices(label, misses), reason)
        for name, (hits, misses, reason) in PROPORTIONS.items()
    }
    limits = {key: convert_jaccard_to_f1(value) for key, value in metrics["f1"] if isinstance(value, float)}
    metrics["f1"] = metrics["f1"].model_copy(update=limits)
    cells = {"positives": get_cell_indices(label, [TP, FN]), "negatives": get_cell_indices(label, [FP, TN])}
    histograms = np.stack([counts.sums[name][:, label].sum(axis=0) for name in cells])
    noise = np.array([counts.noise.get(name, 0.0) for name in cells])
    auroc = compute_auroc(histograms, noise, np.array(list(map(moments.compute_cluster_size, cells.values()))))
    if LOW_SNR_REASON in (metrics["sensitivity"].reason, metrics["specificity"].reason):
        auroc = Metric(reason=LOW_SNR_REASON)
    roc = [] if auroc.value is None else compute_roc_curve(histograms)
    return LabelScores(cases=_round_count(moments.sum_cells(cells["positives"])), auroc=auroc, roc=roc, **metrics)


def _compute_macro_average(moments: CellMoments, labels: dict[str, LabelScores], names: Sequence[str]) -> Metric:
    terms, gradients, fallbacks = [], [], []
    for label, scores in enumerate(labels.values()):
        metrics = [getattr(scores, name) for name in names]
        # A label with a low SNR may still occur, and rare labels score worst, so omitting it would bias the average.
        if all(metric.reason in (None, LOW_SNR_REASON) for metric in metrics):
            for name in names:
                hits, misses = (get_cell_indices(label, cells) for cells in PROPORTIONS[name][:2])
                gradients.append(moments.compute_gradient(hits, misses))
                fallback = moments.compute_clamped_proportion(hits, misses)
                fallbacks.append(convert_jaccard_to_f1(fallback) if name == "f1" else fallback)
            terms += metrics
    if not terms:
        return Metric(reason="no label has records both with it and without" if len(names) > 1 else "no labelled case")
    if 2 * sum(term.value is None for term in terms) > len(terms):
        return Metric(reason=f"most labels have {LOW_SNR_REASON}")
    return average_metrics(terms, moments.compute_correlations(gradients), fallbacks)


def _compute_macro_auroc(aurocs: list[Metric]) -> Metric:
    if any(auroc.reason == LOW_SNR_REASON for auroc in aurocs):
        return Metric(reason=f"some labels have {LOW_SNR_REASON}")
    if not (defined := [auroc for auroc in aurocs if auroc.value is not None]):
        return Metric(reason="it needs records with a label and records without it")
    # The histograms do not give the correlation between labels. With two labels, the AUROCs are identical.
    correlation = 1.0 if len(defined) == 2 else 0.5
    return average_metrics(defined, correlation + (1 - correlation) * np.eye(len(defined)))


def _round_count(count: float) -> int:
    return max(round(float(count)), 0)
