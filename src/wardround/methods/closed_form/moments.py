"""Class means and within-class scatter, computed from the sufficient statistics."""

from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
import scipy

from wardround.encoders.blocks import QUANTIZATION_STEP, Block, BlockLayout
from wardround.methods.closed_form.statistics import SufficientStatistics

# A feature with a smaller standard deviation is constant up to quantization, and is ignored.
MIN_FEATURE_STD = 4 * QUANTIZATION_STEP


@dataclass(frozen=True, eq=False)
class BlockMoments:
    """One block's moments over the records that have its input.

    The scatter has seen + 1 sources: the cases of each label, and the repeated records within cases.

    Attributes:
        columns: The block's columns in the layout.
        labels: (seen,) the indices of the labels that occur.
        case_counts: (seen,) the number of cases of each label.
        centre: (width,) the mean.
        scale: (width,) the regularized standard deviation. It is infinite for a constant feature.
        offsets: (width, seen) the standardized class means.
        source_dof: (seen + 1,) the degrees of freedom of each source.
        source_variance: (seen + 1,) the relative variance of each source.
    """

    columns: slice
    labels: np.ndarray
    case_counts: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    offsets: np.ndarray
    source_dof: np.ndarray
    source_variance: np.ndarray

    @classmethod
    def from_statistics(cls, statistics: SufficientStatistics, scatter: np.ndarray, block: Block) -> Self:
        """Compute the moments of `block`. `scatter` is the result of `compute_within_scatter`."""
        feature_sums, cases, records = statistics.sum_patterns(block.bit)
        labels, columns = np.flatnonzero(records), block.columns
        cases, means = cases[labels], feature_sums[labels, columns] / cases[labels, None]
        centre = cases @ means / cases.sum()
        within = np.maximum(np.diag(scatter)[columns], 0)
        variance = (within + cases @ (means - centre) ** 2) / cases.sum()
        # The added term limits the gain on a feature that barely varies in training but may vary in new records.
        scale = np.sqrt(variance + variance.mean() * max(1 / cases.sum(), 1e-3))
        scale[variance < MIN_FEATURE_STD**2] = np.inf

        case_scatter = statistics.squared_means[labels, columns] - cases[:, None] * means**2
        between_cases = np.maximum(case_scatter @ scale**-2, 0)
        within_cases = max(within @ scale**-2 - between_cases.sum(), 0)
        dof = np.rint(np.append(cases - 1, records.sum() - cases.sum()))
        # Each label gets two pseudo-cases with the pooled variance, so that a single case has a variance too.
        pooled = between_cases.sum() / max(dof[:-1].sum(), 1)
        source_variance = np.append((between_cases + 2 * pooled) / (dof[:-1] + 2), within_cases / max(dof[-1], 1))
        offsets = ((means - centre) / scale).T
        return cls(columns, labels, cases, centre, scale, offsets, dof, source_variance / len(scale))

    @property
    def case_dof(self) -> float:
        """The degrees of freedom between cases."""
        return float(self.source_dof[:-1].sum())


def compute_block_moments(
    statistics: SufficientStatistics, scatter: np.ndarray, layout: BlockLayout
) -> dict[str, BlockMoments]:
    """Return the moments of each block that at least one record has."""
    return {
        name: BlockMoments.from_statistics(statistics, scatter, block)
        for name, block in layout.blocks.items()
        if statistics.sum_patterns(block.bit)[2].any()
    }


def compute_within_scatter(statistics: SufficientStatistics, layout: BlockLayout) -> np.ndarray:
    """Compute Σ w r rᵀ, where r is a row minus its class mean.

    A block's class mean is taken over the records that have its input, and r is 0 in the blocks of an absent input.

    Returns:
        (width, width), of which only the upper triangle is filled.
    """
    blocks = list(layout.blocks.values())
    column_bits = np.concatenate([np.full(block.width, block.bit) for block in blocks])
    optional_bits = sorted({block.bit for block in blocks} - {0})
    # (sign, bit of the records, bit of the columns). An optional input centres its own block and its cross terms with
    # the required blocks. That also changes the required blocks' own scatter, which the second step restores.
    steps = [step for bit in optional_bits for step in ((-1.0, bit, bit), (1.0, bit, 0))] + [(-1.0, 0, 0)]
    scatter = scipy.linalg.lapack.dtpttr(layout.width, statistics.gram)[0]
    for sign, record_bit, column_bit in steps:
        sums, cases, _ = statistics.sum_patterns(record_bit)
        weighted_means = sums.T / np.sqrt(np.where(cases > 0, cases, 1))
        weighted_means[column_bits & ~column_bit != 0] = 0
        scatter = scipy.linalg.blas.dsyrk(sign, weighted_means, beta=1.0, c=scatter, overwrite_c=True)

    # Cross terms between two optional inputs come from the records that have both.
    for first, second in combinations([block for block in blocks if block.bit], 2):
        if first.bit != second.bit:
            sums, cases, _ = statistics.sum_patterns(first.bit | second.bit)
            first_means, second_means = _compute_means(statistics, first), _compute_means(statistics, second)
            second_residuals = sums[:, second.columns] - cases[:, None] * second_means
            scatter[first.columns, second.columns] -= (
                sums[:, first.columns].T @ second_means + first_means.T @ second_residuals
            )
    return scatter


def _compute_means(statistics: SufficientStatistics, block: Block) -> np.ndarray:
    """Return (groups, block width) class means, with zeros for a group without records."""
    sums, cases, _ = statistics.sum_patterns(block.bit)
    return sums[:, block.columns] / np.where(cases > 0, cases, 1)[:, None]
