"""Approximates the exact closed form's predictions for its training records, each with its patient left out.

Its actual predictions for them are nearly always correct, so nothing can be fitted on top of them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from wardround.models.classifier import Tensors
from wardround.serialization import add_prefix, strip_prefix

_STORED_PREFIX = "unseen"


@dataclass(frozen=True, eq=False)
class LeaveOneOutTransform:
    """Maps a training row x of label y to `scale` · x + `shift`[y], with shapes (width,) and (labels, width).

    Each block's scores of the mapped rows have the class means and the variance of its leave-one-case-out scores.
    `shift` lies in the span of the discriminant directions, so it reveals no more of the class means than the scores.
    In a multi-label study, both have a leading axis of labels, and y is 0 (absent) or 1 (present).
    """

    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self | None:
        """Invert `to_tensors`. Return None if `tensors` hold no transform."""
        tensors = strip_prefix(_STORED_PREFIX, tensors)
        return cls(tensors["stretch"], tensors["shift"]) if tensors else None

    def to_tensors(self) -> Tensors:
        return add_prefix(_STORED_PREFIX, {"stretch": self.scale, "shift": self.shift})

    def select_label(self, label: int) -> Self:
        """Return the transform of one binary classifier of a multi-label study."""
        return type(self)(self.scale[label], self.shift[label])

    def map_rows(self, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return (records, width) the mapped `rows`, whose label indices are `targets` (records,)."""
        return rows * self.scale + self.shift[targets]
