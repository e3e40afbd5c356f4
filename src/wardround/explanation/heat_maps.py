"""Occlusion heat maps: the drop in each label's log-odds when one region is replaced by a baseline.

The baseline is the mean of a sample of the site's images. A black or gray patch would look like a finding on a
radiograph. The image's own spatial mean counts as one more sample, so that a single image also has a map.
"""

from collections.abc import Sequence
from functools import cached_property
from math import isqrt

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from wardround.data.images import load_image
from wardround.data.records import ImageSource
from wardround.encoders.image_inference import compute_hidden_states
from wardround.encoders.pooling import pool_layers, select_layers
from wardround.encoders.pooling_config import PoolingConfig
from wardround.explanation.perturbation import PerturbationScorer
from wardround.study import ImageSpec

BASELINE_IMAGE_COUNT = 16
# Cells along one side. Each pixel cell costs a forward pass through the encoder; a token cell does not.
MAX_TOKEN_GRID_SIZE, PIXEL_GRID_SIZE = 16, 7
CELL_BATCH_SIZE = 16
SMOOTHING_SIGMA = 1 / 24  # as a fraction of the image's side


class HeatMapGenerator:
    """Computes the heat maps of any number of records against one baseline, which is sampled from `images`."""

    def __init__(self, images: Sequence[ImageSource] | np.ndarray, spec: ImageSpec) -> None:
        indices = np.unique(np.linspace(0, len(images) - 1, BASELINE_IMAGE_COUNT).round().astype(int))
        self._spec = spec
        self._baseline_images = np.stack([load_image(images[index], spec.size) for index in indices])

    def compute_maps(self, scorer: PerturbationScorer) -> np.ndarray:
        """Return (labels, size, size) float32, in log-odds per cell: positive where a region supports the label."""
        assert scorer.record.raw_records.images is not None
        pixels = load_image(scorer.record.raw_records.images[0], self._spec.size)
        log_odds = (
            self._occlude_tokens(scorer, pixels)
            if scorer.uses_frozen_image_features()
            else self._occlude_pixels(scorer, pixels)
        )
        side = isqrt(len(log_odds) - 1)
        cells = (log_odds[0] - log_odds[1:]).T.reshape(-1, side, side).astype(np.float32)
        smoothed = gaussian_filter(cells, SMOOTHING_SIGMA * side, mode="constant", axes=(1, 2))
        return np.array([Image.fromarray(grid).resize(pixels.shape[:2], Image.Resampling.BICUBIC) for grid in smoothed])

    def _occlude_tokens(self, scorer: PerturbationScorer, pixels: np.ndarray) -> np.ndarray:
        """Run the encoder once, then modify and pool its hidden states again for each cell."""
        layers = self._compute_hidden_states(pixels)
        side = min(MAX_TOKEN_GRID_SIZE, _view_patches(layers[0]).shape[-1])
        cells = torch.cat([torch.zeros(1, side**2), torch.eye(side**2)]).view(-1, 1, side, side)

        def compute_features(pooling: PoolingConfig) -> np.ndarray:
            pairs = zip(select_layers(layers, pooling), select_layers(self._baseline_state_sums, pooling), strict=True)
            deltas = [
                (layer, self._compute_baseline_delta(_view_patches(layer), _view_patches(total)))
                for layer, total in pairs
            ]
            batches = (
                [_apply_delta(*delta, batch_cells) for delta in deltas] for batch_cells in cells.split(CELL_BATCH_SIZE)
            )
            return np.vstack([pool_layers(batch, pooling) for batch in batches])

        return scorer.score_image_features(len(cells), compute_features)

    def _occlude_pixels(self, scorer: PerturbationScorer, pixels: np.ndarray) -> np.ndarray:
        values, total = (
            torch.from_numpy(array).permute(2, 0, 1).float() for array in (pixels, self._baseline_images.sum(0, int))
        )
        delta = self._compute_baseline_delta(values, total).permute(1, 2, 0).numpy()
        # Overlapping windows with soft edges, since a sharp edge would itself look like a finding.
        coordinates = (np.arange(len(pixels)) + 0.5) * PIXEL_GRID_SIZE / len(pixels) - 0.5
        windows = np.exp(-(((coordinates - np.arange(PIXEL_GRID_SIZE)[:, None]) / 0.8) ** 4))
        occluded = [pixels + np.outer(row, column)[..., None] * delta for row in windows for column in windows]
        return scorer.score_images([pixels, *(np.rint(image).astype(np.uint8) for image in occluded)])

    def _compute_baseline_delta(self, values: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        """Return the baseline minus `values` (…, rows, columns). `total` is the sum over the baseline images."""
        return (total + values.mean(dim=(-2, -1), keepdim=True)) / (len(self._baseline_images) + 1) - values

    @cached_property
    def _baseline_state_sums(self) -> list[torch.Tensor]:
        totals = self._compute_hidden_states(self._baseline_images[0])
        for pixels in self._baseline_images[1:]:
            totals = [total + layer for total, layer in zip(totals, self._compute_hidden_states(pixels), strict=True)]
        return totals

    def _compute_hidden_states(self, pixels: np.ndarray) -> list[torch.Tensor]:
        return compute_hidden_states(torch.from_numpy(pixels[None]), self._spec)


def _view_patches(layer: torch.Tensor) -> torch.Tensor:
    """Return a view (batch, channels, rows, columns) of a layer, without its class and register tokens."""
    if layer.ndim == 4:
        return layer
    side = isqrt(layer.shape[1])
    return layer[:, -(side**2) :].unflatten(1, (side, side)).permute(0, 3, 1, 2)


def _apply_delta(layer: torch.Tensor, delta: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """Return a copy of `layer` for each of `cells` (count, 1, side, side), with `delta` added inside that cell."""
    copies = layer.repeat_interleave(len(cells), dim=0)
    _view_patches(copies).addcmul_(torch.nn.functional.adaptive_avg_pool2d(cells, delta.shape[-1]), delta)
    return copies
