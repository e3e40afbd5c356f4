"""A site's update without noise: sufficient statistics, which add up to those of the pooled records bit for bit."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from wardround.encoders.blocks import QUANTIZATION_STEP, BlockLayout, quantize
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.inputs import contains_pattern
from wardround.methods.closed_form.groups import compute_membership
from wardround.methods.protocol import Shapes
from wardround.models.classifier import Tensors

_STORED_NAMES = ("gram", "features", "squares", "cases", "records")  # in the order of the fields


@dataclass(frozen=True, eq=False)
class SufficientStatistics:
    """Sums over rows x with weights w, by presence pattern and by group of `compute_membership`.

    A *case* is the set of one patient's rows with the same labels and presence pattern. Its weights add up to 1,
    because repeated records are not independent evidence.

    Attributes:
        gram: Σ w x xᵀ, as the upper triangle in column-major order.
        feature_sums: (patterns, groups, width) Σ w x.
        squared_means: (groups, width) Σ x̄² over the mean rows x̄ of the cases.
        case_counts: (patterns, groups) Σ w.
        record_counts: (patterns, groups) Σ 1.
    """

    gram: np.ndarray
    feature_sums: np.ndarray
    squared_means: np.ndarray
    case_counts: np.ndarray
    record_counts: np.ndarray

    @staticmethod
    def get_shapes(width: int, group_count: int, pattern_count: int) -> Shapes:
        """Return the shape of each tensor of `to_tensors`."""
        cells = (pattern_count, group_count)
        shapes = [(width * (width + 1) // 2,), (*cells, width), (group_count, width), cells, cells]
        return dict(zip(_STORED_NAMES, shapes, strict=True))

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        return cls(*(tensors[name] for name in _STORED_NAMES))

    def to_tensors(self) -> Tensors:
        return dict(zip(_STORED_NAMES, vars(self).values(), strict=True))

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(np.add, vars(self).values(), vars(other).values()))

    def regroup(self, mixing: np.ndarray) -> Self:
        """Return the statistics of linear combinations of the groups. `mixing` is (new groups, groups)."""
        counts = self.case_counts @ mixing.T, self.record_counts @ mixing.T
        return type(self)(self.gram, mixing @ self.feature_sums, mixing @ self.squared_means, *counts)

    def sum_patterns(self, required: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `feature_sums`, `case_counts` and `record_counts`, summed over patterns that contain `required`."""
        selected = contains_pattern(np.arange(len(self.case_counts)), required)
        sums, cases, records = self.feature_sums[selected], self.case_counts[selected], self.record_counts[selected]
        return sums.sum(axis=0), cases.sum(axis=0), records.sum(axis=0)


def compute_statistics(dataset: EncodedDataset, layout: BlockLayout) -> SufficientStatistics:
    """Sum over `dataset`. Every term is a multiple of 2⁻³², the fixed-point step of updates, so no addition rounds."""
    groups, patterns = compute_membership(dataset), dataset.get_presence_patterns()[:, None]
    pattern_count, group_count, width = layout.inputs.pattern_count, groups.shape[1], layout.width
    cells = np.hstack([groups & (patterns == pattern) for pattern in range(pattern_count)])
    case_keys = np.column_stack([dataset.patients, np.packbits(cells, axis=1)])
    _, first_rows, row_cases, case_sizes = np.unique(
        case_keys, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    order, root_weights = np.argsort(row_cases), quantize(1 / np.sqrt(case_sizes))

    gram = np.zeros((width, width), order="F")
    feature_sums, squared_means = np.zeros((pattern_count * group_count, width)), np.zeros((group_count, width))
    carry, case_ends = np.zeros(width), np.cumsum(case_sizes)
    for index, rows in layout.iter_chunks(dataset.take(order)):
        weighted = quantize(rows * root_weights[row_cases[order[index]], None])
        gram = scipy.linalg.blas.dsyrk(1.0, weighted.T, beta=1.0, c=gram, overwrite_c=True)

        cases, starts = np.unique(row_cases[order[index]], return_index=True)
        totals = np.add.reduceat(weighted, starts) if len(starts) < len(index) else weighted
        totals[0] += carry
        is_complete = case_ends[cases] <= index[-1] + 1  # the last case may continue in the next chunk
        carry = totals[~is_complete].sum(axis=0)
        cases, totals = cases[is_complete], totals[is_complete]
        feature_sums += cells[first_rows[cases]].T @ (totals * root_weights[cases, None])
        squares = quantize(totals**2 / case_sizes[cases, None], QUANTIZATION_STEP**2)
        squared_means += groups[first_rows[cases]].T @ squares

    def sum_by_cell(case_weights: np.ndarray) -> np.ndarray:
        return (case_weights.astype(np.float64) @ cells[first_rows]).reshape(pattern_count, group_count)

    return SufficientStatistics(
        scipy.linalg.lapack.dtrttp(gram)[0],
        feature_sums.reshape(pattern_count, group_count, width),
        squared_means,
        sum_by_cell(case_sizes * root_weights**2),
        sum_by_cell(case_sizes),
    )
