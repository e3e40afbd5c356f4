"""DICOM codecs and display transforms, against the encoded values, the standard's formulas and pydicom."""

import sys
from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_windowing, convert_color_space

from wardround.data.dicom import render_image
from wardround.data.images import load_image
from wardround.errors import DataError

GRAY = np.random.default_rng(0).integers(0, 256, (64, 64), dtype=np.uint8)
ORANGE = np.full((16, 16, 3), (200, 90, 40), np.uint8)
# Displays the stored value 1000 + 4 * v as v.
RESCALE = {"RescaleSlope": 0.25, "RescaleIntercept": -250}
WINDOW = {"WindowCenter": 128, "WindowWidth": 256}


def build_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def build_table(entries, first_input, bit_depth, dtype="<u2"):
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if first_input < 0 else "US", [len(entries), first_input, bit_depth])
    item.add_new("LUTData", "OW", np.asarray(entries).astype(dtype).tobytes())
    return [item]


@pytest.fixture
def write_dicom(tmp_path):
    def write_dicom(pixels, bit_depth=16, syntax=uid.ExplicitVRLittleEndian, frame=None, **attributes):
        dataset = build_dataset(SOPClassUID=uid.SecondaryCaptureImageStorage)
        dataset.file_meta = FileMetaDataset()
        dataset.set_pixel_data(pixels, "RGB" if pixels.ndim == 3 else "MONOCHROME2", bit_depth)
        dataset.update(attributes)
        dataset.file_meta.TransferSyntaxUID = syntax
        if frame:
            dataset.add_new("PixelData", "OB", encapsulate([bytes(frame)]))
        dataset.save_as(tmp_path / "image.dcm", enforce_file_format=True)
        return tmp_path / "image.dcm"

    return write_dicom


@pytest.mark.filterwarnings("ignore:The .* 'Photometric Interpretation'")
@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit])
@pytest.mark.parametrize("color_space", ["YBR_FULL_422", "YBR_FULL", "RGB"])
@pytest.mark.parametrize("markers", ["jfif", "adobe", "jfif+adobe", "adobe-rgb"])
def test_render_image_converts_color_jpeg_once(write_dicom, syntax, color_space, markers):
    buffer = BytesIO()
    Image.fromarray(ORANGE).save(buffer, "JPEG", quality=100, keep_rgb=markers == "adobe-rgb")
    frame, adobe_segment = buffer.getvalue(), b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\1"
    if markers in ("adobe", "jfif+adobe"):
        frame = frame[: 2 if markers == "adobe" else 20] + adobe_segment + frame[20:]
    path = write_dicom(ORANGE, 8, syntax, frame, PhotometricInterpretation=color_space)
    np.testing.assert_allclose(render_image(path), ORANGE, atol=2)


@pytest.mark.parametrize("color_space", ["YBR_RCT", "YBR_FULL", "RGB"])
def test_render_image_converts_color_jpeg_2000_once(write_dicom, color_space):
    frame = imagecodecs.jpeg2k_encode(ORANGE, codecformat="j2k", reversible=True, mct=True)
    path = write_dicom(ORANGE, 8, uid.JPEG2000Lossless, frame, PhotometricInterpretation=color_space)
    np.testing.assert_array_equal(render_image(path), ORANGE)


def test_render_image_converts_ybr_jpeg_2000_without_component_transform(write_dicom):
    ybr = convert_color_space(ORANGE, "RGB", "YBR_FULL")
    frame = imagecodecs.jpeg2k_encode(ybr, codecformat="j2k", reversible=True, mct=False)
    path = write_dicom(ybr, 8, uid.JPEG2000Lossless, frame, PhotometricInterpretation="YBR_FULL")
    np.testing.assert_allclose(render_image(path), ORANGE, atol=1)


def test_render_image_converts_partial_range_ybr(write_dicom):
    red, buffer = np.full((16, 16, 3), (81, 90, 240), np.uint8), BytesIO()  # ITU-R BT.601
    Image.frombytes("YCbCr", (16, 16), red.tobytes()).save(buffer, "JPEG", quality=100)
    path = write_dicom(red, 8, uid.JPEGBaseline8Bit, buffer.getvalue(), PhotometricInterpretation="YBR_PARTIAL_422")
    np.testing.assert_allclose(render_image(path)[0, 0], [255, 0, 0], atol=2)


def test_load_image_rejects_an_unsupported_color_space(write_dicom):
    with pytest.raises(DataError, match="PhotometricInterpretation HSV"):
        load_image(write_dicom(ORANGE, 8, PhotometricInterpretation="HSV"), 16)


@pytest.mark.parametrize(("expected", "color_space"), [(GRAY, "MONOCHROME2"), (ORANGE, "YBR_FULL_422")])
def test_render_image_decodes_12_bit_jpeg_unless_truncated(write_dicom, expected, color_space):
    pixels = np.rint(expected * (4095 / 255)).astype(np.uint16)
    frame = imagecodecs.jpeg8_encode(pixels, level=100, bitspersample=12)
    path = write_dicom(pixels, 12, uid.JPEGExtended12Bit, frame, PhotometricInterpretation=color_space)
    np.testing.assert_allclose(render_image(path), expected, atol=1)
    with pytest.raises(DataError, match="truncated"):
        load_image(
            write_dicom(pixels, 12, uid.JPEGExtended12Bit, frame[:-10], PhotometricInterpretation=color_space), 16
        )


@pytest.mark.parametrize("bit_depth", [6, 7, 8])
def test_render_image_decodes_low_bit_depth_jpeg_ls(write_dicom, bit_depth):
    # With all samples equal to 0, the scan is one run per row, so it is the same at any precision.
    frame = bytearray(imagecodecs.jpegls_encode(GRAY * 0))
    frame[frame.index(b"\xff\xf7") + 4] = bit_depth
    path = write_dicom(GRAY * 0, bit_depth, uid.JPEGLSLossless, frame, WindowCenter=0.5, WindowWidth=11)
    np.testing.assert_array_equal(render_image(path), np.full_like(GRAY, 128))
    pixels = GRAY >> (8 - bit_depth)
    path = write_dicom(pixels, bit_depth, uid.JPEGLSLossless, imagecodecs.jpegls_encode(pixels))
    np.testing.assert_array_equal(render_image(path), np.rint(pixels * (255 / (2**bit_depth - 1))))


def test_load_image_names_python_3_14_for_lossless_jpeg_without_gdcm(write_dicom, monkeypatch):
    monkeypatch.setitem(sys.modules, "gdcm", None)
    path = write_dicom(GRAY, 8, uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(GRAY, lossless=True))
    with pytest.raises(DataError, match=r"image\.dcm .*python-gdcm.*Python 3\.14"):
        load_image(path, 16)


@pytest.mark.parametrize("functional_group", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_render_image_prefers_functional_group_attributes(write_dicom, functional_group):
    stale_window = {"WindowCenter": 0, "WindowWidth": 10, "VOILUTFunction": "SIGMOID"}
    stale_macros = build_dataset(FrameVOILUTSequence=[build_dataset(**stale_window)])
    macros = build_dataset(
        PixelValueTransformationSequence=[build_dataset(**RESCALE)], FrameVOILUTSequence=[build_dataset(**WINDOW)]
    )
    attributes = {**stale_window, "SharedFunctionalGroupsSequence": [stale_macros], functional_group: [macros]}
    np.testing.assert_array_equal(render_image(write_dicom(1000 + 4 * GRAY.astype(np.uint16), **attributes)), GRAY)


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_render_image_parses_decimal_commas_and_reports_other_text(write_dicom):
    attributes = {**RESCALE, "WindowCenter": ["128.00", "7.25"], "WindowWidth": ["256.00", "9.25"]}
    path = write_dicom(1000 + 4 * GRAY.astype(np.uint16), **attributes)
    content = path.read_bytes()
    for number in (b"128.00", b"256.00", b"7.25", b"0.25", b"-250.0"):
        assert content.count(number) == 1
        content = content.replace(number, number.replace(b".", b","))
    path.write_bytes(content)
    np.testing.assert_array_equal(render_image(path), GRAY)
    path.write_bytes(content.replace(b"256,00", b"wide  "))
    with pytest.raises(DataError, match="WindowWidth is 'wide'"):
        load_image(path, 16)


def test_render_image_uses_the_first_valid_window(write_dicom):
    path = write_dicom(GRAY.astype(np.uint16), WindowCenter=[0, 128, 5], WindowWidth=[0, 256, 5])
    np.testing.assert_array_equal(render_image(path), GRAY)


@pytest.mark.parametrize(
    ("dtype", "padding_values", "vr", "declared_limits"),
    [
        ("i2", [-2000], "SS", [-2000]),
        ("i2", [-2000], "US", [63536]),
        ("i2", [-3000, -2500, -2000], "SS", [-3000, -2000]),
        ("u2", [65000, 65535], "US", [65535, 65000]),
    ],
)
@pytest.mark.parametrize("color_space", ["MONOCHROME2", "MONOCHROME1"])
def test_render_image_excludes_padding_from_the_display_range(
    write_dicom, dtype, padding_values, vr, declared_limits, color_space
):
    expected = GRAY.copy()
    expected[:16] = 0
    pixels = 100 + 4 * (255 - expected if color_space == "MONOCHROME1" else expected).astype(dtype)
    pixels[:16] = np.resize(padding_values, (16, 64))
    path = write_dicom(pixels, PhotometricInterpretation=color_space)
    dataset = pydicom.dcmread(path)
    for keyword, limit in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), declared_limits, strict=False):
        dataset.add_new(keyword, vr, limit)
    dataset.save_as(path)
    np.testing.assert_array_equal(render_image(path), expected)


def test_render_image_renders_padding_as_air_with_one_air_pixel(write_dicom):
    pixels = 150 + 4 * GRAY.astype(np.int16)
    pixels[:16], pixels[20, 20] = 0, 0
    expected = render_image(write_dicom(pixels))
    pixels[:16] = -2000
    np.testing.assert_array_equal(render_image(write_dicom(pixels, PixelPaddingValue=-2000)), expected)


@pytest.mark.parametrize(
    ("declared_bits", "used_bits"), [(16, 16), (16, 15), (16, 12), (16, 8), (12, 12), (12, 16), (11, 11)]
)
def test_render_image_scales_a_voi_table_by_its_used_bits(write_dicom, declared_bits, used_bits):
    table = build_table(np.rint(np.linspace(0, 2**used_bits - 1, 256)), 0, declared_bits)
    np.testing.assert_array_equal(render_image(write_dicom(GRAY, 8, VOILUTSequence=table)), GRAY)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(("dtype", "intercept"), [("u2", -1024), ("i2", -1024), ("i2", 40000)])
def test_render_image_signs_the_first_mapped_value_by_the_rescaled_range(write_dicom, syntax, dtype, intercept):
    table = build_table(np.arange(256), intercept, 8, "u1")
    path = write_dicom(GRAY.astype(dtype), 12, syntax, RescaleSlope=1, RescaleIntercept=intercept, VOILUTSequence=table)
    np.testing.assert_array_equal(render_image(path), GRAY)


@pytest.mark.parametrize(
    ("sop_class", "expected"),
    [
        (uid.XRayAngiographicImageStorage, GRAY),
        (uid.XRayRadiofluoroscopicImageStorage, GRAY),
        (uid.ComputedRadiographyImageStorage, GRAY // 2),
    ],
)
def test_render_image_applies_a_modality_table_except_to_xa_and_xrf(write_dicom, sop_class, expected):
    table = build_table(np.arange(256) // 2, 0, 12)
    path = write_dicom(GRAY, 8, SOPClassUID=sop_class, ModalityLUTSequence=table, **WINDOW)
    np.testing.assert_array_equal(render_image(path), expected)


@pytest.mark.parametrize("layout", ["packed", "padded", "segmented"])
def test_render_image_applies_a_palette_with_16_bit_indices_and_8_bit_entries(write_dicom, layout):
    entries = np.repeat([0, 50, 100, 200], 255)
    data = {
        "packed": entries.astype("u1").tobytes(),
        "padded": entries.astype("<u2").tobytes(),
        "segmented": b"".join(bytes([0, 255, *[value] * 255]) for value in (0, 50, 100, 200)),
    }[layout]
    attributes = {"PhotometricInterpretation": "PALETTE COLOR"}
    for channel in ("Red", "Green", "Blue"):
        attributes[f"{channel}PaletteColorLookupTableDescriptor"] = [len(entries), 10, 8]
        attributes[f"{'Segmented' * (layout == 'segmented')}{channel}PaletteColorLookupTableData"] = data
    path = write_dicom(np.array([[0, 300], [600, 5000]], np.uint16), **attributes)
    assert render_image(path)[..., 1].tolist() == [[0, 50], [100, 200]]


@pytest.mark.parametrize(
    ("dtype", "bit_depth", "value"),
    [("u2", 12, 1024), ("u2", 12, 1100), ("u2", 12, 4095), ("u2", 16, 65535), ("i2", 16, 30000), ("i2", 16, -30000)],
)
def test_render_image_ignores_one_outlier_without_a_window(write_dicom, dtype, bit_depth, value):
    pixels = np.rint(GRAY * (1023 / 255)).astype(dtype)
    pixels[0, 0] = value
    actual = render_image(write_dicom(pixels, bit_depth))
    np.testing.assert_allclose(actual.ravel()[1:], GRAY.ravel()[1:], atol=value == 1024)


def render_with_pydicom(dataset):
    """Return pydicom's rendering as floats from 0 to 255."""
    pixels = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = apply_color_lut(pixels, dataset)
        return colors * (255 / np.iinfo(colors.dtype).max)
    if pixels.ndim == 3:
        return pixels * (255 / (2**dataset.BitsStored - 1))
    values, max_stored = apply_modality_lut(pixels, dataset).astype(float), 2**dataset.BitsStored - 1
    if "WindowCenter" in dataset:
        values, (black, white) = apply_windowing(values, dataset), apply_windowing(np.array([-1e12, 1e12]), dataset)
    elif dataset.PixelRepresentation == 0 and 4 * int(np.ptp(pixels)) > max_stored:
        black, white = apply_modality_lut(np.array([0, max_stored]), dataset)
    else:
        black, white = values.min(), values.max()
    gray = 255 * (values - black) / (white - black)
    return 255 - gray if dataset.PhotometricInterpretation == "MONOCHROME1" else gray


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_render_image_matches_pydicom_on_its_test_files():
    matched_count = 0
    for path in sorted((Path(pydicom.__file__).parent / "data/test_files").glob("*.dcm")):
        dataset = pydicom.dcmread(path, force=True)
        if "PixelData" not in dataset or str(dataset.get("NumberOfFrames") or 1) != "1":
            continue
        try:
            expected = render_with_pydicom(dataset)
        except (AttributeError, RuntimeError, ValueError):  # damaged, or pydicom has no decoder for it
            continue
        np.testing.assert_allclose(render_image(path), expected, atol=0.51, err_msg=path.name)
        matched_count += 1
    assert matched_count >= 40
