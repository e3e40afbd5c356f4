import numpy as np
import pytest
from PIL import Image

from wardround.data.images import load_image, read_longest_side
from wardround.errors import DataError

MAIN_PAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)).resize((128, 128))
ROTATED_PAGE = MAIN_PAGE.rotate(90)
REDUCED_RESOLUTION_TAGS = {254: 1}


def write_tiff(path, pages):
    images = [image.copy() for image, _ in pages]
    for image, (_, tags) in zip(images, pages, strict=True):
        image.encoderinfo = {"tiffinfo": tags}
    images[0].save(path, save_all=True, append_images=images[1:])
    return path


@pytest.mark.parametrize(
    "pages",
    [
        [(MAIN_PAGE, {}), (MAIN_PAGE.reduce(4), REDUCED_RESOLUTION_TAGS)],
        [(MAIN_PAGE.reduce(4).convert("L"), REDUCED_RESOLUTION_TAGS), (MAIN_PAGE, {})],
        [(MAIN_PAGE, {}), (MAIN_PAGE.reduce(4), {255: 2})],
        [(MAIN_PAGE, {}), (MAIN_PAGE.reduce(2), {}), (MAIN_PAGE.reduce(4), {})],
        [(MAIN_PAGE, {}), (MAIN_PAGE.reduce(2), {}), (ROTATED_PAGE.reduce(4), REDUCED_RESOLUTION_TAGS)],
    ],
)
def test_load_image_selects_the_full_resolution_page(tmp_path, pages):
    path = write_tiff(tmp_path / "image.tif", pages)
    np.testing.assert_array_equal(load_image(path, read_longest_side(path)), MAIN_PAGE)


@pytest.mark.parametrize(
    "pages",
    [
        [(MAIN_PAGE, {}), (MAIN_PAGE, {}), (MAIN_PAGE.reduce(4), REDUCED_RESOLUTION_TAGS)],
        [(MAIN_PAGE, {}), (ROTATED_PAGE.reduce(2), {})],
    ],
)
def test_load_image_rejects_a_tiff_with_two_images(tmp_path, pages):
    with pytest.raises(DataError, match="2 frames"):
        load_image(write_tiff(tmp_path / "image.tif", pages), 16)
