"""Newton's method for a ridge-penalized loss that can be evaluated only once per round."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import solve

from wardround.models.classifier import Tensors
from wardround.serialization import add_prefix, strip_prefix

# Where a model is confidently wrong the curvature vanishes, and an unbounded step would diverge.
MAX_STEP_NORM = 4.0

_STORED_PREFIX, _STORED_NAMES = "descent", ("trial", "best", "lowest")  # the names are in the order of the fields


@dataclass(frozen=True, eq=False)
class NewtonState:
    """The state of several independent runs.

    Attributes:
        trial_weights: (runs, width) the point to evaluate next.
        best_weights: (runs, width) the point with the lowest penalized loss so far.
        best_loss: (runs,) that loss.
    """

    trial_weights: np.ndarray
    best_weights: np.ndarray
    best_loss: np.ndarray

    @classmethod
    def from_zero(cls, run_count: int, width: int) -> Self:
        return cls(np.zeros((run_count, width)), np.zeros((run_count, width)), np.full(run_count, np.finfo(float).max))

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        return cls(*(strip_prefix(_STORED_PREFIX, tensors)[name] for name in _STORED_NAMES))

    def to_tensors(self) -> Tensors:
        return add_prefix(_STORED_PREFIX, dict(zip(_STORED_NAMES, vars(self).values(), strict=True)))

    def take_step(self, loss: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, ridge: float) -> Self:
        """Advance every run. A run whose loss rose backtracks half of the way to its best point.

        Args:
            loss: (runs,) the unpenalized loss at `trial_weights`.
            gradient: (runs, width) its gradient.
            hessian: (runs, width, width) its Hessian.
            ridge: The coefficient of the penalty ‖weights‖² / 2.
        """
        trial, best = self.trial_weights, self.best_weights
        penalized_loss = loss + ridge / 2 * (trial**2).sum(axis=1)
        systems = zip(hessian + ridge * np.eye(trial.shape[1]), gradient + ridge * trial, strict=True)
        steps = np.array([solve(*system, assume_a="sym") for system in systems])
        steps /= np.maximum(np.linalg.norm(steps, axis=1, keepdims=True) / MAX_STEP_NORM, 1)
        has_improved = (penalized_loss <= self.best_loss)[:, None]
        return type(self)(
            np.where(has_improved, trial - steps, (trial + best) / 2),
            np.where(has_improved, trial, best),
            np.minimum(penalized_loss, self.best_loss),
        )
