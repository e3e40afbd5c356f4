"""Decoding of DICOM pixel data to stored values or RGB. This module is also a pydicom decoder plugin."""

import sys
from functools import cache
from importlib.util import find_spec
from io import BytesIO

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels import as_pixel_options, convert_color_space, get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

_LOSSY_JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_GDCM_SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1)
# GDCM, pydicom's first choice, does not report why it fails on a damaged file, so it decodes only lossless JPEG.
_PLUGINS = {
    **dict.fromkeys((*_LOSSY_JPEG_SYNTAXES, *uid.JPEGLSTransferSyntaxes), "wardround"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "pylibjpeg"),
    **dict.fromkeys(_GDCM_SYNTAXES, "gdcm"),
    uid.RLELossless: "pydicom",
}
_SUPPORTED_COLOR_SPACES = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR", "RGB", "YBR_ICT", "YBR_RCT")
_JPEG_END_MARKER, _JPEG2000_START_MARKERS, _JPEG2000_CODING_STYLE_MARKER = b"\xff\xd9", b"\xff\x4f\xff\x51", b"\xff\x52"


class MissingDecoderError(Exception):
    """The file is valid, but the library that decodes its transfer syntax is not installed."""


def decode_pixels(dataset: Dataset) -> np.ndarray:
    """Decode the pixel data of a single-frame dataset.

    Returns:
        Stored values of shape (rows, columns), or RGB of shape (rows, columns, 3).
    """
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    if syntax in _GDCM_SYNTAXES and not find_spec("gdcm"):
        raise MissingDecoderError(
            f"is compressed as lossless JPEG (transfer syntax {syntax}), which needs the package python-gdcm. It is "
            f"not installed for this Python ({sys.version_info.major}.{sys.version_info.minor}), and has no build for "
            "3.15. Install wardround on Python 3.14, or export the image uncompressed."
        )
    options = as_pixel_options(dataset)
    if syntax in uid.JPEG2000TransferSyntaxes and _has_component_transform(dataset):
        options["photometric_interpretation"] = "RGB"  # the codec inverts the transform, whatever the header declares
    pixels, properties = _get_decoder(syntax).as_array(dataset, decoding_plugin=_PLUGINS.get(syntax, ""), **options)
    if pixels.shape[:2] != (dataset.Rows, dataset.Columns) or pixels.ndim != 2 + (dataset.SamplesPerPixel > 1):
        raise ValueError("it holds several frames, and volumes are not supported")
    color_space = str(properties["photometric_interpretation"])
    if color_space.startswith("YBR_PARTIAL"):  # PS3.3 C.7.6.3.1.2
        full_range = (pixels - np.array([16, 128, 128])) * (255 / np.array([219, 224, 224])) + [0, 128, 128]
        return convert_color_space(np.rint(full_range).clip(0, 255).astype(np.uint8), "YBR_FULL", "RGB")
    if color_space not in _SUPPORTED_COLOR_SPACES:
        raise ValueError(f"PhotometricInterpretation {color_space} is not supported")
    return pixels


def is_available(syntax: str) -> bool:
    """Return whether this plugin decodes the transfer syntax `syntax`. Part of pydicom's plugin interface."""
    return _PLUGINS.get(uid.UID(syntax)) == "wardround"


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """Decode one JPEG or JPEG-LS frame, and record its layout in `runner`. Part of pydicom's plugin interface."""
    if runner.transfer_syntax in _LOSSY_JPEG_SYNTAXES and runner.bits_stored <= 8:
        pixels = _decode_8_bit_jpeg(frame, runner)
    else:
        import imagecodecs

        if _JPEG_END_MARKER not in frame:  # libjpeg would fill the missing rows with gray
            raise ValueError("the compressed pixel data is truncated")
        if runner.transfer_syntax not in _LOSSY_JPEG_SYNTAXES:
            pixels = imagecodecs.jpegls_decode(frame)
            if pixels.shape == (3, runner.rows, runner.columns) and runner.rows != 3:
                pixels = np.moveaxis(pixels, 0, -1)
        elif runner.samples_per_pixel == 1:
            pixels = imagecodecs.jpeg8_decode(frame)
        else:
            color_space = "RGB" if runner.photometric_interpretation == "RGB" else "YCbCr"
            pixels = imagecodecs.jpeg8_decode(frame, colorspace=color_space, outcolorspace="RGB")
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    runner.set_option("planar_configuration", 0)
    return pixels.tobytes()


def _decode_8_bit_jpeg(frame: bytes, runner: DecodeRunner) -> np.ndarray:
    with Image.open(BytesIO(frame), formats=("JPEG",)) as image:
        if image.mode == "RGB":
            if "adobe_transform" not in image.info:
                image.draft("YCbCr", image.size)  # returns the samples as encoded, for pydicom to convert
            elif image.info["adobe_transform"] or "jfif" in image.info:
                runner.set_option("photometric_interpretation", "RGB")  # Pillow converts, so pydicom must not
        return np.asarray(image)


@cache
def _get_decoder(syntax: uid.UID) -> Decoder:
    """Return pydicom's decoder, or a private one with this plugin, which leaves pydicom's global state unchanged."""
    if not is_available(syntax):
        return get_decoder(syntax)
    decoder = Decoder(syntax)
    decoder.add_plugin("wardround", (__name__, decode_frame.__name__))
    return decoder


def _has_component_transform(dataset: Dataset) -> bool:
    """Return whether a JPEG 2000 codestream uses the multiple component transform (ISO 15444-1 A.6.1)."""
    if dataset.SamplesPerPixel != 3:
        return False
    frame = get_frame(dataset.PixelData, 0, number_of_frames=1)
    offset = frame.find(_JPEG2000_START_MARKERS) + 2
    while offset < len(frame) and frame[offset : offset + 2] != _JPEG2000_CODING_STYLE_MARKER:
        offset += 2 + int.from_bytes(frame[offset + 2 : offset + 4])
    return frame[offset + 8 : offset + 9] == b"\1"
