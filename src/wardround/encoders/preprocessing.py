"""The pixel transform and native size of an image encoder, measured on its own image processor. Imports no torch.

Resizing and cropping are not taken from the processor: the whole image is resized, so no edge of it is cut off.
"""

import json
from functools import lru_cache
from importlib.metadata import version
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wardround.encoders.cache import get_or_compute
from wardround.encoders.weights import (
    DEFAULT_IMAGE_WEIGHTS,
    PROCESSOR_FILE,
    compute_weights_digest,
    get_encoder_directory,
)
from wardround.errors import EncoderError
from wardround.study import FrozenConfig, ImageSpec

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Black and the primaries determine an affine map. The last colour verifies that the processor is affine.
TEST_COLORS = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (40, 130, 220))
TEST_IMAGE_SIZE = 97  # no model's input size, so an output of this size was not resized


class PixelTransform(FrozenConfig):
    """Input channel `i` of the model is `(rgb[channels[i]] / 255 - mean[i]) / std[i]`.

    `size` is the side length of the processor's output, if it resizes.
    """

    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    channels: tuple[int, ...] = (0, 1, 2)
    size: int | None = None


@lru_cache
def get_pixel_transform(spec: ImageSpec) -> PixelTransform:
    """Return the transform from 8-bit RGB to the encoder's input.

    Args:
        spec: With `feature_version` 1, only `image_mean` and `image_std` of preprocessor_config.json apply.

    Returns:
        The transform. An encoder without a processor configuration gets ImageNet's statistics.
    """
    directory = get_encoder_directory(spec)
    # The default encoder's processor applies these two statistics only, and importing transformers takes seconds.
    if spec.feature_version == 1 or compute_weights_digest(spec) == DEFAULT_IMAGE_WEIGHTS:
        config = _read_json(directory / "preprocessor_config.json")
        mean, std = config.get("image_mean") or IMAGENET_MEAN, config.get("image_std") or IMAGENET_STD
        return PixelTransform(mean=np.ravel(mean).tolist(), std=np.ravel(std).tolist())
    if not has_image_processor(directory):
        return PixelTransform()
    key = [compute_weights_digest(spec), version("transformers")]
    return PixelTransform.model_validate_json(
        get_or_compute("pixel-transforms", key, lambda: _measure_processor(spec).model_dump_json())
    )


def has_image_processor(directory: Path) -> bool:
    """Return whether `directory` has an image processor configuration, in its own file or nested."""
    is_nested = "image_processor" in _read_json(directory / PROCESSOR_FILE)
    return is_nested or (directory / "preprocessor_config.json").is_file()


def get_native_size(spec: ImageSpec) -> int | None:
    """Return the input side length from the encoder's processor, else from its config.json, else None."""
    config = _read_json(get_encoder_directory(spec) / "config.json")
    size = get_pixel_transform(spec).size or (config.get("vision_config") or config).get("image_size")
    return max(size) if isinstance(size, list) else size


def _measure_processor(spec: ImageSpec) -> PixelTransform:
    """Run the processor on solid colours, so that every option of every processor class takes effect."""
    from wardround.encoders.loading import load_image_processor, wrap_loading_errors

    processor = load_image_processor(spec)
    images = [Image.new("RGB", (TEST_IMAGE_SIZE, TEST_IMAGE_SIZE), color) for color in TEST_COLORS]
    with wrap_loading_errors(spec):
        pixel_values = np.asarray(processor(images=images, return_tensors="np")["pixel_values"], np.float64)
    if pixel_values.ndim == 3:  # SigLIP 2 NaFlex: (batch, patches, patch pixels × channels)
        outputs, size = pixel_values[:, 0, :3], isqrt(pixel_values[0].size // 3)
    else:
        height, width = pixel_values.shape[-2:]
        outputs, size = pixel_values[..., height // 2, width // 2], max(height, width)

    if outputs.shape == (len(TEST_COLORS), 3):
        offset, gains = outputs[0], outputs[1:4] - outputs[0]
        channels = np.abs(gains).argmax(axis=0)
        scale = gains[channels, np.arange(3)]
        expected = np.array(TEST_COLORS)[:, channels] / 255 * scale + offset
        if scale.all() and np.allclose(outputs, expected, rtol=1e-4, atol=1e-4):
            return PixelTransform(
                mean=(-offset / scale).tolist(),
                std=(1 / scale).tolist(),
                channels=channels.tolist(),
                size=None if size == TEST_IMAGE_SIZE else size,
            )
    raise EncoderError(
        f"The image processor {type(processor).__name__} of the encoder {spec.encoder!r} is not supported: its output "
        "is not one image with three linearly scaled colour channels. Choose another encoder."
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise EncoderError(f"{path} is not a JSON object ({error}). Download the encoder's files again.") from None
