"""The cost of checking a large image before it is encoded."""

import os
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.harness import Options, Table, create_temporary_directory
from benchmarks.performance.generated_data import draw_pixels, save_image
from wardround.data.images import compute_pixel_digest, load_image

IMAGE_SIZE = 224


def measure_decoding(options: Options) -> Table:
    """Decoding a large image.

    One file of 3,000 × 3,000 px, as the median of five runs. The data checks pass their pixels on to the encoder.
    """
    yield ["File", "Reading", "Checking, then reading"]
    pixels = draw_pixels(np.zeros((30, 30)), 300 if options.quick else 3000, np.random.default_rng(0))
    files = {"JPEG": "image.jpg", "DICOM, 12 bits, uncompressed": "image.dcm", "16-bit PNG": "image.png"}
    with create_temporary_directory() as directory, mock.patch.dict(os.environ, WARDROUND_CACHE=f"{directory}/cache"):
        for name in ("image.jpg", "image.dcm"):
            save_image(pixels, directory / name)
        Image.fromarray((4095 * pixels).astype(np.uint16)).save(directory / "image.png", compress_level=1)
        time.sleep(0 if options.quick else 2)  # a file that was modified more recently is not cached
        for title, name in files.items():
            functions = partial(load_image, directory / name, IMAGE_SIZE), partial(_check_and_load, directory / name)
            yield [title, *(f"{1000 * seconds:.0f} ms" for seconds in options.measure_interleaved(*functions))]


def _check_and_load(path: Path) -> None:
    compute_pixel_digest(path, IMAGE_SIZE, cache_decoded=True)
    load_image(path, IMAGE_SIZE)
