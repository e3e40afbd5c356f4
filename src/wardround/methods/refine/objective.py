"""The residual head's cross-entropy on one site's records, and the sums of its derivatives."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from wardround.data.records import compute_patient_weights
from wardround.models.blend import compute_clipped_log
from wardround.models.refined import BasePredictions


@dataclass(frozen=True, eq=False)
class Objective:
    """A record's loss is −log softmax(log base + adjustment + terms · θ)[target], which is convex in the weights θ.

    Attributes:
        base_predictions: The source of the base probabilities and the terms.
        adjustment: (records, labels) logits added in training only, so that the head does not learn them.
        targets: (records,) label indices.
        patients: (records,) patient indices from 0. A patient's records share a weight of 1.
    """

    base_predictions: BasePredictions
    adjustment: np.ndarray
    targets: np.ndarray
    patients: np.ndarray

    def compute_derivatives(self, weights: np.ndarray, mask: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the loss, its gradient (terms,) and its Hessian (terms, terms) over the records in `mask`."""
        record_weights = compute_patient_weights(self.patients) * mask
        loss, gradient, hessian = 0.0, np.zeros(len(weights)), np.zeros((len(weights), len(weights)))
        for rows, terms in self.base_predictions.iter_terms():
            log_probabilities = self._compute_log_probabilities(rows, terms @ weights)
            probabilities = np.exp(log_probabilities)
            centred = _centre_terms(terms, probabilities)
            loss -= record_weights[rows] @ self._select_targets(rows, log_probabilities)
            gradient -= record_weights[rows] @ self._select_targets(rows, centred)
            scaled = (centred * np.sqrt(record_weights[rows, None] * probabilities)[..., None]).reshape(
                -1, len(weights)
            )
            hessian += scaled.T @ scaled
        return loss, gradient, hessian

    def compute_patient_losses(self, candidates: np.ndarray) -> np.ndarray:
        """Return (patients, candidates) losses for the weights `candidates` (candidates, terms)."""
        losses = np.empty((len(self.targets), len(candidates)))
        for rows, terms in self.base_predictions.iter_terms():
            for index, weights in enumerate(candidates):
                losses[rows, index] = -self._select_targets(
                    rows, self._compute_log_probabilities(rows, terms @ weights)
                )
        return self._average_by_patient(losses)

    def compute_patient_gradients(self, weights: np.ndarray) -> np.ndarray:
        """Return (patients, terms) gradients at `weights`."""
        gradients = np.empty((len(self.targets), len(weights)))
        for rows, terms in self.base_predictions.iter_terms():
            probabilities = np.exp(self._compute_log_probabilities(rows, terms @ weights))
            gradients[rows] = -self._select_targets(rows, _centre_terms(terms, probabilities))
        return self._average_by_patient(gradients)

    def _compute_log_probabilities(self, rows: slice, residual: np.ndarray) -> np.ndarray:
        base = compute_clipped_log(self.base_predictions.probabilities[rows])
        return log_softmax(base + self.adjustment[rows] + residual, axis=1)

    def _select_targets(self, rows: slice, by_label: np.ndarray) -> np.ndarray:
        return by_label[np.arange(len(by_label)), self.targets[rows]]

    def _average_by_patient(self, by_record: np.ndarray) -> np.ndarray:
        totals = np.zeros((self.patients.max(initial=-1) + 1, by_record.shape[1]))
        np.add.at(totals, self.patients, by_record * compute_patient_weights(self.patients)[:, None])
        return totals


def _centre_terms(terms: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return terms - probabilities[:, None] @ terms
