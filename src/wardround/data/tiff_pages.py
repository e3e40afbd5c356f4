"""Selection of the full-resolution pages of a TIFF file, which may also hold thumbnails or pyramid levels."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageSequence
from PIL.TiffImagePlugin import TiffImageFile

_NEW_SUBFILE_TYPE, _REDUCED_RESOLUTION_BIT = 254, 1
_SUBFILE_TYPE, _REDUCED_RESOLUTION_TYPE = 255, 2
# An unflagged page is a reduced copy if its preview correlates at least this well with the largest page's.
MIN_COPY_CORRELATION, PREVIEW_SIZE = 0.98, (16, 16)


@dataclass(frozen=True)
class _Page:
    index: int
    pixel_count: int
    is_flagged_reduced: bool


def seek_main_page(image: TiffImageFile, max_pixels: int) -> int:
    """Seek to the largest page that is not flagged as a reduced copy.

    Args:
        image: An open file.
        max_pixels: No page is decoded if the main page has more pixels.

    Returns:
        1 if every other page is a reduced copy of it; otherwise the number of pages that are not flagged as such.
    """
    pages = [
        _Page(index, image.width * image.height, _is_flagged_reduced(image))
        for index, _ in enumerate(ImageSequence.Iterator(image))
    ]
    pages = [page for page in pages if not page.is_flagged_reduced] or pages
    main_page, *other_pages = sorted(pages, key=lambda page: -page.pixel_count)
    image.seek(main_page.index)
    if not other_pages or other_pages[0].pixel_count == main_page.pixel_count:
        return len(pages)
    if main_page.pixel_count > max_pixels:
        return 1  # the caller refuses it for its size
    with Image.open(image.filename) as copy:  # decoding would discard the tile descriptors of `image`
        main_preview = _compute_preview(copy, main_page.index)
        are_copies = all(
            main_preview @ _compute_preview(copy, page.index) >= MIN_COPY_CORRELATION for page in other_pages
        )
    return 1 if are_copies else len(pages)


def _is_flagged_reduced(image: TiffImageFile) -> bool:
    has_reduced_bit = bool(image.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_RESOLUTION_BIT)
    return has_reduced_bit or image.tag_v2.get(_SUBFILE_TYPE) == _REDUCED_RESOLUTION_TYPE


def _compute_preview(image: Image.Image, page_index: int) -> np.ndarray:
    """Return a page's downsampled luminance as a vector of zero mean and unit length."""
    image.seek(page_index)
    preview = np.asarray(image.convert("F").resize(PREVIEW_SIZE, Image.Resampling.BICUBIC), float).ravel()
    preview -= preview.mean()
    return preview / (np.linalg.norm(preview) or 1)
