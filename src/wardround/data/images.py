"""Decode an image file to the pixels that an encoder reads. All functions are thread-safe."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from wardround.data.bit_depth import convert_deep_gray, is_deep_color, restore_deep_color
from wardround.data.decoded_image_cache import DECODED_IMAGES
from wardround.data.digests import hash_file
from wardround.data.records import ImageSource
from wardround.data.tiff_pages import seek_main_page
from wardround.errors import DataError, WardroundError

MAX_PIXELS = 80_000_000
DICOM_SUFFIXES = {".dcm", ".dicom", ".ima"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".jp2", ".pgm", ".ppm"}
IMAGE_SUFFIXES |= DICOM_SUFFIXES
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz")

# The pixel digests of constant images, which the cache stores. A failed export gives black or white: `BLANK_DIGEST`.
BLANK_DIGEST, UNIFORM_DIGEST = CONSTANT_DIGESTS = b"blank", b"plain"
MIN_CACHED_FILE_BYTES = 100_000

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM")


def load_image(source: ImageSource, size: int) -> np.ndarray:
    """Decode an image upright, as a viewer shows it, and resize it with Pillow's bicubic filter.

    Returns:
        uint8 of shape (size, size, 3).
    """
    cached = (
        DECODED_IMAGES.take(compute_content_digest(source), size)
        if DECODED_IMAGES and isinstance(source, Path)
        else None
    )
    with _translate_errors(source):
        return np.array((cached or _resize_image(_decode_image(source, size), size)).convert("RGB"))


def compute_pixel_digest(path: Path, size: int, *, cache_decoded: bool = False) -> bytes:
    """Hash the decoded pixels, so that copies in different file formats have the same digest.

    Args:
        path: The image file.
        size: A larger image is resized to (size, size) first.
        cache_decoded: Whether to cache a large file's pixels for `load_image`.

    Returns:
        A SHA-256 digest, or one of `CONSTANT_DIGESTS` for an image of one color.
    """
    with _translate_errors(path):
        image = _decode_image(path, size)
        if max(image.size) > size:
            image = _resize_image(image, size)
            if cache_decoded and path.stat().st_size > MIN_CACHED_FILE_BYTES:
                DECODED_IMAGES.put(compute_content_digest(path), image)
    return compute_array_digest(np.asarray(image.convert("RGB")))


def compute_array_digest(pixels: np.ndarray) -> bytes:
    """As `compute_pixel_digest`, for an array of shape (height, width[, channels])."""
    corner = pixels[0, 0]
    if (pixels[0] == corner).all() and (pixels == pixels[0]).all():
        return BLANK_DIGEST if corner.max() == 0 or corner.min() == 255 else UNIFORM_DIGEST
    return compute_content_digest(pixels)


def compute_content_digest(source: ImageSource) -> bytes:
    """Return the SHA-256 of a file's bytes, memoized, or of an array's shape and bytes."""
    if isinstance(source, np.ndarray):
        return hashlib.sha256(repr(source.shape).encode() + source.tobytes()).digest()
    with _translate_errors(source):
        return hash_file(source)


def read_longest_side(source: ImageSource) -> int:
    """Return the larger of width and height, without decoding the pixels."""
    if isinstance(source, np.ndarray):
        return max(source.shape[:2])
    with _translate_errors(source):
        if is_dicom(source):
            from wardround.data import dicom

            return max(dicom.read_dimensions(source)[:2])
        with _open_image(source) as image:
            return max(image.size)


def is_image(path: Path) -> bool:
    """Return whether a file has an image extension, or is DICOM under any name."""
    return path.suffix.lower() in IMAGE_SUFFIXES or (path.is_file() and is_dicom(path))


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        prefix = file.read(132)
    # Old files have no preamble, and start with a tag of group 2 or 8.
    lacks_preamble = path.suffix.lower() in ("", *DICOM_SUFFIXES) and prefix[:2] in (b"\2\0", b"\10\0")
    return prefix[128:] == b"DICM" or lacks_preamble


@contextmanager
def _translate_errors(source: ImageSource) -> Iterator[None]:
    name = source if isinstance(source, Path) else f"An array of shape {source.shape}"
    try:
        yield
    except WardroundError:
        raise
    except Image.DecompressionBombError:
        raise _create_size_error(name) from None
    except Exception as error:  # decoders raise almost anything on a damaged file
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else " ".join(str(error).split())
        raise DataError(
            f"{name} cannot be read as an image ({reason}). Export it again as PNG, JPEG, TIFF or DICOM, or remove it."
        ) from None


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    if path.name.lower().endswith(VOLUME_SUFFIXES):
        raise DataError(f"{path} is a volume, and volumes are not supported. Export one image from it.")
    with Image.open(path, formats=_FORMATS) as image:
        frame_count = (
            1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        )  # a camera's JPEG carries its preview
        if frame_count > 1 and isinstance(image, TiffImageFile):
            frame_count = seek_main_page(image, MAX_PIXELS)
        _check_dimensions(path, image.width, image.height, frame_count)
        yield image


def _check_dimensions(path: Path, width: int, height: int, frame_count: int) -> None:
    if frame_count > 1:
        raise DataError(
            f"{path} has {frame_count} frames; volumes and multi-frame files are not supported. "
            "Export one image from it."
        )
    if width * height > MAX_PIXELS:
        raise _create_size_error(path)


def _create_size_error(name: object) -> DataError:
    return DataError(f"{name} is over the limit of {MAX_PIXELS // 10**6} million pixels. Export it smaller.")


def _decode_image(source: ImageSource, size: int) -> Image.Image:
    """Return the image upright, in mode L or RGB. Only a JPEG far larger than `size` is downscaled."""
    if isinstance(source, np.ndarray):
        return _convert_to_8_bit(Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source))
    if is_dicom(source):
        from wardround.data import dicom

        _check_dimensions(source, *dicom.read_dimensions(source))
        return Image.fromarray(dicom.render_image(source))
    with _open_image(source) as image:
        if is_deep_color(image):
            restore_deep_color(image, source)
        elif min(image.size) > 4 * size:
            image.draft(None, (2 * size, 2 * size))  # a JPEG decodes several times faster at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return _convert_to_8_bit(image)


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = convert_deep_gray(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    # Gray is converted to RGB after resizing, which gives the same pixels for a third of the work.
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _resize_image(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), Image.Resampling.BICUBIC)
