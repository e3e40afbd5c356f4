from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from pydicom import Dataset, FileMetaDataset, uid

import wardround
from wardround.data.images import load_image, read_longest_side
from wardround.errors import DataError

GRAY = np.random.default_rng(0).integers(20, 230, (32, 32), dtype=np.uint8)
DEEP = np.rint(GRAY * (4095 / 255)).astype(np.uint16)


@pytest.fixture
def write_dicom(tmp_path):
    def write_dicom(pixels, photometric="MONOCHROME2", bits=12, syntax=None, **tags):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
        dataset.set_pixel_data(pixels, photometric, bits)
        dataset.update(tags)
        if syntax:
            dataset.compress(syntax)
        dataset.save_as(tmp_path / "IM1", enforce_file_format=True)
        return tmp_path / "IM1"

    return write_dicom


def render_gray(path):
    return load_image(path, read_longest_side(path))[..., 0]


@pytest.mark.parametrize("syntax", [None, uid.RLELossless, uid.JPEG2000Lossless])
def test_load_image_inverts_monochrome1(write_dicom, syntax):
    np.testing.assert_array_equal(render_gray(write_dicom(DEEP, syntax=syntax)), GRAY)
    inverse = write_dicom(4095 - DEEP, "MONOCHROME1", syntax=syntax, PresentationLUTShape="INVERSE")
    np.testing.assert_array_equal(render_gray(inverse), GRAY)


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless"])
def test_load_image_decodes_lossless_jpeg(write_dicom, tmp_path, syntax):
    gdcm = pytest.importorskip("gdcm", reason="python-gdcm, the encoder, has no build for Python 3.15")
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(write_dicom(DEEP)))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(tmp_path / "packed.dcm"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    np.testing.assert_array_equal(render_gray(tmp_path / "packed.dcm"), GRAY)


def test_load_image_applies_rescale_then_window_then_inversion(write_dicom):
    stored_values = np.array([[-5, 500], [520, 2000]], np.int16)  # -1010, 0, 40 and 3000 once rescaled
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": [50.5, 0], "WindowWidth": [201, 10]}
    assert render_gray(write_dicom(stored_values, bits=16, **tags)).tolist() == [[0, 64], [115, 255]]
    assert render_gray(write_dicom(stored_values, "MONOCHROME1", 16, **tags)).tolist() == [[255, 191], [140, 0]]


def test_load_image_applies_a_sigmoid_window(write_dicom):
    path = write_dicom(
        np.array([[0, 75], [125, 4095]], np.uint16), WindowCenter=100, WindowWidth=100, VOILUTFunction="SIGMOID"
    )
    assert render_gray(path).tolist() == [[5, 69], [186, 255]]


def test_load_image_applies_a_long_8_bit_voi_table(write_dicom):
    voi = Dataset()
    voi.add_new("LUTDescriptor", "US", [1000, 100, 8])
    voi.add_new("LUTData", "OW", (np.arange(1000) // 4).astype("<u2").tobytes())
    path = write_dicom(
        np.array([[0, 140], [900, 4000]], np.uint16), VOILUTSequence=[voi], WindowCenter=1, WindowWidth=2
    )
    assert render_gray(path).tolist() == [[0, 10], [200, 249]]


def test_load_image_stretches_unused_bits_without_a_window(write_dicom):
    assert render_gray(write_dicom(np.array([[100, 300], [500, 1100]], np.uint16), bits=16)).tolist() == [
        [0, 51],
        [102, 255],
    ]
    assert not render_gray(write_dicom(np.full((2, 2), 7, np.uint16), bits=16)).any()


def test_load_image_converts_rgb_and_ybr(write_dicom):
    color = np.dstack([GRAY, GRAY.T, 255 - GRAY])
    np.testing.assert_array_equal(load_image(write_dicom(color, "RGB", 8), 32), color)
    red = np.full((2, 2, 3), (76, 85, 255), np.uint8)
    np.testing.assert_allclose(load_image(write_dicom(red, "YBR_FULL", 8), 2)[0, 0], [255, 0, 0], atol=1)


def test_load_image_applies_a_palette(write_dicom):
    tags = {}
    for name, entries in (("Red", [0, 65535]), ("Green", [65535, 0]), ("Blue", [0, 13107])):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [2, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = np.array(entries, "<u2").tobytes()
    path = write_dicom(np.eye(2, dtype=np.uint8), "PALETTE COLOR", 8, **tags)
    assert load_image(path, 2)[0].tolist() == [[255, 0, 51], [0, 255, 0]]


@pytest.mark.parametrize("name", ["a.dcm", "IM0001"])
def test_load_image_reads_dicom_without_a_preamble(tmp_path, name):
    dataset = Dataset()
    dataset.set_pixel_data(GRAY, "MONOCHROME2", 8)
    del dataset.file_meta
    dataset.save_as(tmp_path / name, implicit_vr=True)
    np.testing.assert_array_equal(render_gray(tmp_path / name), GRAY)


def test_load_image_rejects_multiframe_oversized_and_truncated_dicom(write_dicom):
    with pytest.raises(DataError, match=r"3 frames.*not supported"):
        load_image(write_dicom(np.stack([DEEP] * 3)), 16)
    with pytest.raises(DataError, match="million pixels"):
        load_image(write_dicom(DEEP, Rows=60_000, Columns=60_000), 16)
    path = write_dicom(DEEP)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(DataError, match="IM1 cannot be read"):
        load_image(path, 16)


@pytest.mark.slow
def test_load_image_renders_real_radiographs_from_several_threads(shared_data):
    paths = sorted((shared_data / "dicom").glob("chest*"))
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda path: load_image(path, 64), paths * 2))
    np.testing.assert_array_equal(images[:2], images[2:])
    for image in images:
        assert image[20:45, 30:34].mean() > image[15:35, 14:22].mean() + 40


def test_check_reports_a_blank_dicom_image(write_dicom):
    table = pd.DataFrame({"image": [write_dicom(DEEP * 0, syntax=uid.RLELossless)], "label": "x"})
    assert "A blank image" in [problem.kind for problem in wardround.check(table).warnings]


@pytest.mark.slow
def test_contribute_output_is_independent_of_dicom_header_fields(write_dicom, tmp_path, tiny_encoders, home):
    def contribute_bytes(name, **header):
        # PatientID groups the records, so both tables have one patient per file.
        files = [
            write_dicom(np.roll(DEEP, shift), PatientID=f"{name}{shift}", **header).rename(tmp_path / f"{name}-{shift}")
            for shift in range(6)
        ]
        table, study = pd.DataFrame({"image": files, "label": list("xyxyxy")}), tmp_path / "study.toml"
        if not study.exists():
            encoder = tiny_encoders["image_encoder"]
            wardround.init(table, study, privacy="open", image_encoder=encoder, image_size=32, yes=True)
        update = wardround.contribute(table, study, "north", tmp_path / f"{name}.update", yes=True)
        return study.read_bytes() + update.read_bytes()

    identified = contribute_bytes("Secret", PatientName="Secret^Name", PatientBirthDate="19500101")
    assert b"Secret" not in identified
    assert identified == contribute_bytes("b")
