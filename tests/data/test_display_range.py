"""Scaling of PNG and TIFF files deeper than 8 bits."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from wardround.data.display_range import estimate_display_range
from wardround.data.images import load_image

GRAY = np.random.default_rng(0).integers(0, 256, (96, 96), dtype=np.uint8)
GRAY_UINT16 = GRAY.astype(np.uint16)


@pytest.fixture
def load_pixels(tmp_path):
    def load_pixels(pixels):
        path = tmp_path / ("image.png" if pixels.dtype == np.uint16 else "image.tif")
        if pixels.ndim == 3:
            path.write_bytes(imagecodecs.png_encode(pixels))
        else:
            Image.fromarray(pixels).save(path)
        return load_image(path, len(pixels))[..., 0]

    return load_pixels


@pytest.mark.parametrize(
    ("pixels", "value", "expected"),
    [
        (GRAY_UINT16, 256, GRAY),
        (GRAY_UINT16 * 4 + 1, 1024, GRAY),
        (GRAY_UINT16 * 16 + 1, 4096, GRAY),
        (GRAY_UINT16 * 16 + 1, 65535, GRAY),
        (GRAY_UINT16 // 5 * 16, 7, GRAY // 5),
        (GRAY_UINT16 // 5 * 257, 7, GRAY // 5),
        (np.dstack([GRAY_UINT16 * 16 + 1] * 3), 65535, GRAY),
        (GRAY_UINT16.astype("i4") * 16 + 1, -1, GRAY),
        (GRAY_UINT16.astype("i4") * 16 + 1, 10**6, GRAY),
        (GRAY_UINT16.astype("i4") * 8 - 1000, 30000, GRAY),
        (GRAY_UINT16.astype("i4") * 8 - 1000, -30000, GRAY),
        (GRAY_UINT16.astype("f4") / 255, 1.01, GRAY),
        (GRAY_UINT16.astype("f4") / 255, -0.01, GRAY),
        (GRAY_UINT16.astype("f4") / 100, 1e9, GRAY),
    ],
)
def test_load_image_scale_ignores_one_outlier(load_pixels, pixels, value, expected):
    pixels = pixels.copy()
    pixels[0, 0] = value
    np.testing.assert_array_equal(load_pixels(pixels).ravel()[1:], expected.ravel()[1:])


@pytest.mark.parametrize(
    "select_range", [lambda _low, high: (0, 1023 if high < 1024 else 4095), lambda _low, _high: None]
)
def test_estimate_display_range_changes_gradually_with_outlier_count(select_range):
    pixels, upper_bounds = GRAY_UINT16.ravel() * 4, []
    for index in range(150):
        upper_bounds.append(estimate_display_range(pixels, select_range)[1])
        pixels[index] = 4095
    np.testing.assert_allclose([upper_bounds[0], upper_bounds[8], upper_bounds[-1]], [1020, 1020, 4095], atol=3)
    assert np.abs(np.diff(np.log(upper_bounds))).max() < 0.015


@pytest.mark.parametrize("value", [-1050, 1050])
def test_estimate_display_range_ignores_one_pixel_outside_a_uniform_range(value):
    pixels = np.linspace(-1000, 1000, 64 * 64).astype(np.int16)
    assert estimate_display_range(pixels) == (-1000, 1000)
    pixels[2000] = value
    np.testing.assert_allclose(estimate_display_range(pixels), (-1000, 1000), atol=1)


def test_load_image_12_bit_scale_ignores_a_saturated_annotation(load_pixels):
    pixels = GRAY_UINT16 * 16 + 1
    pixels[0] = 65535
    np.testing.assert_array_equal(load_pixels(pixels), np.vstack([np.full(96, 255), GRAY[1:]]))


@pytest.mark.parametrize("value", [60000, 65535])
def test_load_image_keeps_the_16_bit_scale_with_a_bright_region(load_pixels, value):
    pixels = GRAY_UINT16 * 16 + 1
    pixels[:4] = value
    np.testing.assert_array_equal(load_pixels(pixels), pixels >> 8)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_load_image_composites_a_12_bit_png_with_alpha(load_pixels, channel_count):
    alpha = np.where(np.eye(96), 0, 65535).astype(np.uint16)
    actual = load_pixels(np.dstack([*[GRAY_UINT16 * 16 + 1] * channel_count, alpha]))
    np.testing.assert_array_equal(actual, np.where(alpha, GRAY, 0))
