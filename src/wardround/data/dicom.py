"""Render DICOM pixel data as a viewer displays it (PS3.3 C.11). No header field is returned."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import scipy
from pydicom import Dataset, uid
from pydicom.multival import MultiValue

from wardround.data.bit_depth import infer_bit_depth
from wardround.data.dicom_codecs import MissingDecoderError, decode_pixels
from wardround.data.dicom_lookup_tables import cast_16_bit, read_lookup_table, read_palette
from wardround.data.display_range import Range, estimate_display_range
from wardround.errors import DataError

# Padding can cover nearly all air, so the rest is trusted up to this fraction of the display range beyond black.
MAX_AIR_GAP = 0.25

# The attributes that each functional group macro replaces (PS3.3 C.7.6.16.2.9 and C.7.6.16.2.10).
_FUNCTIONAL_GROUP_ATTRIBUTES = {
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    "FrameVOILUTSequence": ("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence"),
}
# Their modality table recovers X-ray intensity for measurement, and the window applies to stored values.
_XA_XRF_SOP_CLASSES = (
    uid.XRayAngiographicImageStorage,
    uid.XRayRadiofluoroscopicImageStorage,
    uid.EnhancedXAImageStorage,
    uid.EnhancedXRFImageStorage,
    "1.2.840.10008.5.1.4.1.1.12.3",  # X-Ray Angiographic Bi-Plane, retired
)


def read_dimensions(path: Path) -> tuple[int, int, int]:
    """Return the width, height and frame count from the header."""
    header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    if not (header.get("Rows") and header.get("Columns")):
        raise ValueError("this DICOM file holds no image")
    return header.Columns, header.Rows, int(header.get("NumberOfFrames") or 1)


def render_image(path: Path) -> np.ndarray:
    """Render a single-frame file.

    Returns:
        uint8 of shape (height, width) or (height, width, 3).
    """
    dataset = pydicom.dcmread(path, force=True)
    try:
        stored = decode_pixels(dataset)
    except MissingDecoderError as error:
        raise DataError(f"{path} {error}") from None
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        palette = read_palette(dataset)
        return _quantize(palette.map_values(stored) / palette.infer_max_output())
    if stored.ndim == 3:
        return _render_color(stored, dataset.BitsStored)
    _flatten_functional_groups(dataset)
    return _render_grayscale(stored, dataset)


def _render_color(stored: np.ndarray, bits_stored: int) -> np.ndarray:
    """Scale RGB by its declared depth, or by the depth in use if it declares 16 bits and fills at most 12."""

    def select_range(_low: float, high: float) -> Range:
        return 0, 2 ** (infer_bit_depth(high) if high < 2**12 else 16) - 1

    white = estimate_display_range(stored, select_range)[1] if bits_stored == 16 else 2**bits_stored - 1
    return _quantize(stored / white)


def _flatten_functional_groups(dataset: Dataset) -> None:
    """Copy an enhanced image's display attributes to the top level. Per-frame groups override shared ones."""
    for groups_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for macro_keyword, keywords in _FUNCTIONAL_GROUP_ATTRIBUTES.items():
            groups = dataset.get(groups_keyword)
            macro = groups[0].get(macro_keyword) if groups else None
            if macro and any(keyword in macro[0] for keyword in keywords):
                for keyword in keywords:
                    dataset.pop(keyword, None)
                    if keyword in macro[0]:
                        dataset.add(macro[0][keyword])


def _render_grayscale(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Apply the modality, VOI and presentation transforms."""
    values, slope, intercept = stored, 1.0, 0.0
    has_modality_table = dataset.get("ModalityLUTSequence") and dataset.get("SOPClassUID") not in _XA_XRF_SOP_CLASSES
    if has_modality_table:
        table = read_lookup_table(dataset, "ModalityLUTSequence", signed_input=stored.dtype.kind == "i")
        values = table.map_values(stored)
    else:
        slope = next(iter(_parse_numbers(dataset, "RescaleSlope")), None) or 1.0
        intercept = next(iter(_parse_numbers(dataset, "RescaleIntercept")), None) or 0.0

    def rescale(inputs: np.ndarray | Range) -> np.ndarray:
        return np.asarray(inputs, np.float32) * slope + intercept

    padding = _find_padding(stored, dataset)
    if stored.dtype.kind == "f" and not np.isfinite(stored if padding is None else stored[~padding]).all():
        raise ValueError("some pixels are not finite")
    bits_stored = dataset.get("BitsStored") or dataset.BitsAllocated
    min_value = 0 if values.dtype.kind == "u" else -(2 ** (bits_stored - 1))
    is_signed = bool(rescale((min_value, min_value + 2**bits_stored - 1)).min() < 0)
    voi_transform = _read_voi_transform(dataset, signed_input=is_signed)
    if voi_transform:
        return _map_levels(values, lambda levels: _apply_presentation(voi_transform(rescale(levels)), dataset))

    if padding is not None and padding.any() and not padding.all():
        values = _fill_padding(values, padding, max_is_black=_is_inverted(dataset) != (slope < 0))
    is_unsigned_stored = stored.dtype.kind == "u" and not has_modality_table
    black, white = np.sort(rescale(_select_default_range(values, bits_stored if is_unsigned_stored else None)))
    image = _map_levels(
        values, lambda levels: _apply_presentation((rescale(levels) - black) / ((white - black) or 1), dataset)
    )
    if padding is not None:
        image[padding] = 0
    return image


def _read_voi_transform(dataset: Dataset, *, signed_input: bool) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return the first VOI table, else the first valid window, as a function whose display range is 0 to 1."""
    if dataset.get("VOILUTSequence"):
        table = read_lookup_table(dataset, "VOILUTSequence", signed_input=signed_input)
        return lambda values: table.map_values(values) / table.infer_max_output()
    windows = zip(_parse_numbers(dataset, "WindowCenter"), _parse_numbers(dataset, "WindowWidth"), strict=False)
    for center, width in windows:
        if center is not None and width is not None and width > 0:
            return partial(_apply_window, center=center, width=width, function=dataset.get("VOILUTFunction"))
    return None


def _apply_window(values: np.ndarray, center: float, width: float, function: str | None) -> np.ndarray:
    """PS3.3 C.11.2.1.2 and C.11.2.1.3."""
    if function == "SIGMOID":
        return scipy.special.expit(4 * (values - center) / width)
    if function == "LINEAR_EXACT" or width <= 1:
        return (values - center) / width + 0.5
    return (values - (center - 0.5)) / (width - 1) + 0.5


def _select_default_range(values: np.ndarray, unsigned_bit_depth: int | None) -> Range:
    """Return the declared range if there is one and `values` span over a quarter of it, else their own range."""
    if unsigned_bit_depth is None:
        return estimate_display_range(values)
    max_value = 2**unsigned_bit_depth - 1
    if unsigned_bit_depth <= 8:
        return 0, max_value
    # Many devices declare 16 bits and fill 12: over the declared range their images would be nearly flat.
    return estimate_display_range(values, lambda low, high: (0, max_value) if 4 * (high - low) > max_value else None)


def _find_padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    """Return the mask of padding pixels (PS3.3 C.7.5.1.1.2), or None if the file declares no padding."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    limits = [dataset.get(f"{prefix}PixelPadding{suffix}") for suffix in ("Value", "RangeLimit")]
    if not isinstance(limits[0], int | float):
        return None
    limits = [limit for limit in limits if isinstance(limit, int | float)]
    if not prefix:  # devices confuse the VRs US and SS
        limits = [cast_16_bit(limit, signed=stored.dtype.kind == "i") for limit in limits]
    elif math.isnan(limits[0]):
        return np.isnan(stored)
    return (stored >= min(limits)) & (stored <= max(limits))


def _fill_padding(values: np.ndarray, padding: np.ndarray, *, max_is_black: bool) -> np.ndarray:
    """Replace padding with the value of air, which is the darkest other value unless that is far out of range."""
    anatomy = values[~padding]
    low, high = estimate_display_range(anatomy)
    air, black = (anatomy.max(), high) if max_is_black else (anatomy.min(), low)
    fill_value = air if abs(float(air) - black) <= MAX_AIR_GAP * (high - low) else values.dtype.type(black)
    return np.where(padding, fill_value, values)


def _is_inverted(dataset: Dataset) -> bool:
    """Return whether high values are dark. The two attributes describe the same inversion, not two."""
    return dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"


def _apply_presentation(intensity: np.ndarray, dataset: Dataset) -> np.ndarray:
    return _quantize(1 - intensity if _is_inverted(dataset) else intensity)


def _map_levels(values: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return `transform(values)`. Evaluating each gray level once, instead of each pixel, is several times faster."""
    if values.itemsize > 2:
        return transform(values)
    levels = np.arange(int(values.min()), int(values.max()) + 1)
    table = np.zeros(2**16, np.uint8)
    table[levels] = transform(levels)
    return table[values]


def _quantize(intensity: np.ndarray) -> np.ndarray:
    return np.rint(255 * np.nan_to_num(intensity).clip(0, 1)).astype(np.uint8)


def _parse_numbers(dataset: Dataset, keyword: str) -> list[float | None]:
    """Parse a decimal string attribute, with None for an empty value. Some locales export a decimal comma."""
    value = dataset.get(keyword)
    numbers: list[float | None] = []
    for item in value if isinstance(value, MultiValue) else [value]:
        text = "" if item is None else str(item).strip("\0 ")
        try:
            number = float(text.replace(",", ".")) if text else None
        except ValueError:
            number = math.nan
        if number is not None and not math.isfinite(number):
            raise ValueError(f"{keyword} is {text!r}, which is not a finite number")
        numbers.append(number)
    return numbers
