"""Fits heads to pooled statistics: a discriminant per block, then a Gaussian model of their held-out scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from wardround.encoders.blocks import BlockLayout
from wardround.methods.closed_form.block_lda import BlockDiscriminant, build_ridge_path, fit_block_discriminant
from wardround.methods.closed_form.moments import compute_block_moments, compute_within_scatter
from wardround.methods.closed_form.ridge import RidgePath
from wardround.methods.closed_form.statistics import SufficientStatistics
from wardround.models.heads import Head, OneVsRestHeads, SoftmaxHeads, compute_thresholds, plan_heads
from wardround.models.leave_one_out import LeaveOneOutTransform

# Pseudo-cases that scatter as widely as the class means. They prevent overconfidence from a few records.
PSEUDO_CASE_COUNT = 2.0

# The squared distance between classes beyond which the scores' tails are closer to exponential than to Gaussian.
GAUSSIAN_SQUARED_DISTANCE = 6.0

THRESHOLD_EXPONENT = 0.5  # for `compute_thresholds`; tuned for macro-F1 on training folds


@dataclass(frozen=True, eq=False)
class HeadsFit[HeadsT, ShrinkageT]:
    """The heads on all blocks, those on each input alone, and the shrinkage of each block that had records."""

    heads: HeadsT
    by_input: dict[str, HeadsT]
    shrinkage: dict[str, ShrinkageT]
    leave_one_out: LeaveOneOutTransform


def fit_heads(
    statistics: SufficientStatistics,
    layout: BlockLayout,
    shrinkage: float | None = None,
    total_paths: Mapping[str, RidgePath] | None = None,
    *,
    temper_prior: bool = True,
) -> HeadsFit[SoftmaxHeads, float]:
    """Fit the heads of a single-label study.

    Args:
        statistics: The sums over at least one record.
        layout: The blocks of `statistics`.
        shrinkage: As in `fit_block_discriminant`.
        total_paths: Each block's `total_path` for `fit_block_discriminant`.
        temper_prior: Divide the log-prior by the temperature too, which preserves the ranking of the labels.
    """
    scatter = compute_within_scatter(statistics, layout)
    discriminants = {
        name: fit_block_discriminant(moments, scatter, shrinkage, total_paths[name] if total_paths else None)
        for name, moments in compute_block_moments(statistics, scatter, layout).items()
    }
    # Every head takes its prior from all records, because the presence of an input is not evidence.
    counts = statistics.record_counts.sum(axis=0)
    bits = {name: block.bit for name, block in layout.blocks.items()}

    def fit_inputs(*input_names: str) -> SoftmaxHeads:
        block_labels = {
            name: discriminant.moments.labels
            for name, discriminant in discriminants.items()
            if layout.blocks[name].input_name in input_names
        }
        plan = plan_heads(np.flatnonzero(counts), block_labels, bits, layout.inputs.pattern_count)
        return SoftmaxHeads(
            {
                pattern: _stack_discriminants(
                    [discriminants[name] for name in names], labels, scatter, counts, temper_prior
                )
                for pattern, names, labels in plan
            }
        )

    by_input = {name: fit_inputs(name) for name in layout.inputs.encoders}
    shrinkages = {name: discriminant.shrinkage for name, discriminant in discriminants.items()}
    transform = _fit_leave_one_out(discriminants.values(), len(counts), layout.width)
    return HeadsFit(fit_inputs(*by_input), by_input, shrinkages, transform)


def fit_one_vs_rest(
    statistics: SufficientStatistics, layout: BlockLayout, shrinkage: float | None = None
) -> HeadsFit[OneVsRestHeads, list[float]]:
    """Fit the heads of a multi-label study with one factorization per block. Arguments are as in `fit_heads`."""
    *label_groups, total_group = np.eye(statistics.record_counts.shape[1])
    total = statistics.regroup(total_group[None])
    scatter = compute_within_scatter(total, layout)
    moments = compute_block_moments(total, scatter, layout)
    total_paths = {name: build_ridge_path(moments[name], scatter, shrinkage) for name in moments}
    del scatter
    binary_statistics = (statistics.regroup(np.array([total_group - group, group])) for group in label_groups)
    fits = [fit_heads(binary, layout, shrinkage, total_paths, temper_prior=False) for binary in binary_statistics]
    prevalence = statistics.record_counts.sum(axis=0)[:-1] / total.record_counts.sum()
    thresholds = compute_thresholds(prevalence, THRESHOLD_EXPONENT)
    return HeadsFit(
        OneVsRestHeads(tuple(fit.heads for fit in fits), thresholds),
        {name: OneVsRestHeads(tuple(fit.by_input[name] for fit in fits), thresholds) for name in fits[0].by_input},
        {name: [fit.shrinkage[name] for fit in fits] for name in total_paths},
        LeaveOneOutTransform(
            np.array([fit.leave_one_out.scale for fit in fits]), np.array([fit.leave_one_out.shift for fit in fits])
        ),
    )


def _fit_leave_one_out(
    discriminants: Iterable[BlockDiscriminant], label_count: int, width: int
) -> LeaveOneOutTransform:
    scale, shift = np.ones(width), np.zeros((label_count, width))
    for discriminant in discriminants:
        moments, held_out, directions = discriminant.moments, discriminant.held_out, discriminant.directions
        feature_scale = np.where(np.isfinite(moments.scale), moments.scale, 0)  # infinite for a constant feature
        means = moments.centre + moments.offsets.T * feature_scale
        score_offsets = held_out.means.T + (moments.centre - held_out.inflation * means) @ directions
        scale[moments.columns] = held_out.inflation
        shift[moments.labels, moments.columns] = score_offsets @ np.linalg.pinv(directions, rcond=1e-9)
    return LeaveOneOutTransform(scale, shift)


def _stack_discriminants(
    discriminants: Sequence[BlockDiscriminant],
    labels: np.ndarray,
    scatter: np.ndarray,
    counts: np.ndarray,
    temper_prior: bool,
) -> Head:
    """Run linear discriminant analysis on the held-out scores, and express it as one head on the features."""
    log_prior = np.log(counts[labels] / counts[labels].sum())
    if not discriminants:
        return Head(labels, np.zeros((len(scatter), len(labels))), log_prior)
    directions = np.hstack([_pad_directions(block, len(scatter)) for block in discriminants])
    origin = np.concatenate([block.moments.centre @ block.directions for block in discriminants])
    means = np.vstack([block.held_out.means[:, np.isin(block.moments.labels, labels)] for block in discriminants])
    covariance = _estimate_score_covariance(discriminants, directions, scatter)

    # Each block's scores have their own scale, so the correlation matrix is inverted. The means have an error of about
    # 1 / √cases, and the ridge keeps that error from counting as evidence where two scores are nearly collinear.
    scale = np.sqrt(np.maximum(np.diag(covariance), 1e-100))[:, None]
    case_counts = [block.moments.case_counts for block in discriminants]
    ridge = np.concatenate([np.full(len(cases), np.mean(1 / cases)) for cases in case_counts])
    mixing = np.linalg.solve(covariance / scale / scale.T + np.diag(ridge), means / scale) / scale
    bias = -((means / 2 + origin[:, None]) * mixing).sum(axis=0)
    temperature = _compute_temperature(means.T @ mixing, np.exp(log_prior))
    bias = bias / temperature + log_prior / (temperature if temper_prior else 1)
    return Head(labels, directions @ mixing / temperature, bias)


def _compute_temperature(products: np.ndarray, prior: np.ndarray) -> float:
    """Correct for the heavy tails of real scores, which make a Gaussian model overconfident for distant classes.

    For classes at distance Δ, Gaussian log-odds grow as Δ² and those of exponential tails as Δ; this interpolates.
    `products` (labels, labels) are the Mahalanobis inner products of the class means.
    """
    if len(prior) == 1:
        return 1.0
    squared_distances = np.add.outer(np.diag(products), np.diag(products)) - 2 * products
    np.fill_diagonal(squared_distances, np.inf)
    return float(np.sqrt(1 + prior @ squared_distances.min(axis=1) / GAUSSIAN_SQUARED_DISTANCE))


def _estimate_score_covariance(
    discriminants: Sequence[BlockDiscriminant], directions: np.ndarray, scatter: np.ndarray
) -> np.ndarray:
    """Return the within-class covariance of all held-out scores. Its cross terms discount correlated evidence."""
    scales, priors = [], []
    for block in discriminants:
        means, dof = block.held_out.means, block.moments.case_dof + PSEUDO_CASE_COUNT
        scales += [block.held_out.inflation / np.sqrt(dof)] * len(means)
        priors.append(means @ means.T / len(means) * PSEUDO_CASE_COUNT / dof)
    scaled = directions * scales
    return scaled.T @ scipy.linalg.blas.dsymm(1.0, scatter, scaled) + scipy.linalg.block_diag(*priors)


def _pad_directions(discriminant: BlockDiscriminant, width: int) -> np.ndarray:
    directions = np.zeros((width, discriminant.directions.shape[1]))
    directions[discriminant.moments.columns] = discriminant.directions
    return directions
