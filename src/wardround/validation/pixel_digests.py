"""Decode and hash every image. Digests are cached by file content, so a second run decodes nothing."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wardround.data.images import compute_array_digest, compute_content_digest, compute_pixel_digest
from wardround.data.records import ImageSource
from wardround.encoders.cache import PREPROCESSING_VERSION, KeyValueCache
from wardround.errors import WardroundError
from wardround.progress import track_progress

CACHE_NAME = "verdicts"  # stored: the directory of existing caches
BATCH_SIZE = 256
# Below this size a file takes less time to decode than to dispatch to a thread.
MIN_THREADED_FILE_BYTES = 20_000

# The digest of an image's pixels, one of `CONSTANT_DIGESTS`, or the error message from reading it.
type DigestOrError = bytes | str


def compute_pixel_digests(
    images: Sequence[ImageSource | None], size: int, *, cache_decoded: bool
) -> list[DigestOrError | None]:
    """Hash each image's pixels.

    Args:
        images: A missing image is None, and so is its result.
        size: The encoder's input size.
        cache_decoded: Whether to cache the pixels of large files for the encoder.
    """
    files = list(dict.fromkeys(image for image in images if isinstance(image, Path)))
    digest_by_file: dict[Path | None, DigestOrError] = (
        dict(zip(files, _compute_file_digests(files, size, cache_decoded), strict=True)) if files else {}
    )
    return [
        compute_array_digest(image) if isinstance(image, np.ndarray) else digest_by_file.get(image) for image in images
    ]


def _compute_file_digests(files: list[Path], size: int, cache_decoded: bool) -> list[DigestOrError]:
    digests: list[DigestOrError] = []
    with (
        closing(KeyValueCache(CACHE_NAME, f"{PREPROCESSING_VERSION}-{size}px", "pixels")) as cache,
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor,
        track_progress("Checking images", len(files)) as advance,
    ):
        for start in range(0, len(files), BATCH_SIZE):
            batch = files[start : start + BATCH_SIZE]
            map_files: Any = executor.map if _is_large(batch[0]) else map
            keys = list(map_files(partial(_try_digest, compute_content_digest), batch))
            cached = [cache.get(key) if isinstance(key, bytes) else key for key in keys]
            uncached_indices = [index for index, digest in enumerate(cached) if digest is None]
            decode = partial(_try_digest, partial(compute_pixel_digest, size=size, cache_decoded=cache_decoded))
            computed = dict(
                zip(uncached_indices, map_files(decode, [batch[index] for index in uncached_indices]), strict=True)
            )
            cache.put((keys[index], pixels) for index, pixels in computed.items() if isinstance(pixels, bytes))
            digests += [digest or computed[index] for index, digest in enumerate(cached)]
            advance(len(batch))
    return digests


def _try_digest(digest: Callable[[Path], bytes], file: Path) -> DigestOrError:
    try:
        return digest(file)
    except WardroundError as error:
        return str(error)


def _is_large(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > MIN_THREADED_FILE_BYTES
