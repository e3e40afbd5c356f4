"""Fit the out-of-distribution detector from the sum of the images' directions alone."""

import math
from dataclasses import replace

import numpy as np

from wardround.data.records import compute_patient_weights
from wardround.encoders.dataset import EncodedDataset
from wardround.models.centred import Projection
from wardround.models.ood_detection import OodDetector, compute_directions

OOD_DIMENSION = 64
# The limit on the squared distance from the mean, over its average. Up to 3% of in-distribution images exceed it.
DISTANCE_FACTOR = 2.75
MIN_PATIENTS = 20
NOISE_MARGIN = 2.0  # noise standard deviations by which the threshold is biased towards not flagging
MAX_MEAN_NOISE = 0.1  # with more noise on the mean, the margin would be too wide to flag anything
SENSITIVITY = math.sqrt(2)


def sum_directions(projection: Projection, dataset: EncodedDataset) -> np.ndarray:
    """Return (width + 1,) the sum of each patient's mean direction, followed by the patient count."""
    weights = compute_patient_weights(dataset.patients)
    return np.append(weights @ compute_directions(projection, dataset), weights.sum())


def fit_ood_detector(projection: Projection, sums: np.ndarray, noise: float) -> OodDetector | None:
    """Fit on `sums` of `sum_directions` with `noise` standard deviation. Return None if the patients are too few."""
    patient_count = sums[-1]
    if patient_count < MIN_PATIENTS or (mean_noise := math.sqrt(2) * noise / patient_count) > MAX_MEAN_NOISE:
        return None
    # Unit vectors z with mean m have the variance s = E|z - m|² = 1 - |m|², and 1 - z·m = (|z - m|² + s) / 2.
    mean = sums[:-1] / patient_count
    variance = max(1 - mean @ mean + projection.width * (noise / patient_count) ** 2, 0)
    # Noise that lengthens m by x lowers s by 2x, and raises every image's inner product by x.
    threshold = 1 - (DISTANCE_FACTOR + 1) / 2 * variance - NOISE_MARGIN * DISTANCE_FACTOR * mean_noise
    return OodDetector(replace(projection, centre=mean), float(threshold))
