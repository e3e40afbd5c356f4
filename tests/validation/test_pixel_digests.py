import os
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from wardround.data import digests, images
from wardround.data.images import BLANK_DIGEST, compute_content_digest, load_image
from wardround.validation.pixel_digests import compute_pixel_digests


@pytest.fixture
def decode_mock(monkeypatch, tmp_path):
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(images, "_decode_image", Mock(wraps=images._decode_image))
    return images._decode_image


def write_noise(path, shape, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8)).save(path)
    return path


def test_compute_pixel_digests_decodes_only_changed_files(tmp_path, decode_mock):
    files = [write_noise(tmp_path / f"{seed}.bmp", (9, 9), seed) for seed in range(3)]
    initial_digests = compute_pixel_digests(files, 32, cache_decoded=False)
    Image.new("L", (9, 9)).save(files[1])
    assert compute_pixel_digests(files, 32, cache_decoded=False) == [
        initial_digests[0],
        BLANK_DIGEST,
        initial_digests[2],
    ]
    assert (decode_mock.call_count, len(set(initial_digests))) == (4, 3)


def test_compute_pixel_digests_caches_large_decoded_images(tmp_path, decode_mock):
    files = [write_noise(tmp_path / "grey.png", (400, 500)), write_noise(tmp_path / "colour.jpg", (700, 600, 3))]
    expected = [load_image(file, 64) for file in files]
    compute_pixel_digests(files, 64, cache_decoded=True)
    decode_mock.reset_mock()
    assert np.array_equal([load_image(file, 64) for file in files], expected)
    assert decode_mock.call_count == 0


def test_compute_content_digest_detects_a_change_with_the_same_mtime(tmp_path, monkeypatch):
    path = write_noise(tmp_path / "a.bmp", (9, 9))
    monkeypatch.setattr(digests, "TIMESTAMP_RESOLUTION_NS", 0)
    original_digest, status = compute_content_digest(path), path.stat()
    write_noise(tmp_path / "b.bmp", (9, 9), seed=1).replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_content_digest(path) != original_digest
