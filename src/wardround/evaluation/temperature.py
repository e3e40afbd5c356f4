"""Temperature scaling: fit the temperature at which mean confidence equals accuracy."""

import math

import numpy as np

from wardround.evaluation.counts import CORRECT, INCORRECT, Counts
from wardround.evaluation.curves import compute_calibration_error
from wardround.evaluation.intervals import CellMoments, Metric
from wardround.evaluation.point_metrics import FN, FP

# The z-score of overconfidence that changes the temperature. A false positive costs more under noise.
MIN_Z_SCORE, MIN_NOISY_Z_SCORE = 2.0, 3.0


def fit_temperature(counts: Counts, fold: int | None = None) -> float:
    """Fit on all patients, or on one `fold`. Return 1 unless the miscalibration is significant."""
    folds = slice(None) if fold is None else slice(fold, fold + 1)
    gaps, temperatures = counts.sums["overconfidence"][folds].sum(axis=0), counts.layout.temperatures
    noise, middle = counts.noise.get("overconfidence", 0.0), len(temperatures) // 2
    variance = _estimate_sampling_variance(counts) / (1 if fold is None else 2) + noise**2
    if gaps[middle] ** 2 <= (MIN_NOISY_Z_SCORE if noise else MIN_Z_SCORE) ** 2 * variance:
        return 1.0

    # Leave the part of the gap that chance could explain: undercorrecting is safe, and overcorrecting is not.
    target_gap = max(variance / abs(gaps[middle]), noise, 0.5)
    direction = 1 if gaps[middle] > 0 else -1
    remaining_gaps = np.minimum.accumulate(direction * gaps[middle::direction])
    return float(np.exp(np.interp(-target_gap, -remaining_gaps, np.log(temperatures[middle::direction]))))


def compute_cross_fitted_error(counts: Counts) -> Metric:
    """Return the calibration error, scoring each fold of patients at the temperature fitted on the other."""
    if counts.layout.fold_count == 1:
        return Metric(reason="with privacy noise, all patients are needed for the fit, and none is left to score it")
    log_temperatures = np.log(counts.layout.temperatures)
    nearest = [np.abs(log_temperatures - math.log(fit_temperature(counts, 1 - fold))).argmin() for fold in (0, 1)]
    cluster_size = CellMoments.from_counts(counts).compute_cluster_size([CORRECT, INCORRECT])
    return compute_calibration_error(counts.sums["reliability"][[0, 1], nearest].sum(axis=0), 0.0, cluster_size)


def _estimate_sampling_variance(counts: Counts) -> float:
    """Return the variance of the error count, which dominates that of the overconfidence."""
    moments, outcome_count = CellMoments.from_counts(counts), 1
    record_count, error_count = max(moments.sum_cells([CORRECT, INCORRECT]), 0), max(moments.sum_cells([INCORRECT]), 0)
    if counts.layout.multi_label:
        outcome_count = len(counts.layout.labels)
        error_count = max(moments.totals[:CORRECT].reshape(-1, 4)[:, [FN, FP]].sum() / outcome_count, 0)
    rate = min((error_count + 1) / (record_count + 2), 0.5)
    return moments.compute_cluster_size([CORRECT, INCORRECT]) * record_count * rate * (1 - rate) / outcome_count
