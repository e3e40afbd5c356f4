"""Counts and histograms of a model's predictions. Unlike metrics, they can be summed over sites."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.special import expit

from wardround.data.records import compute_patient_weights
from wardround.models.calibration import apply_temperature
from wardround.models.classifier import Tensors

CORRECT, INCORRECT = -2, -1  # the last two columns of `compute_cell_indicators`
CONFIDENCE_BINS = 15
BIN_CENTERS = (np.arange(CONFIDENCE_BINS) + 0.5) / CONFIDENCE_BINS

# Each bin gets independent noise, so noisy counts use few bins and few temperatures.
FINE_EDGES = expit(2 * np.sinh(np.linspace(-6.5, 3.6, 2047)))
COARSE_EDGES = expit(2.5 * np.sinh(np.linspace(-1.9, 1.9, 15)) - 1)
FINE_TEMPERATURES = 2.0 ** (np.arange(-24, 25) / 8)
COARSE_TEMPERATURES = 2.0 ** (np.arange(-3, 4) * 2 / 3)


@dataclass(frozen=True, eq=False)
class LabeledPredictions:
    """Three (records, labels) arrays, and the (records,) patient indices, consecutive from 0."""

    truth: np.ndarray
    probabilities: np.ndarray
    predicted: np.ndarray
    patients: np.ndarray


@dataclass(frozen=True, eq=False)
class CountLayout:
    """The shapes and weighting of a set of counts.

    Attributes:
        noisy: Weight each patient by 1, which bounds the sensitivity. Otherwise each record has weight 1.
        edges: The probability histograms' bin edges. None gives each distinct value a bin: exact, but not mergeable.
        fold_count: 2 keeps separate histograms for two folds of patients, for cross-fitting.
    """

    labels: tuple[str, ...]
    multi_label: bool
    noisy: bool = False
    edges: np.ndarray | None = None
    temperatures: np.ndarray = field(default_factory=lambda: np.ones(1))
    fold_count: int = 1

    @classmethod
    def create_mergeable(cls, labels: tuple[str, ...], multi_label: bool, noisy: bool) -> Self:
        """Return the layout with fixed bins that all sites of a study share."""
        if noisy:
            return cls(labels, multi_label, True, COARSE_EDGES, COARSE_TEMPERATURES)
        return cls(labels, multi_label, False, FINE_EDGES, FINE_TEMPERATURES, fold_count=2)

    @property
    def scored_temperatures(self) -> np.ndarray:
        """The temperatures that have a reliability table. The middle one is 1."""
        return np.ones(1) if self.noisy else self.temperatures

    @property
    def sensitivities(self) -> dict[str, float]:
        """The L2 sensitivity of each noisy tensor to one patient."""
        label_count = len(self.labels)
        common = {"reliability": math.sqrt(1.25), "overconfidence": math.sqrt(len(self.temperatures))}
        if self.multi_label:
            per_label = dict.fromkeys(("confusion", "positives", "negatives"), math.sqrt(label_count))
            return per_label | {"exact": 1.0} | common
        return {"confusion": 1.0, "positives": 1.0, "negatives": math.sqrt(label_count - 1)} | common


@dataclass(frozen=True, eq=False)
class Counts:
    """The `sums` of `compute_counts`, or their total over sites, and each tensor's `noise` standard deviation."""

    layout: CountLayout
    sums: Tensors
    noise: dict[str, float] = field(default_factory=dict)


def compute_counts(layout: CountLayout, predictions: LabeledPredictions, folds: np.ndarray | None = None) -> Tensors:
    """Sum the statistics that all metrics derive from.

    Args:
        layout: The bins and the weighting.
        predictions: The records to count.
        folds: (records,) 0 or 1. Ignored unless `layout.fold_count` is 2.

    Returns:
        confusion: (true label, predicted label) or, if multi-label, (labels, 4) cells.
        exact: If multi-label, (2,) the records with all labels correct, and the rest.
        positives, negatives: (folds, labels, bins) each label's probability in records with and without the label.
        reliability: (folds, temperatures, bins, 3) correct, incorrect, and the confidence's offset within its bin.
        overconfidence: (folds, temperatures) confidence minus correctness.
        products, patients: Unless noisy, the per-patient second moments of the cells, and the patient count.
    """
    patients, truth = predictions.patients, predictions.truth
    weights = compute_patient_weights(patients) if layout.noisy else np.ones(len(patients))
    folds = np.zeros(len(weights), int) if folds is None or layout.fold_count == 1 else folds.astype(int)
    cells = compute_cell_indicators(truth, predictions.predicted)
    if layout.multi_label:
        totals = weights @ cells
        sums = {"confusion": totals[:CORRECT].reshape(-1, 4), "exact": totals[CORRECT:]}
    else:
        sums = {"confusion": (truth.T * weights) @ predictions.predicted}
    sums |= _compute_histograms(layout, predictions, weights, folds)
    sums |= _compute_confidence_sums(layout, predictions, weights, folds)
    if not layout.noisy:
        by_patient = np.zeros((patients.max(initial=-1) + 1, cells.shape[1]))
        np.add.at(by_patient, patients, cells.astype(float))
        sums |= {"products": by_patient.T @ by_patient, "patients": np.array([float(len(by_patient))])}
    return sums


def compute_cell_indicators(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return (records, 4 × labels + 2) bool: each label's TP, FN, FP and TN, then `CORRECT` and `INCORRECT`."""
    by_label = np.stack([truth & predicted, truth & ~predicted, ~truth & predicted, ~truth & ~predicted], axis=2)
    is_correct = (truth == predicted).all(axis=1)
    return np.column_stack([by_label.reshape(len(truth), 4 * truth.shape[1]), is_correct, ~is_correct])


def get_cell_indices(label: int, cells: list[int]) -> list[int]:
    """Return the columns of `compute_cell_indicators` that hold `cells` of the label with index `label`."""
    return [4 * label + cell for cell in cells]


def _compute_histograms(
    layout: CountLayout, predictions: LabeledPredictions, weights: np.ndarray, folds: np.ndarray
) -> Tensors:
    probabilities, label_count = predictions.probabilities, len(layout.labels)
    if layout.edges is None:
        bins = np.column_stack([np.unique(column, return_inverse=True)[1] for column in probabilities.T])
        bin_count = bins.max(initial=0) + 1
    else:
        bins, bin_count = np.searchsorted(layout.edges, probabilities, side="right"), len(layout.edges) + 1
    shape, indices = (layout.fold_count, label_count, bin_count), (folds[:, None], np.arange(label_count), bins)
    return {
        "positives": _sum_into_bins(shape, indices, weights[:, None] * predictions.truth),
        "negatives": _sum_into_bins(shape, indices, weights[:, None] * ~predictions.truth),
    }


def _compute_confidence_sums(
    layout: CountLayout, predictions: LabeledPredictions, weights: np.ndarray, folds: np.ndarray
) -> Tensors:
    """Count the top label or, if multi-label, every label with an equal fraction of the record's weight."""
    top_label = predictions.probabilities.argmax(axis=1)[:, None]
    outcome = predictions.truth if layout.multi_label else np.take_along_axis(predictions.truth, top_label, axis=1)
    weights, folds = weights[:, None] / outcome.shape[1], folds[:, None]
    tables, gaps = [], []
    for temperature in layout.temperatures:
        confidence = apply_temperature(predictions.probabilities, temperature, layout.multi_label)
        if not layout.multi_label:
            confidence = np.take_along_axis(confidence, top_label, axis=1)
        sign = np.where(layout.multi_label & (confidence < 0.5), -1, 1)
        gaps.append(_sum_into_bins((layout.fold_count,), (folds,), weights * sign * (confidence - outcome)))
        if temperature in layout.scored_temperatures:
            bins = np.minimum((confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
            columns = outcome, ~outcome, (confidence - BIN_CENTERS[bins]) * CONFIDENCE_BINS
            shape = layout.fold_count, CONFIDENCE_BINS
            tables.append(np.stack([_sum_into_bins(shape, (folds, bins), weights * column) for column in columns], -1))
    return {"reliability": np.stack(tables, axis=1), "overconfidence": np.stack(gaps, axis=1)}


def _sum_into_bins(shape: tuple[int, ...], indices: tuple[np.ndarray, ...], weights: np.ndarray) -> np.ndarray:
    flat_indices = np.broadcast_to(np.ravel_multi_index(indices, shape), weights.shape)
    return np.bincount(flat_indices.ravel(), weights.ravel(), math.prod(shape)).reshape(shape).astype(float)
