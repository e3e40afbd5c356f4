"""Detect out-of-distribution images by their distance from the mean direction of the study's images."""

from dataclasses import dataclass

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.models.centred import Projection


def compute_directions(projection: Projection, dataset: EncodedDataset) -> np.ndarray:
    """Return (records, width) each image's projected features as a unit vector."""
    directions = np.zeros((len(dataset), projection.width))
    for indices, chunk in dataset.iter_chunks():
        directions[indices] = projection.compute_directions(chunk.get_features("image"))
    return directions


@dataclass(frozen=True, eq=False)
class OodDetector:
    """Flags an image if the inner product of its direction and `projection.centre` is below `threshold`.

    The projection's axes are public; only the centre and `threshold` depend on patients. No covariance is stored,
    since it would allow membership inference from the model.
    """

    projection: Projection
    threshold: float

    def detect(self, dataset: EncodedDataset) -> np.ndarray:
        """Return (records,) bool, True for an out-of-distribution image."""
        return compute_directions(self.projection, dataset) @ self.projection.centre < self.threshold
