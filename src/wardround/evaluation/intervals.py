"""95% confidence intervals that account for correlated records within a patient, and for privacy noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from wardround.evaluation.counts import Counts, compute_cell_indicators
from wardround.study import FrozenConfig

Z_95 = 1.959964
MIN_SNR = 3.0  # noise standard deviations that a count must exceed to be used as a denominator
LOW_SNR_REASON = "too few cases to tell from the privacy noise"
PRIOR_PATIENTS = 2.0


class Metric(FrozenConfig):
    """An estimate with its 95% interval or, if `value` is None, the `reason` why it is undefined."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    reason: str | None = None

    @classmethod
    def from_clipped(cls, value: float, low: float, high: float) -> Self:
        """Return a metric clipped to 0 ≤ low ≤ value ≤ high ≤ 1."""
        value = min(max(value, 0.0), 1.0)
        return cls(value=value, low=min(max(low, 0.0), value), high=max(min(high, 1.0), value))

    def __str__(self) -> str:
        if self.value is None:
            return f"undefined ({self.reason})"
        return f"{self.value:.3f}" + ("" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})")


def compute_wilson_interval(proportion: float, size: float, noise: tuple[float, float, float] = (0, 0, 0)) -> Metric:
    """Return the p within `Z_95` deviations of `proportion`, at variance p(1 - p)/size + noise · (1, p, p²)."""
    a = 1 + Z_95**2 * (1 / size - noise[2])
    b = 2 * proportion + Z_95**2 * (1 / size + noise[1])
    c = proportion**2 - Z_95**2 * noise[0]
    root = math.sqrt(max(b**2 - 4 * a * c, 0))
    return Metric.from_clipped(proportion, (b - root) / (2 * a), (b + root) / (2 * a))


def estimate_clustered_proportion(hits: np.ndarray, totals: np.ndarray, undefined_reason: str) -> Metric:
    """Estimate Σ hits / Σ totals from (patients,) counts."""
    cells = np.column_stack([hits, totals - hits]).astype(float)
    moments = CellMoments(cells.sum(axis=0), cells.T @ cells, np.zeros((2, 2)))
    return moments.estimate_proportion([0], [1], undefined_reason)


@dataclass(frozen=True, eq=False)
class CellMoments:
    """The first and second moments of cell counts. Methods take lists of cell indices.

    Attributes:
        totals: (cells,) counts.
        products: (cells, cells) the sum over patients of the outer product of each patient's counts.
        noise: (cells, cells) the covariance of the privacy noise.
    """

    totals: np.ndarray
    products: np.ndarray
    noise: np.ndarray

    @classmethod
    def from_counts(cls, counts: Counts) -> Self:
        """Return the moments of the cells of `compute_cell_indicators`."""
        confusion, label_count = counts.sums["confusion"], len(counts.layout.labels)
        if counts.layout.multi_label:
            values, to_cells = np.r_[confusion.ravel(), counts.sums["exact"]], np.eye(4 * label_count + 2)
            noise = np.repeat([counts.noise.get(name, 0.0) for name in ("confusion", "exact")], [4 * label_count, 2])
        else:
            entries = np.nonzero(counts.layout.noisy | (confusion != 0))
            values = confusion[entries]
            to_cells = compute_cell_indicators(*np.eye(label_count, dtype=bool)[np.array(entries)]).astype(float)
            noise = np.full(len(values), counts.noise.get("confusion", 0.0))
        # With a weight of 1 per patient, the variance is at most that of one record per patient.
        products = (to_cells.T * values.clip(min=0)) @ to_cells if counts.layout.noisy else counts.sums["products"]
        return cls(values @ to_cells, products, (to_cells.T * noise**2) @ to_cells)

    def sum_cells(self, cells: list[int]) -> float:
        """Return the total count of `cells`."""
        return float(self.totals[cells].sum())

    def compute_cluster_size(self, cells: list[int]) -> float:
        """Return the record-weighted mean of records per patient in `cells`, which bounds the design effect."""
        total = self.sum_cells(cells)
        return 1.0 if self.noise.any() or not total else _sum_submatrix(self.products, cells) / total

    def estimate_proportion(self, hits: list[int], misses: list[int], undefined_reason: str) -> Metric:
        """Estimate hits / (hits + misses), with Wilson's interval at the effective sample size."""
        total, design_effect = self.sum_cells(hits + misses), self.compute_cluster_size(hits + misses)
        if not total > self._compute_min_total(hits + misses):
            return Metric(reason=LOW_SNR_REASON if self.noise.any() else undefined_reason)
        proportion = self.sum_cells(hits) / total
        if design_effect > 1:
            # Few patients or few errors say little about the correlation, so shrink towards the worst case.
            gradient = self.compute_gradient(hits, misses)
            observed, binomial = gradient @ self.products @ gradient, total * proportion * (1 - proportion)
            prior = PRIOR_PATIENTS * design_effect
            design_effect = max((observed + prior * design_effect) / (binomial + prior), 1.0)
        hit_noise, miss_noise = (_sum_submatrix(self.noise, cells) / total**2 for cells in (hits, misses))
        noise = hit_noise, -2 * hit_noise, hit_noise + miss_noise
        return compute_wilson_interval(proportion, total / design_effect, noise)

    def compute_clamped_proportion(self, hits: list[int], misses: list[int]) -> float:
        """Return hits / (hits + misses), with the denominator clamped to `MIN_SNR` noise standard deviations."""
        total = max(self.sum_cells(hits + misses), self._compute_min_total(hits + misses))
        return min(max(self.sum_cells(hits) / total, 0.0), 1.0) if total else 0.0

    def compute_gradient(self, hits: list[int], misses: list[int]) -> np.ndarray:
        """Return the (cells,) gradient of a proportion, multiplied by its denominator."""
        gradient, proportion = np.zeros(len(self.totals)), self.compute_clamped_proportion(hits, misses)
        gradient[hits], gradient[misses] = 1 - proportion, -proportion
        return gradient

    def compute_correlations(self, gradients: Sequence[np.ndarray]) -> np.ndarray:
        """Return the correlation matrix of the proportions with these `gradients`, by the delta method."""
        covariance = np.array(gradients) @ (self.products + self.noise) @ np.array(gradients).T
        deviations = np.sqrt(np.diag(covariance).clip(min=1e-12))
        correlations = covariance / np.outer(deviations, deviations)
        np.fill_diagonal(correlations, 1)
        return correlations

    def _compute_min_total(self, cells: list[int]) -> float:
        return MIN_SNR * math.sqrt(_sum_submatrix(self.noise, cells))


def average_metrics(terms: Sequence[Metric], correlations: np.ndarray, fallbacks: Sequence[float] = ()) -> Metric:
    """Average metrics, combining their intervals by Zou and Donner's MOVER, which suits small classes.

    Args:
        terms: The metrics to average.
        correlations: Their (terms, terms) correlation matrix.
        fallbacks: For each term, the value to use if it is undefined. Its interval is then [0, 1].
    """
    values, below, above = np.zeros((3, len(terms)))
    for index, term in enumerate(terms):
        if term.value is None or term.low is None or term.high is None:
            values[index] = fallbacks[index]
        else:
            values[index], below[index], above[index] = term.value, term.value - term.low, term.high - term.value
    imputed, mean = values[[term.value is None for term in terms]], values.mean()
    lower_margin = math.sqrt(max(below @ correlations @ below, 0)) + imputed.sum()
    upper_margin = math.sqrt(max(above @ correlations @ above, 0)) + (1 - imputed).sum()
    return Metric.from_clipped(mean, mean - lower_margin / len(terms), mean + upper_margin / len(terms))


def _sum_submatrix(matrix: np.ndarray, cells: list[int]) -> float:
    return float(matrix[np.ix_(cells, cells)].sum())
