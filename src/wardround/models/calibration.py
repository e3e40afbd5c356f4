"""What an evaluation adds to a model: a temperature, label set thresholds and an out-of-distribution detector."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from wardround.models.centred import Projection
from wardround.models.classifier import Tensors
from wardround.models.ood_detection import OodDetector
from wardround.study import FrozenConfig

Probability = Annotated[float, Field(ge=0, le=1)]


def apply_temperature(probabilities: np.ndarray, temperature: float, multi_label: bool) -> np.ndarray:
    """Return (records, labels) `probabilities` with their logits divided by `temperature`."""
    if temperature == 1:
        return probabilities
    if multi_label:
        positive, negative = probabilities ** (1 / temperature), (1 - probabilities) ** (1 / temperature)
        return positive / (positive + negative)
    powers = (probabilities / probabilities.max(axis=1, keepdims=True)) ** (1 / temperature)
    return powers / powers.sum(axis=1, keepdims=True)


class LabelSets(FrozenConfig):
    """A label is in a record's set if its probability, at `temperature`, reaches the label's threshold.

    Sets contain the true label for at least `coverage` of records. That holds for each of the `assured` labels, and
    only jointly for the others, which had too few cases for their own thresholds.
    """

    coverage: Probability
    thresholds: tuple[Probability, ...]
    assured: tuple[str, ...]
    temperature: float = Field(default=1.0, gt=0)

    def compute_membership(self, probabilities: np.ndarray, multi_label: bool) -> np.ndarray:
        """Return the (records, labels) bool sets for the classifier's uncalibrated `probabilities`."""
        return apply_temperature(probabilities, self.temperature, multi_label) >= np.array(self.thresholds)


class CalibrationHeader(FrozenConfig):
    """The JSON part of a stored calibration. `least_familiar` is the `OodDetector.threshold`."""

    temperature: float = Field(gt=0)
    sets: LabelSets | None
    least_familiar: float | None


@dataclass(frozen=True, eq=False)
class Calibration:
    """`sets` and `ood_detector` are None if there were too few patients to fit them."""

    temperature: float = 1.0
    sets: LabelSets | None = None
    ood_detector: OodDetector | None = None

    def serialize(self) -> tuple[CalibrationHeader, Tensors]:
        """Return the header and the tensors that `deserialize` reads."""
        detector = self.ood_detector
        threshold, tensors = (detector.threshold, detector.projection.to_tensors()) if detector else (None, {})
        return CalibrationHeader(temperature=self.temperature, sets=self.sets, least_familiar=threshold), tensors

    @classmethod
    def deserialize(cls, header: CalibrationHeader, tensors: Tensors) -> Self:
        """Restore the result of `serialize`."""
        threshold = header.least_familiar
        detector = None if threshold is None else OodDetector(Projection.from_tensors(tensors), threshold)
        return cls(header.temperature, header.sets, detector)
