"""Fits heads to noisy statistics: a denoised discriminant per input, combined as independent evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import scipy

from wardround.encoders.inputs import StudyInputs
from wardround.methods.closed_form.groups import TOTAL_GROUP_WEIGHT
from wardround.methods.closed_form.private_statistics import NoisyStatistics, compute_amplitudes
from wardround.models.heads import AnyHeads, Head, OneVsRestHeads, SoftmaxHeads, compute_thresholds, plan_heads
from wardround.study import Study

# Rows have norm 1, so these constants hold for any encoder and any width.
PRIOR_SQUARED_DISTANCE = 0.35  # the expected squared distance from a class mean to the overall mean
PRIOR_VARIANCE_EXPONENT = 1.2  # class means differ along an axis in proportion to its variance to this power
VARIANCE_FLOOR = 0.06  # divided evenly among the axes
NOISE_RIDGE, SAMPLE_RIDGE, MAX_RIDGE = 1.2, 1.0, 0.03
MAX_BETWEEN_CLASS_FRACTION = 0.45  # of the variance along an axis
SITE_VARIANCE = 0.02  # the variance of a class mean between sites, relative to that between patients
MAX_MEAN_NOISE = 0.03  # a label has a low signal-to-noise ratio if each coordinate of its mean has more noise

# The prior is a label's count to this power. At 1, a rare label with a noisy mean would never be predicted.
PRIOR_EXPONENT = 0.45
THRESHOLD_EXPONENT = 0.75  # higher than without noise, because noise shrinks probabilities towards the prior
MIN_COUNT_Z_SCORE = 2.0  # an optional input scores a label only if the label's count exceeds 0 by this margin


@dataclass(frozen=True, eq=False)
class NoisyDiscriminant:
    """`rows @ weights + bias` are log-likelihoods, up to a constant.

    Attributes:
        weights: (width, labels).
        bias: (labels,).
        counts: (labels,) noisy but positive counts.
        optimism: (labels,) the amount that a training row of weight 1 adds to the score of its own label.
    """

    weights: np.ndarray
    bias: np.ndarray
    counts: np.ndarray
    optimism: np.ndarray


@dataclass(frozen=True, eq=False)
class PrivateFit[HeadsT]:
    """`optimism` (patterns, labels) is as in `CentredClassifier`. `is_low_snr` (labels,) marks unreliable labels."""

    heads: HeadsT
    optimism: np.ndarray
    is_low_snr: np.ndarray


def fit_private_heads(
    study: Study,
    statistics: Mapping[str, NoisyStatistics],
    shrinkage: float | None = None,
    local: Mapping[str, NoisyStatistics] | None = None,
) -> PrivateFit[AnyHeads]:
    """Fit the heads of a study.

    Args:
        study: A single-label or multi-label study.
        statistics: The totals of each input, in the order of `StudyInputs`. The first input's counts give the prior.
        shrinkage: As in `fit_noisy_discriminant`.
        local: One site's exact statistics, which `statistics` must not include. With them, the heads are those of
            `fit_site_discriminant`, and must stay at that site.
    """
    inputs = StudyInputs(study)
    if not study.multi_label:
        fit = _fit_softmax_heads(inputs, statistics, local, shrinkage, PRIOR_EXPONENT)
        return PrivateFit(fit.heads, fit.optimism, fit.is_low_snr)
    binary_statistics, binary_local = (
        [
            {name: _get_binary_statistics(totals, label) for name, totals in source.items()}
            for label in range(len(study.labels))
        ]
        for source in (statistics, local or {})
    )
    # The thresholds account for rare labels, so the probabilities use the true prior.
    fits = [
        _fit_softmax_heads(inputs, *sources, shrinkage, prior_exponent=1.0)
        for sources in zip(binary_statistics, binary_local, strict=True)
    ]
    counts = np.array([clamp_counts(next(iter(binary.values()))) for binary in binary_statistics])
    thresholds = compute_thresholds(counts[:, 1] / counts.sum(axis=1), THRESHOLD_EXPONENT)
    return PrivateFit(
        OneVsRestHeads(tuple(fit.heads for fit in fits), thresholds),
        np.column_stack([fit.optimism[:, 1] for fit in fits]),
        np.array([fit.is_low_snr[1] for fit in fits]),
    )


def fit_noisy_discriminant(statistics: NoisyStatistics, shrinkage: float | None = None) -> NoisyDiscriminant:
    """Fit linear discriminant analysis to one input, shrinking each estimate according to its noise.

    Args:
        statistics: The input's totals.
        shrinkage: The ridge, in units of the mean eigenvalue. If None, it follows from the noise and the count.
    """
    width, counts = len(statistics.gram), clamp_counts(statistics)
    total = counts.sum()
    prior, centre, gram_noise = counts / total, statistics.sums.sum(axis=0) / total, statistics.gram_noise / total
    variances, axes = _decompose_covariance(_compute_covariance(statistics, total), gram_noise)

    # Each class mean is a posterior mean, so a rare label keeps only the axes on which its signal exceeds the noise.
    signal = _compute_signal(variances)
    mean_noise = (np.eye(len(counts)) - prior) ** 2 @ (statistics.sums_noise / counts) ** 2
    gain = signal / (signal + mean_noise[:, None])
    scale = np.sqrt(
        variances + (shrinkage / width if shrinkage else _compute_ridge(gram_noise * np.sqrt(width), total))
    )
    means = gain * ((statistics.sums / counts[:, None] - centre) @ axes) / scale
    weights, bias = _solve_discriminant(means, prior, axes / scale, centre)
    return NoisyDiscriminant(weights, bias, counts, gain @ (variances / scale**2) / counts)


def fit_site_discriminant(others: NoisyStatistics, local: NoisyStatistics) -> NoisyDiscriminant:
    """Fit one input from the other sites' noisy totals and one site's exact statistics, weighting each by precision.

    Pooling would spread the noise of a label's total over all of its patients. Here, the site's own patients count in
    full, and the others' count for less along each axis where the noise, or the difference between sites, exceeds
    their sampling error.
    """
    width, other_counts, local_counts = len(others.gram), clamp_counts(others), np.maximum(local.counts, 0)
    other_total, local_total = other_counts.sum(), max(local_counts.sum(), 1e-9)
    # An entry of the covariance of n unit vectors has a sampling variance of about 1 / (n · width²).
    other_size = 1 / ((width * others.gram_noise / other_total) ** 2 + 1 / other_total)
    fraction = other_size / (other_size + local_total)
    covariance = fraction * _compute_covariance(others, other_total)
    covariance += (1 - fraction) * _compute_covariance(local, local_total)
    gram_noise = fraction * others.gram_noise / other_total
    variances, axes = _decompose_covariance(covariance, gram_noise)
    sample_size = 1 / (fraction**2 / other_total + (1 - fraction) ** 2 / local_total)
    scale = np.sqrt(variances + _compute_ridge(gram_noise * np.sqrt(width), sample_size))

    counts = other_counts + local_counts
    centre = (others.sums + local.sums).sum(axis=0) / counts.sum()
    other_sums = (others.sums - np.outer(other_counts, centre)) @ axes
    local_sums = (local.sums - np.outer(local_counts, centre)) @ axes
    # The weight of another site's patient, relative to one of this site's.
    discount = 1 / (
        1 + SITE_VARIANCE * other_counts[:, None] + others.sums_noise**2 / other_counts[:, None] / variances
    )
    sizes = local_counts[:, None] + discount * other_counts[:, None] + variances / _compute_signal(variances)
    means = (local_sums + discount * other_sums) / sizes / scale
    weights, bias = _solve_discriminant(means, counts / counts.sum(), axes / scale, centre)
    return NoisyDiscriminant(weights, bias, counts, (variances / scale**2 / sizes).sum(axis=1))


def clamp_counts(statistics: NoisyStatistics) -> np.ndarray:
    """Clamp each noisy count to at least its noise standard deviation."""
    return np.maximum(statistics.counts, max(statistics.counts_noise, 1e-3))


def get_min_patient_count(sums_noise: float) -> float:
    """Return the count under which a label has a low signal-to-noise ratio."""
    return sums_noise / MAX_MEAN_NOISE


def compute_shortfall(counts: np.ndarray, min_count: float) -> np.ndarray:
    """Return (labels,) the factor by which each label's weighted `counts` (inputs, labels) are under `min_count`."""
    return min_count / np.linalg.norm(np.maximum(counts, 1e-9), axis=0)


def denoise_eigenvalues(eigenvalues: np.ndarray, noise: float) -> np.ndarray:
    """Estimate the true variance along each eigenvector of a covariance matrix with symmetric Gaussian noise.

    Noise of standard deviation σ spreads the eigenvalues. The correction λᵢ − 2σ² Σⱼ 1 / (λᵢ − λⱼ) is smoothed at σ.
    """
    if not noise:
        return np.maximum(eigenvalues, 0)
    gaps = np.subtract.outer(eigenvalues, eigenvalues) / noise
    return np.sort(np.maximum(eigenvalues - 2 * noise * (gaps / (gaps**2 + 1)).sum(axis=1), 0))


def _fit_softmax_heads(
    inputs: StudyInputs,
    statistics: Mapping[str, NoisyStatistics],
    local: Mapping[str, NoisyStatistics] | None,
    shrinkage: float | None,
    prior_exponent: float,
) -> PrivateFit[SoftmaxHeads]:
    discriminants = {
        name: fit_site_discriminant(totals, local[name]) if local else fit_noisy_discriminant(totals, shrinkage)
        for name, totals in statistics.items()
    }
    log_prior = prior_exponent * np.log(next(iter(discriminants.values())).counts)
    all_labels = np.arange(len(log_prior))
    input_labels = {
        name: np.flatnonzero(
            totals.counts + (local[name].counts if local else 0) > MIN_COUNT_Z_SCORE * totals.counts_noise
        )
        if inputs.bits[name] and len(statistics) > 1
        else all_labels
        for name, totals in statistics.items()
    }
    heads = {}
    for pattern, names, labels in plan_heads(all_labels, input_labels, inputs.bits, inputs.pattern_count):
        weights = np.vstack([discriminants[name].weights * (name in names) for name in discriminants])
        bias = log_prior + sum(discriminants[name].bias for name in names)
        heads[pattern] = Head(labels, weights[:, labels], bias[labels])

    amplitudes = compute_amplitudes(inputs)
    optimism = np.sum([np.outer(amplitudes[name], discriminants[name].optimism) for name in discriminants], axis=0)
    min_count = get_min_patient_count(next(iter(statistics.values())).sums_noise)
    shortfall = compute_shortfall(np.array([totals.counts for totals in statistics.values()]), min_count)
    return PrivateFit(SoftmaxHeads(heads), optimism, shortfall > 1)


def _get_binary_statistics(statistics: NoisyStatistics, label: int) -> NoisyStatistics:
    """Return the groups (absent, present) of one label, from the groups of a multi-label study.

    A record with k labels has weight 1 / √k in each. The counts give the mean of √k, which corrects that on average.
    """
    label_amplitude = (1 - TOTAL_GROUP_WEIGHT) ** 0.5
    total_count = max(statistics.counts[-1] / TOTAL_GROUP_WEIGHT**0.5, 1e-3)
    mean_root = statistics.counts[:-1].sum() / label_amplitude / total_count
    gain = np.clip(mean_root, 1, np.sqrt(len(statistics.counts) - 1)) / label_amplitude
    mixing, groups = np.array([[-gain, TOTAL_GROUP_WEIGHT**-0.5], [gain, 0]]), [label, -1]
    return replace(
        statistics,
        sums=mixing @ statistics.sums[groups],
        counts=mixing @ statistics.counts[groups],
        sums_noise=gain * statistics.sums_noise,
        counts_noise=gain * statistics.counts_noise,
    )


def _compute_covariance(statistics: NoisyStatistics, total: float) -> np.ndarray:
    centre = statistics.sums.sum(axis=0) / total
    return statistics.gram / total - np.outer(centre, centre)


def _decompose_covariance(covariance: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the denoised variances (width,) and their axes (width, width)."""
    eigenvalues, axes = scipy.linalg.eigh(covariance, driver="evd")
    return denoise_eigenvalues(eigenvalues, noise) + VARIANCE_FLOOR / len(covariance), axes


def _compute_signal(variances: np.ndarray) -> np.ndarray:
    """Return (width,) the prior variance of a class mean along each axis."""
    return PRIOR_SQUARED_DISTANCE * variances**PRIOR_VARIANCE_EXPONENT / (variances**PRIOR_VARIANCE_EXPONENT).sum()


def _solve_discriminant(
    means: np.ndarray, prior: np.ndarray, whitening: np.ndarray, centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and bias for class `means` (labels, width) in the coordinates (x − `centre`) @ `whitening`."""
    solution = _solve_within_class(means, prior)
    weights = whitening @ solution.T
    return weights, -(solution * means).sum(axis=1) / 2 - centre @ weights


def _compute_ridge(noise_floor: float, patient_count: float) -> float:
    """Return a ridge for the eigenvalues that cannot be estimated, because of `noise_floor` or of too few patients."""
    return 1 / (1 / (NOISE_RIDGE * noise_floor + SAMPLE_RIDGE / patient_count) + 1 / MAX_RIDGE)


def _solve_within_class(means: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Multiply `means` (labels, width) by the inverse within-class covariance, given an identity total covariance."""
    _, singular_values, directions = np.linalg.svd(np.sqrt(prior)[:, None] * means, full_matrices=False)
    between = np.minimum(singular_values**2, MAX_BETWEEN_CLASS_FRACTION)
    return means + (means @ directions.T * (between / (1 - between))) @ directions
