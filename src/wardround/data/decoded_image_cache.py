"""A cache of the resized images that validation has decoded, so that the encoder decodes no large file again."""

import os
import tempfile
import threading
from contextlib import suppress
from typing import IO

from PIL import Image

from wardround.storage import get_cache_directory

MAX_CACHE_BYTES = 4 * 2**30  # 85,000 gray images of 224 px


class DecodedImageCache:
    """Square images by content digest and size, in an anonymous temporary file. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._entries: dict[tuple[bytes, int], tuple[int, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def put(self, digest: bytes, image: Image.Image) -> None:
        """Store `image`, unless the cache is full or cannot be written."""
        pixels = image.tobytes()
        with self._lock, suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=get_cache_directory())  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            if offset < MAX_CACHE_BYTES and self._file.write(pixels) == len(pixels):
                self._entries[digest, image.width] = offset, image.mode

    def take(self, digest: bytes, size: int) -> Image.Image | None:
        """Remove and return the image, or return None if it is not cached."""
        with self._lock:
            if not self._file or (digest, size) not in self._entries:
                return None
            offset, mode = self._entries.pop((digest, size))
            self._file.seek(offset)
            pixels = self._file.read(size * size * Image.getmodebands(mode))
            if not self._entries:
                self._file.truncate(0)
        return Image.frombytes(mode, (size, size), pixels)


DECODED_IMAGES = DecodedImageCache()
