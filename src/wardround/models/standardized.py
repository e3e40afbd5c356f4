"""Softmax regression on standardized, preconditioned features: the classifier of `refine` at `private`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, override

import numpy as np
from scipy.special import softmax

from wardround.encoders.blocks import reduce_width
from wardround.encoders.dataset import CHUNK_SIZE, EncodedDataset
from wardround.encoders.inputs import StudyInputs
from wardround.models.centred import Projection, l2_normalize
from wardround.models.classifier import Classifier, Tensors
from wardround.models.heads import Head, SoftmaxHeads, plan_heads
from wardround.serialization import add_prefix, strip_prefix
from wardround.study import Study

# Stored models depend on these constants.
BIAS_AMPLITUDE = 0.15  # the constant last coordinate of a row
CLIP_NORM = 0.5  # a patient's gradient is divided by its norm or by this, whichever is larger
PREDICTION_PRIOR_EXPONENT = 0.5  # training uses 1, at which a rare label would seldom be predicted
# Rounding errors depend on the other records in a batch. These floors limit how far normalization amplifies them.
MIN_BLOCK_DISTANCE, MIN_ROW_NORM = 1e-4, 1e-3
_BASIS_PREFIX = "basis"
_SEED_LABEL = "standardized features"
_STANDARDIZER_TENSORS = ("centre", "scale", "axes", "amplitudes", "scored_labels")

# The other patients' gradients cancel the rest of a patient's influence. Fitted so that leave-one-out scores match
# held-out ones.
SELF_INFLUENCE_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class Standardizer:
    """Maps one input's features to rows of norm at most 1. A block is the features of one layer and pool.

    Attributes:
        centre: (blocks, block width) subtracted from the normalized features.
        scale: (blocks, block width) multiplies the differences, before each block is normalized.
        axes: (stages, width, rank) the preconditioner. Each stage A maps a row u to u − A Aᵀ u.
        amplitudes: (patterns,) the norm of the input's part of a row, by presence pattern.
        scored_labels: (labels,) whether the input counts as evidence for each label.
        basis: A public projection that first reduces the features. Without it, adjacent features are summed.
    """

    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    amplitudes: np.ndarray
    scored_labels: np.ndarray
    basis: Projection | None = None

    def compute_directions(self, dataset: EncodedDataset, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Standardize the input `name`, without the preconditioner.

        Returns:
            (records, width) float64 rows of norm at most 1, and (records, blocks) each block's distance from `centre`.
        """
        features = dataset.get_features(name)
        if self.basis:
            reduced = self.basis.compute_directions(features)
        else:
            reduced = reduce_width(features, self.centre.size, dataset.study.seed, _SEED_LABEL, name)
            reduced = l2_normalize(reduced.astype(np.float64, copy=False))
        blocks = reduced.reshape(-1, *self.centre.shape)
        blocks -= self.centre
        blocks *= self.scale
        min_distance = MIN_BLOCK_DISTANCE * max(np.abs(self.scale).max(), 1)
        distances = np.sqrt(np.einsum("nbj,nbj->nb", blocks, blocks)).clip(min=min_distance)
        blocks /= distances[..., None] * len(self.centre) ** 0.5
        return blocks.reshape(-1, self.centre.size), distances

    def transform(self, dataset: EncodedDataset, name: str) -> np.ndarray:
        """Return the preconditioned float64 rows (records, width) of the input `name`, with a norm of at most 1."""
        rows = self.compute_directions(dataset, name)[0]
        for axes in self.axes:
            if axes.any():  # a stage is zero until its round
                rows -= (rows @ axes) @ axes.T
        rows /= np.sqrt(np.einsum("nj,nj->n", rows, rows)).clip(min=MIN_ROW_NORM)[:, None]
        return rows

    def to_tensors(self) -> Tensors:
        basis_tensors = add_prefix(_BASIS_PREFIX, self.basis.to_tensors()) if self.basis else {}
        return {name: getattr(self, name) for name in _STANDARDIZER_TENSORS} | basis_tensors

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        basis_tensors = strip_prefix(_BASIS_PREFIX, tensors)
        basis = Projection.from_tensors(basis_tensors) if basis_tensors else None
        return cls(**{name: tensors[name] for name in _STANDARDIZER_TENSORS}, basis=basis)


@dataclass(frozen=True, eq=False)
class PatientBatch:
    """The training terms of whole patients. A patient's clipped gradient is `rows.T @ residuals` over their records.

    Attributes:
        index: (records,) indices into the dataset.
        rows: (records, width + 1).
        residuals: (records, labels) scaled so that each patient's gradient has a norm of at most 1.
        self_influence: (records, labels) each row times its own patient's gradient.
    """

    index: np.ndarray
    rows: np.ndarray
    residuals: np.ndarray
    self_influence: np.ndarray


@dataclass(frozen=True, eq=False)
class StandardizedClassifier(Classifier):
    """A linear model on the concatenated rows of all inputs and a constant.

    Attributes:
        standardizers: By input name, in the order of `StudyInputs`.
        weights: (total width + 1, labels).
        log_prior: (labels,) the log of the noisy label counts.
        total_step_size: The multiple of a patient's gradient that training subtracted from `weights`, over all steps.
    """

    kind: ClassVar[str] = "standardized"

    study: Study
    standardizers: Mapping[str, Standardizer]
    weights: np.ndarray
    log_prior: np.ndarray
    total_step_size: float = 0.0

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        logits = np.empty((len(dataset), len(self.log_prior)))
        for index, chunk in dataset.iter_chunks():
            logits[index] = self._compute_logits(self._compute_rows(chunk), chunk.get_presence_patterns())
        return self._compute_probabilities(logits)

    def predict_leave_one_out(self, dataset: EncodedDataset) -> np.ndarray:
        """Approximate the probabilities (records, labels) of training records, each with its patient left out."""
        logits, patterns = np.empty((len(dataset), len(self.log_prior))), dataset.get_presence_patterns()
        for batch in self.iter_patient_batches(dataset):
            logits[batch.index] = self._compute_logits(batch.rows, patterns[batch.index])
            logits[batch.index] += SELF_INFLUENCE_FRACTION * self.total_step_size * batch.self_influence
        return self._compute_probabilities(logits)

    def iter_patient_batches(self, dataset: EncodedDataset) -> Iterator[PatientBatch]:
        """Yield the terms of the cross-entropy's gradient, averaged over each patient's records and then clipped."""
        patterns = dataset.get_presence_patterns()
        for index_by_patient in _iter_patient_indices(dataset.patients):
            index = index_by_patient.ravel()
            rows = np.vstack([self._compute_rows(chunk) for _, chunk in dataset.take(index).iter_chunks()])
            errors = softmax(self._compute_logits(rows, patterns[index]), axis=1) - dataset.indicators[index]
            patient_rows = rows.reshape(*index_by_patient.shape, -1)
            residuals = errors.reshape(*index_by_patient.shape, -1) / index_by_patient.shape[1]
            # U Uᵀ R in the cheaper order. Its inner product with R is the squared norm of the gradient Uᵀ R.
            if index_by_patient.shape[1] <= errors.shape[1]:
                influence = (patient_rows @ patient_rows.swapaxes(1, 2)) @ residuals
            else:
                influence = patient_rows @ (patient_rows.swapaxes(1, 2) @ residuals)
            divisor = np.sqrt((influence * residuals).sum(axis=(1, 2), keepdims=True).clip(min=CLIP_NORM**2))
            yield PatientBatch(
                index, rows, *((part / divisor).reshape(errors.shape) for part in (residuals, influence))
            )

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        tensors = {"weights": self.weights, "log_prior": self.log_prior}
        for name, standardizer in self.standardizers.items():
            tensors |= add_prefix(name, standardizer.to_tensors())
        return {"total_step_size": self.total_step_size}, tensors

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        names = StudyInputs(study).encoders
        standardizers = {name: Standardizer.from_tensors(strip_prefix(name, tensors)) for name in names}
        return cls(study, standardizers, tensors["weights"], tensors["log_prior"], config["total_step_size"])

    @cached_property
    def _heads(self) -> SoftmaxHeads:
        inputs, standardizers = StudyInputs(self.study), self.standardizers
        input_labels = {name: np.flatnonzero(item.scored_labels) for name, item in standardizers.items()}
        widths = [item.centre.size for item in standardizers.values()]
        plan = plan_heads(np.arange(len(self.log_prior)), input_labels, inputs.bits, inputs.pattern_count)
        heads = {}
        for pattern, names, labels in plan:
            is_read = np.append(np.repeat([name in names for name in standardizers], widths), True)
            heads[pattern] = Head(labels, self.weights[:, labels] * is_read[:, None], self.log_prior[labels])
        return SoftmaxHeads(heads)

    def _compute_rows(self, dataset: EncodedDataset) -> np.ndarray:
        patterns, parts = dataset.get_presence_patterns(), []
        for name, standardizer in self.standardizers.items():
            parts.append(standardizer.transform(dataset, name))
            parts[-1] *= (1 - BIAS_AMPLITUDE**2) ** 0.5 * standardizer.amplitudes[patterns, None]
        return np.hstack([*parts, np.full((len(dataset), 1), BIAS_AMPLITUDE)])

    def _compute_logits(self, rows: np.ndarray, patterns: np.ndarray) -> np.ndarray:
        return self._heads.compute_logits(rows, patterns, len(self.log_prior))

    def _compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits - (1 - PREDICTION_PRIOR_EXPONENT) * self.log_prior, axis=1)


def _iter_patient_indices(patients: np.ndarray) -> Iterator[np.ndarray]:
    """Yield record indices (patients, records per patient): at most `CHUNK_SIZE` of them, or those of one patient."""
    order = np.argsort(patients, kind="stable")
    record_counts = np.bincount(patients)[patients[order]]
    for record_count in np.unique(record_counts):
        index = order[record_counts == record_count].reshape(-1, record_count)
        batch_size = max(1, CHUNK_SIZE // record_count)
        for start in range(0, len(index), batch_size):
            yield index[start : start + batch_size]
