import hashlib
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from wardround.data.images import compute_content_digest, load_image, read_longest_side
from wardround.errors import DataError

COLOR = np.random.default_rng(0).integers(20, 230, (16, 16, 3), dtype=np.uint8)
GRAY = COLOR[..., 0]


def write_png(path, width, height, depth, color_type, rows):
    """Pillow cannot write 16-bit color, or a header without its pixels."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)]
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize("size", [8, 37])
@pytest.mark.parametrize(
    "kind",
    [
        "L.png",
        "RGB.png",
        "P.png",
        "1.png",
        "RGBA.png",
        "L.jpg",
        "RGB.jpg",
        "CMYK.jpg",
        "CMYK.tif",
        "P.gif",
        "RGB.bmp",
        "RGB.webp",
    ],
)
def test_load_image_matches_pillow_bicubic_resize(tmp_path, kind, size):
    Image.fromarray(COLOR).resize((32, 20)).convert(kind.split(".")[0]).save(tmp_path / kind)
    with Image.open(tmp_path / kind) as image:
        expected = np.asarray(image.convert("RGB").resize((size, size), Image.BICUBIC))
    np.testing.assert_array_equal(load_image(tmp_path / kind, size), expected, strict=True)
    assert read_longest_side(tmp_path / kind) == 32


def test_load_image_treats_arrays_like_files(tmp_path):
    for pixels in (COLOR, GRAY):
        Image.fromarray(pixels).save(tmp_path / "a.png")
        np.testing.assert_array_equal(load_image(pixels, 28), load_image(tmp_path / "a.png", 28))
    np.testing.assert_array_equal(load_image(GRAY[..., None], 28), load_image(GRAY, 28))


def test_load_image_approximates_the_exact_resize_of_a_large_jpeg(tmp_path):
    Image.fromarray(COLOR).resize((900, 700)).save(tmp_path / "a.jpg", quality=95)
    with Image.open(tmp_path / "a.jpg") as image:
        exact = np.asarray(image.resize((64, 64), Image.BICUBIC), dtype=int)
    assert np.abs(load_image(tmp_path / "a.jpg", 64) - exact).mean() < 2


PIXELS_BY_ORIENTATION = {
    1: GRAY,
    2: GRAY[:, ::-1],
    3: GRAY[::-1, ::-1],
    4: GRAY[::-1],
    5: GRAY.T,
    6: np.rot90(GRAY),
    7: GRAY[::-1, ::-1].T,
    8: np.rot90(GRAY, -1),
}


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize("orientation", PIXELS_BY_ORIENTATION)
def test_load_image_applies_exif_orientation(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS_BY_ORIENTATION[orientation]).save(
        tmp_path / name, exif=exif, **({"quality": 100} if "jpg" in name else {})
    )
    np.testing.assert_allclose(load_image(tmp_path / name, 16)[..., 0], GRAY, atol=2)


@pytest.mark.parametrize("max_value", [255, 1023, 4095, 65535])
def test_load_image_converts_high_bit_depths(tmp_path, max_value):
    uint16_pixels = np.rint(COLOR * (max_value / 255)).astype(np.uint16)
    for name, dtype in (("a.png", "<u2"), ("a.tif", "<u2"), ("b.tif", ">u2"), ("c.tif", "int32")):
        Image.fromarray(uint16_pixels[..., 0].astype(dtype)).save(tmp_path / name)
        np.testing.assert_array_equal(load_image(tmp_path / name, 24), load_image(GRAY, 24))
    color = write_png(tmp_path / "color.png", 16, 16, 16, 2, uint16_pixels.astype(">u2"))
    np.testing.assert_array_equal(load_image(color, 24), load_image(COLOR, 24))


@pytest.mark.parametrize("step", [16, 256, 257])
def test_load_image_keeps_a_widened_dark_image_dark(tmp_path, step):
    Image.fromarray((GRAY // 5).astype(np.uint16) * step).save(tmp_path / "a.png")
    np.testing.assert_array_equal(load_image(tmp_path / "a.png", 24), load_image(GRAY // 5, 24))


def test_load_image_converts_float_signed_and_white_is_zero_tiffs(tmp_path):
    def load_tiff(pixels, **options):
        Image.fromarray(pixels).save(tmp_path / "a.tif", **options)
        return load_image(tmp_path / "a.tif", 2)[..., 0].ravel().tolist()

    assert load_tiff(np.array([[0, 0.2], [0.4, 1]], "float32")) == [0, 51, 102, 255]
    assert load_tiff(np.array([[-1000, -600], [-200, 1000]], "int32")) == [0, 51, 102, 255]
    assert load_tiff(np.array([[255, 204], [153, 0]], "uint16") * 257, tiffinfo={262: 0}) == [0, 51, 102, 255]
    with pytest.raises(DataError, match="not finite"):
        load_tiff(np.array([[0, np.nan]], "float32"))


def test_load_image_composites_transparency_on_black(tmp_path):
    Image.fromarray(np.array([[[200, 255], [200, 0]], [[200, 51], [0, 255]]], np.uint8)).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png", 2)[..., 1].tolist() == [[200, 0], [40, 0]]


def test_load_image_names_an_unreadable_file(tmp_path):
    Image.fromarray(COLOR).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-60])
    (tmp_path / "words.png").write_text("not an image")
    (tmp_path / "empty.dcm").touch()
    Image.fromarray(GRAY).save(tmp_path / "stack.tif", save_all=True, append_images=[Image.fromarray(GRAY)])
    for name in ("cut.jpg", "words.png", "empty.dcm", "absent.png", "stack.tif"):
        with pytest.raises(DataError, match=name):
            load_image(tmp_path / name, 16)


@pytest.mark.parametrize("side_length", [9_000, 60_000])
def test_load_image_rejects_too_many_pixels_from_the_header(tmp_path, side_length):
    with pytest.raises(DataError, match="limit of 80 million pixels"):
        load_image(write_png(tmp_path / "a.png", side_length, side_length, 8, 0, []), 16)
    assert read_longest_side(write_png(tmp_path / "a.png", 5000, 4000, 8, 0, [])) == 5000


def test_compute_content_digest_depends_on_bytes_and_shape(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    assert compute_content_digest(tmp_path / "a") == hashlib.sha256(b"abc").digest()
    assert (
        compute_content_digest(GRAY)
        == compute_content_digest(GRAY.copy())
        != compute_content_digest(GRAY.reshape(8, 32))
    )
