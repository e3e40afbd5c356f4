"""The result of `adapt` in wardround 0.1.0: a mixture of a shared classifier and a site's local one."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self, override

import numpy as np
from scipy.special import softmax

from wardround.encoders.dataset import EncodedDataset
from wardround.models.classifier import Classifier, Tensors, deserialize_component, serialize_components
from wardround.study import Study

MIN_PROBABILITY = 1e-7
_STORED_COMPONENT_NAMES = ("shared", "own")


def compute_clipped_log(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithm of `probabilities`, clipped from below at `MIN_PROBABILITY`."""
    return np.log(np.maximum(probabilities, MIN_PROBABILITY))


@dataclass(frozen=True, eq=False)
class Blend:
    """The parameters of the mixture.

    Attributes:
        weight: The mixture weight of the shared classifier.
        shift: (labels,) added to the shared log-probabilities, to match the site's label distribution.
        tilt: (labels,) added to the log of the mixture, to favour rare labels.
    """

    weight: float
    shift: np.ndarray
    tilt: np.ndarray

    def mix_probabilities(self, shared: np.ndarray, local: np.ndarray) -> np.ndarray:
        """Return the mixture of two classifiers' probabilities. All shapes are (records, labels)."""
        mixture = self.weight * softmax(compute_clipped_log(shared) + self.shift, axis=1) + (1 - self.weight) * local
        tilted = mixture * np.exp(self.tilt)
        return tilted / tilted.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class BlendedClassifier(Classifier):
    kind: ClassVar[str] = "blend"

    shared: Classifier
    local: Classifier
    blend: Blend

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        shared, local = self.shared.predict_probabilities(dataset), self.local.predict_probabilities(dataset)
        return self.blend.mix_probabilities(shared, local)

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        config: dict[str, Any] = {"weight": self.blend.weight}
        tensors = {"shift": self.blend.shift, "tilt": self.blend.tilt}
        return serialize_components(
            zip(_STORED_COMPONENT_NAMES, (self.shared, self.local), strict=True), config, tensors
        )

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        shared, local = (deserialize_component(name, study, config, tensors) for name in _STORED_COMPONENT_NAMES)
        return cls(shared, local, Blend(config["weight"], tensors["shift"], tensors["tilt"]))
