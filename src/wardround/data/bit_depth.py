"""Conversion of pixels deeper than 8 bits, which Pillow would clip to white or leave nearly black."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from wardround.data.display_range import SATURATED_VALUE, Range, compute_outlier_weight, estimate_display_range

# A 16-bit file seldom declares how many bits the detector filled, so the smallest of these that fits is used.
COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16)
# A dark image that was widened from 8 bits fits a smaller depth, but its values are multiples of these steps.
WIDENING_STEPS = {10: (16,), 12: (257,), 14: (257, 256)}
# Floats above 1 and below this would keep too few gray levels as 8-bit values, so they are stretched.
MIN_FLOAT_LEVEL_COUNT = 16

_STEPS = (1, 4, 16, 64, 256, 257)
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
# Pillow keeps only the high byte of 16-bit color. Each raw mode maps to one that keeps the low byte.
_LOW_BYTE_RAW_MODES = {
    f"{mode};16{order}": f"{mode};16{opposite_order}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, opposite_order in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
} | {"LA;16B": "RGBA"}  # puts the low byte of gray in the second channel


def convert_deep_gray(image: Image.Image) -> Image.Image:
    """Convert an image of Pillow's mode I, I;16 or F to mode L."""
    gray = _scale_to_uint8(np.asarray(image))
    is_inverted = getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
    return Image.fromarray(255 - gray if is_inverted else gray)


def is_deep_color(image: ImageFile.ImageFile) -> bool:
    """Return whether a file that is open, but not yet decoded, has several channels of 16 bits."""
    return bool(image.tile) and all(_select_low_byte(tile.args) != tile.args for tile in image.tile)


def restore_deep_color(image: ImageFile.ImageFile, path: Path) -> None:
    """Decode `image`, which was opened from `path`, to the top 8 of the bits in use instead of its high bytes."""
    channels = [1, 1, 1] if image.tile[0].args == "LA;16B" else [0, 1, 2]
    with Image.open(path) as low_bytes:
        low_bytes.seek(image.tell())
        low_bytes.tile = [tile._replace(args=_select_low_byte(tile.args)) for tile in low_bytes.tile]
        pixels = np.array(image)
        color = pixels[..., :3].astype(np.uint16) << 8 | np.asarray(low_bytes)[..., channels]
    pixels[..., :3] = _scale_to_uint8(color)
    image.paste(Image.fromarray(pixels))


def infer_bit_depth(max_value: float) -> int:
    """Return the smallest of `COMMON_BIT_DEPTHS` that holds `max_value`, which is below 2**16."""
    return next(bit_depth for bit_depth in COMMON_BIT_DEPTHS if max_value < 2**bit_depth)


def _scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    is_float = pixels.dtype.kind == "f"
    if is_float and not np.isfinite(pixels).all():
        raise ValueError("some pixels are not finite")

    @cache
    def select_step(bit_depth: int) -> float:
        default_step = 2 ** (bit_depth - 8)
        weights = {step: _compute_widening_weight(pixels, step) for step in WIDENING_STEPS.get(bit_depth, ())}
        step = max(weights, key=weights.__getitem__, default=default_step)
        return default_step * (step / default_step) ** weights.get(step, 0)

    def select_range(low: float, high: float) -> Range | None:
        if low < 0 or high >= 2**16 or (is_float and 1 < high < MIN_FLOAT_LEVEL_COUNT):
            return None
        return (0, 1) if is_float and high <= 1 else (0, 255 * select_step(infer_bit_depth(high)))

    black, white = estimate_display_range(pixels, select_range)
    if black == 0 and white / 255 in _STEPS:
        scaled = pixels // int(white / 255)
    else:
        scaled = np.rint((pixels - float(black)) * (255 / ((white - black) or 1)))
    return scaled.clip(0, 255).astype(np.uint8)


def _compute_widening_weight(pixels: np.ndarray, step: int) -> float:
    """Return 1 if all pixels but outliers are multiples of `step`, and 0 if many are not."""
    mismatch_count = np.count_nonzero((pixels // step * step != pixels) & (pixels != SATURATED_VALUE))
    return compute_outlier_weight(int(mismatch_count), pixels.size)


def _select_low_byte(decoder_arguments: Any) -> Any:
    """Replace the raw mode in `decoder_arguments`, which is a raw mode or a tuple that starts with one."""
    if isinstance(decoder_arguments, tuple):
        return (*map(_select_low_byte, decoder_arguments[:1]), *decoder_arguments[1:])
    return _LOW_BYTE_RAW_MODES.get(decoder_arguments, decoder_arguments)
