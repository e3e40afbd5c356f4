"""The noisy statistics from which `DescentRefine` fits each input's `Standardizer`.

Every statistic is a sum of per-record arrays of norm at most 1, weighted by `compute_record_weights`. The squares of a
record's amplitudes add up to at most 1, and a patient's records share a weight of 1. So the concatenation over inputs
has an L2 sensitivity of 1.
"""

from dataclasses import dataclass, replace

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.models.centred import l2_normalize
from wardround.models.classifier import Tensors
from wardround.models.standardized import Standardizer
from wardround.seeds import generate_shared_signs

MIN_RADIUS_RATIO = 0.03  # the predicted radius of a block falls by at most this factor in a round
MIN_RELATIVE_SPREAD = 0.3
NOISE_EDGE_FRACTION = 0.7  # variances are shrunk down to this fraction of the sketch's largest noise singular value
_SEED_LABEL = "refine sketch"  # stored


@dataclass(frozen=True, eq=False)
class NoisyMean:
    """The mean of a statistic over patients, and the standard deviation of the noise on each entry."""

    values: np.ndarray
    noise: float


def compute_moments(
    standardizer: Standardizer, log_radii: np.ndarray, dataset: EncodedDataset, name: str, weights: np.ndarray
) -> Tensors:
    """Sum the statistics that locate the input `name`.

    Args:
        standardizer: The input's current standardizer.
        log_radii: (blocks,) the predicted log distance of each block from the centre.
        dataset: The records.
        name: The input's name.
        weights: (records,) the weight of each record.

    Returns:
        The sums of the directions from the centre as `deviations` (width,), of their absolute values as `spreads`
        (width,), and of the errors of `log_radii` as `radii` (blocks,).
    """
    directions, spreads = np.zeros((2, standardizer.centre.size))
    radii = np.zeros(len(log_radii))
    for index, chunk in dataset.iter_chunks():
        rows, distances = standardizer.compute_directions(chunk, name)
        directions += weights[index] @ rows
        spreads += weights[index] @ np.abs(rows)
        radii += weights[index] @ np.clip(np.log(distances) - log_radii, -1, 1)
    return {"deviations": directions, "spreads": spreads, "radii": radii / len(radii) ** 0.5}


def update_centre(
    standardizer: Standardizer, log_radii: np.ndarray, directions: NoisyMean, radii: NoisyMean
) -> tuple[Standardizer, np.ndarray]:
    """Take a Weiszfeld step towards each block's geometric median, and return the new predicted `log_radii` too.

    The noise of a step is proportional to the distance from the previous centre, so repeated steps contract the error
    geometrically, as in CoinPress (Biswas et al. 2020). Each is shrunk by its James-Stein factor.
    """
    block_scale = len(log_radii) ** 0.5
    log_radii = log_radii + np.clip(block_scale * radii.values, -1, 1)
    means = block_scale * directions.values.reshape(standardizer.centre.shape)
    noise_energy, energy = directions.noise**2 * means.size, np.square(means).sum(axis=1).clip(min=1e-12)
    gain = np.clip(1 - noise_energy / energy, 0, energy**-0.5).clip(max=1)
    centre = standardizer.centre + (np.exp(log_radii) * gain)[:, None] * means
    remaining_energy = np.clip(1 - gain**2 * energy, gain * noise_energy + MIN_RADIUS_RATIO**2, 1)
    return replace(standardizer, centre=centre), log_radii + np.log(remaining_energy) / 2


def update_scale(standardizer: Standardizer, spreads: NoisyMean) -> Standardizer:
    """Scale each feature by its inverse mean absolute deviation, shrunk towards that of all features."""
    mean = max(float(spreads.values.mean()), spreads.noise, 1e-9)
    gain = max(0.0, 1 - spreads.noise**2 / max(float(spreads.values.var()), 1e-18))
    relative_spreads = np.maximum(1 + gain * (spreads.values / mean - 1), MIN_RELATIVE_SPREAD)
    return replace(standardizer, scale=1 / relative_spreads.reshape(standardizer.scale.shape))


def compute_sketch(
    standardizer: Standardizer, stage: int, dataset: EncodedDataset, name: str, weights: np.ndarray
) -> np.ndarray:
    """Return (width, rank) one power iteration from a public random start S: the weighted sum of u ⊗ Sᵀu / ‖Sᵀu‖."""
    start = generate_shared_signs(standardizer.axes.shape[1:], dataset.study.seed, _SEED_LABEL, name, str(stage))
    sketch = np.zeros(start.shape)
    for index, chunk in dataset.iter_chunks():
        rows = standardizer.transform(chunk, name)
        sketch += rows.T @ (weights[index, None] * l2_normalize(rows @ start))
    return sketch


def update_axes(standardizer: Standardizer, stage: int, sketch: NoisyMean, shrinkage: float | None) -> Standardizer:
    """Fit the preconditioner's `stage`, which shrinks the variance along the sketch's leading axes to a floor.

    The floor is `shrinkage` times the mean eigenvalue or, if that is None, follows from the noise.
    """
    width, rank = sketch.values.shape
    directions, singular_values, _ = np.linalg.svd(sketch.values, full_matrices=False)
    variances = np.sqrt(np.maximum(singular_values**2 - sketch.noise**2 * width, 1e-18))
    noise_edge = sketch.noise * (width**0.5 + rank**0.5)
    floor = shrinkage / width if shrinkage else max(NOISE_EDGE_FRACTION * noise_edge, singular_values[-1] / 2)
    axes = standardizer.axes.copy()
    axes[stage] = directions * np.sqrt(1 - np.sqrt(np.minimum(floor / variances, 1)))
    return replace(standardizer, axes=axes)
