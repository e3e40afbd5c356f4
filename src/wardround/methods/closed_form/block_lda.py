"""Shrunk linear discriminant analysis of one block, with an estimate of its scores on held-out patients."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from wardround.methods.closed_form.moments import BlockMoments
from wardround.methods.closed_form.ridge import RidgePath, WithinClassPath

SHRINKAGE_GRID = np.geomspace(1e-3, 1e3, 37)

# Near-duplicates without a patient id predict each other, so less shrinkage always scores better. This is the limit.
MAX_LEVERAGE = 0.3

# A wider block is reduced in float32, in half the time. The rounding error is far below the smallest shrinkage.
MAX_FLOAT64_WIDTH = 1024


@dataclass(frozen=True, eq=False)
class HeldOutScores:
    """The estimated distribution of a discriminant's scores on new patients.

    Attributes:
        means: (scores, seen) the mean scores of each label.
        covariance: (scores, scores) the within-class covariance.
        inflation: The ratio of held-out residuals to training residuals.
        leverage: The mean fraction of its own fitted value that a training case contributes.
    """

    means: np.ndarray
    covariance: np.ndarray
    inflation: float
    leverage: float


@dataclass(frozen=True, eq=False)
class BlockDiscriminant:
    """Maps a row x to one score per seen label: `directions`ᵀ (x − centre), with `directions` (width, seen)."""

    moments: BlockMoments
    shrinkage: float
    directions: np.ndarray
    held_out: HeldOutScores


def build_ridge_path(moments: BlockMoments, scatter: np.ndarray, shrinkage: float | None) -> RidgePath:
    """Factorize one standardized block of `scatter`, the result of `compute_within_scatter`."""
    standardized = scatter[moments.columns, moments.columns] / moments.scale
    standardized /= moments.scale[:, None]
    use_float32 = len(standardized) > MAX_FLOAT64_WIDTH and (shrinkage or SHRINKAGE_GRID[0]) >= SHRINKAGE_GRID[0]
    dtype = np.float32 if use_float32 else np.float64
    return RidgePath(standardized, moments.offsets, moments.source_dof.sum() + 1, dtype)


def fit_block_discriminant(
    moments: BlockMoments, scatter: np.ndarray, shrinkage: float | None = None, total_path: RidgePath | None = None
) -> BlockDiscriminant:
    """Fit W = (S + shrinkage · cases · I)⁻¹ M on standardized features.

    Args:
        moments: The block's moments, which hold the class means M.
        scatter: The within-class scatter S of all blocks.
        shrinkage: If None, the value of `SHRINKAGE_GRID` with the lowest estimated held-out error.
        total_path: `build_ridge_path` of the same records as a single class. It saves factorizing `scatter`.
    """
    counts, total_count = moments.case_counts, moments.case_counts.sum()
    path: RidgePath | WithinClassPath = (
        WithinClassPath(total_path, moments.offsets, counts)
        if total_path
        else build_ridge_path(moments, scatter, shrinkage)
    )
    if shrinkage is None:
        estimates = {
            float(value): _estimate_held_out_scores(moments, path, value * total_count)
            for value in SHRINKAGE_GRID[::-1]
        }
        allowed = [value for value, estimate in estimates.items() if estimate.leverage <= MAX_LEVERAGE]
        shrinkage = min(allowed or [SHRINKAGE_GRID[-1]], key=lambda key: _estimate_log_error(estimates[key], counts))
    ridge = shrinkage * total_count
    held_out = _estimate_held_out_scores(moments, path, ridge)
    held_out = replace(held_out, means=_clip_held_out_means(held_out.means, path.compute_products(ridge)[0]))
    return BlockDiscriminant(moments, shrinkage, path.solve(ridge) / moments.scale[:, None], held_out)


def _clip_held_out_means(means: np.ndarray, training_means: np.ndarray) -> np.ndarray:
    """Project `means` onto the positive semi-definite matrices in the range of `training_means`.

    Leaving a case out lowers the score of its own label even along directions in which the fitted scores are constant,
    as when a block has fewer features than there are labels. Unclipped, that would look like perfect separation.
    """
    eigenvalues, axes = np.linalg.eigh(training_means)
    in_range = eigenvalues > 1e-9 * max(eigenvalues[-1], 0)
    axes, scales = axes[:, in_range], np.sqrt(eigenvalues[in_range])
    root, inverse_root = axes * scales, axes / scales
    ratios, rotation = np.linalg.eigh(inverse_root.T @ means @ inverse_root)
    return (root @ rotation * np.maximum(ratios, 0)) @ (root @ rotation).T


def _estimate_held_out_scores(moments: BlockMoments, path: RidgePath | WithinClassPath, ridge: float) -> HeldOutScores:
    """Estimate leave-one-case-out moments, with each case's leverage h replaced by that of its label.

    With odds θ = h / (1 − h), leaving a case out multiplies its residual by 1 + θ. It also lowers the mean score of its
    own label by θ / cases, which is the case's contribution to the class mean.
    """
    counts, odds = moments.case_counts, _solve_leverage_odds(moments, path.compute_degrees_of_freedom(ridge))
    training_means, scatter = path.compute_products(ridge)
    centring = np.eye(len(counts)) - counts / counts.sum()
    means = training_means - centring * (odds[:-1] / counts) @ centring.T
    weights = moments.source_dof * moments.source_variance + 1e-12
    inflation = float(np.average((1 + odds) ** -2.0, weights=weights) ** -0.5)
    covariance = scatter * inflation**2 / max(moments.case_dof, 1)
    return HeldOutScores(means, covariance, inflation, float(np.average(odds / (1 + odds), weights=weights)))


def _solve_leverage_odds(moments: BlockMoments, model_dof: float) -> np.ndarray:
    """Return θ for each source of scatter: proportional to its variance, with leverages that add up to `model_dof`."""

    def compute_excess(log_rate: float) -> float:
        odds = np.exp(log_rate) * moments.source_variance
        return float(moments.source_dof @ (odds / (1 + odds))) - model_dof

    if not compute_excess(-40) < 0 < compute_excess(40):  # there is no scatter, or the fit interpolates it
        return moments.source_variance * (0 if compute_excess(-40) >= 0 else 1e6)
    return np.exp(scipy.optimize.brentq(compute_excess, -40, 40)) * moments.source_variance


def _estimate_log_error(estimate: HeldOutScores, counts: np.ndarray) -> float:
    """Return the log of the summed pairwise error rates, each weighted by the geometric mean of the pair's counts."""
    if len(counts) < 2:
        return 0.0
    first, second = np.triu_indices(len(counts), 1)

    def compute_contrast(matrix: np.ndarray) -> np.ndarray:
        return matrix[first, first] + matrix[second, second] - 2 * matrix[first, second]

    distance = compute_contrast(estimate.means) / np.sqrt(np.maximum(compute_contrast(estimate.covariance), 1e-30))
    weights = np.sqrt(counts[first] * counts[second])
    return float(scipy.special.logsumexp(scipy.special.log_ndtr(-distance / 2), b=weights))
