"""Paired comparison of two models on the same patients."""

import math

import numpy as np

from wardround.evaluation.counts import CORRECT, compute_cell_indicators
from wardround.evaluation.intervals import Z_95, Metric
from wardround.evaluation.point_metrics import compute_macro_denominators, get_balanced_accuracy_terms


def compute_paired_differences(
    truth: np.ndarray, predicted: np.ndarray, baseline: np.ndarray, patients: np.ndarray, multi_label: bool
) -> dict[str, Metric]:
    """Compute the accuracy and balanced accuracy of `predicted` minus those of `baseline`, with 95% intervals.

    The variance is that under the null hypothesis that each patient's two predictions are exchangeable, as in
    McNemar's test. It is conservative, so one patient of a rare label never makes a difference significant.

    Args:
        truth: (records, labels) bool.
        predicted: (records, labels) bool predictions of one model.
        baseline: (records, labels) bool predictions of the other.
        patients: (records,) patient indices, consecutive from 0.
        multi_label: Whether a record may have several labels.
    """
    if not len(truth):
        return dict.fromkeys(("accuracy", "balanced_accuracy"), Metric(reason="no held-out patient"))
    cells = compute_cell_indicators(truth, predicted)
    changes = cells.astype(np.int8) - compute_cell_indicators(truth, baseline)
    label_cells = cells[:, :CORRECT].sum(axis=0).reshape(-1, 4)
    denominators = compute_macro_denominators(label_cells, get_balanced_accuracy_terms(multi_label)).ravel()
    balanced_accuracy = Metric(reason="it needs records with a label and records without it")
    if term_count := np.isfinite(denominators).sum():
        balanced_accuracy = _sum_gains(changes[:, :CORRECT] @ (1 / denominators) / term_count, patients)
    return {"accuracy": _sum_gains(changes[:, CORRECT] / len(truth), patients), "balanced_accuracy": balanced_accuracy}


def _sum_gains(record_gains: np.ndarray, patients: np.ndarray) -> Metric:
    gains = np.bincount(patients, record_gains)
    value = round(float(gains.sum()), 12)  # so that a perfect score is exactly 1
    # One discordant pseudo-patient keeps the interval from collapsing when the models agree on a small sample.
    margin = Z_95 * math.sqrt(gains @ gains + len(gains) ** -2)
    return Metric(value=value, low=max(value - margin, -1.0), high=min(value + margin, 1.0))
