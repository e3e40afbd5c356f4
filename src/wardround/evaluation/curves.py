"""ROC and reliability curves, AUROC and calibration error, from histograms of probabilities."""

import math

import numpy as np

from wardround.evaluation.counts import BIN_CENTERS, CONFIDENCE_BINS
from wardround.evaluation.intervals import LOW_SNR_REASON, MIN_SNR, Z_95, Metric, compute_wilson_interval
from wardround.evaluation.point_metrics import PROPORTIONS
from wardround.study import FrozenConfig

ROC_POINTS = 100
MAX_AUROC_NOISE = 0.1  # at a larger standard deviation, the interval spans most of [0.5, 1]


class ReliabilityBin(FrozenConfig):
    """The mean `confidence` of `count` predictions, and the `observed` fraction that was correct."""

    confidence: float
    observed: float
    count: float


def compute_auroc(histograms: np.ndarray, noise: np.ndarray, cluster_sizes: np.ndarray) -> Metric:
    """Estimate one label's AUROC.

    Args:
        histograms: (2, bins) counts of the label's probability in positive and in negative records.
        noise: (2,) the noise standard deviation per bin of each histogram.
        cluster_sizes: (2,) records per patient in each histogram.
    """
    totals = histograms.sum(axis=1)
    if (totals <= MIN_SNR * noise * math.sqrt(histograms.shape[1])).any():
        reason = PROPORTIONS["specificity" if totals[0] else "sensitivity"].undefined_reason
        return Metric(reason=LOW_SNR_REASON if noise.any() else reason)
    fractions = histograms / totals[:, None]
    midranks = fractions.cumsum(axis=1) - fractions / 2
    placements = np.stack([midranks[1], 1 - midranks[0]])  # DeLong's placement values
    area = float(np.clip(fractions[0] @ placements[0], 0, 1))

    # DeLong's variance vanishes with few errors, so Newcombe's, which depends only on the area, is its floor.
    sizes, squared_errors = totals / cluster_sizes, (placements - area) ** 2
    delong = ((fractions.clip(min=0) * squared_errors).sum(axis=1) / sizes).sum() / max(area * (1 - area), 1e-12)
    newcombe = (1 + max(sizes.mean() - 1, 0) * ((1 - area) / (2 - area) + area / (1 + area))) / sizes.prod()
    noise_variance = (squared_errors.sum(axis=1) * (noise / totals) ** 2).sum()
    if noise_variance > MAX_AUROC_NOISE**2:
        return Metric(reason=LOW_SNR_REASON)
    auroc = compute_wilson_interval(area, max(1 / max(delong, newcombe), min(sizes)), (noise_variance, 0, 0))
    if not noise.any():
        return auroc
    # Pairs within a coarse bin count as ties, which biases the area downwards, so the upper limit is raised.
    return Metric.from_clipped(area, auroc.low or 0, (auroc.high or 0) + abs(fractions[0] @ fractions[1]) / 4)


def compute_roc_curve(histograms: np.ndarray) -> list[tuple[float, float]]:
    """Return evenly spaced (false positive rate, true positive rate) points from (2, bins) histograms."""
    rates = np.pad(histograms[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0))) / histograms.sum(axis=1, keepdims=True)
    # Noise can break monotonicity, so average the upper and lower monotone envelopes.
    envelopes = np.maximum.accumulate(rates, axis=1) + np.minimum.accumulate(rates[:, ::-1], axis=1)[:, ::-1]
    rates = (envelopes / 2).clip(0, 1)
    rates[:, 0], rates[:, -1] = 0, 1
    indices = np.unique(np.searchsorted(rates.mean(axis=0), np.linspace(0, 1, ROC_POINTS + 1)))
    return [(round(fpr, 6), round(tpr, 6)) for tpr, fpr in rates[:, indices].T.tolist()]


def compute_reliability_curve(table: np.ndarray, noise: float) -> list[ReliabilityBin]:
    """Return the bins of a (bins, 3) reliability table, omitting those that are empty or below `MIN_SNR`."""
    sizes = table[:, :2].sum(axis=1)
    return [
        ReliabilityBin(
            confidence=center + np.clip(offset / size, -0.5, 0.5) / CONFIDENCE_BINS,
            observed=np.clip(correct / size, 0, 1),
            count=size,
        )
        for center, (correct, _, offset), size in zip(BIN_CENTERS, table, sizes, strict=True)
        if size > MIN_SNR * noise * math.sqrt(2)
    ]


def compute_calibration_error(table: np.ndarray, noise: float, cluster_size: float) -> Metric:
    """Estimate the expected calibration error.

    Args:
        table: A (bins, 3) reliability table of `compute_counts`.
        noise: The noise standard deviation of each entry.
        cluster_size: Records per patient.
    """
    sizes = table[:, :2].sum(axis=1)
    total = sizes.sum()
    if total <= MIN_SNR * noise * math.sqrt(2 * len(table)):
        return Metric(reason=LOW_SNR_REASON if noise else "no records")
    gaps = np.abs(sizes * BIN_CENTERS + table[:, 2] / CONFIDENCE_BINS - table[:, 0])
    noise_variances = noise**2 * (BIN_CENTERS**2 + (1 - BIN_CENTERS) ** 2)
    correct, incorrect = table[:, :2].clip(min=0).T
    # The observed binomial variance is 0 in a bin without errors, so the predicted one is its floor.
    observed_variances = correct * incorrect / (correct + incorrect).clip(min=1e-12)
    variances = cluster_size * np.maximum(observed_variances, sizes * BIN_CENTERS * (1 - BIN_CENTERS)) + noise_variances

    # Absolute gaps are biased upwards. The estimate removes most of the noise's bias; the interval covers the rest.
    error = np.sqrt((gaps**2 - noise_variances).clip(min=0)).sum()
    bias = math.sqrt(2 / math.pi) * np.sqrt(variances).sum()
    margin = Z_95 * math.sqrt(variances.sum())
    low = gaps.sum() - max(bias + math.sqrt(1 - 2 / math.pi) * margin, margin)
    return Metric.from_clipped(error / total, low / total, (gaps.sum() + margin) / total)
