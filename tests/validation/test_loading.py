"""How `Purpose` and `DataOptions` select the checks."""

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

import wardround
from wardround.data.options import DEFAULT_OPTIONS, DataOptions, Purpose
from wardround.data.patients import SPLIT_PATIENT
from wardround.errors import DataError
from wardround.study import Columns, Study
from wardround.validation.loading import load_validated_records
from wardround.validation.release import NO_PATIENT_ID

STUDY = Study(labels=("a", "b"), image={})
SKIP_BAD_ROWS = DataOptions(skip_bad_rows=True)
RELEASES = [Purpose.RELEASE, Purpose.EVALUATION_RELEASE]


def write_images(directory, *names):
    """Write distinct images. A DICOM file's PatientID is its name up to the first underscore."""
    for name in names:
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (8, 8), np.uint8)
        if path.suffix == ".dcm":
            dataset = pydicom.Dataset()
            dataset.SOPClassUID, dataset.PatientID = pydicom.uid.SecondaryCaptureImageStorage, name.partition("_")[0]
            dataset.set_pixel_data(pixels, "MONOCHROME2", 8)
            dataset.save_as(path, enforce_file_format=True)
        else:
            Image.fromarray(pixels).save(path)


def write_csv(directory, images, **columns):
    pd.DataFrame({"image": images, "label": "a", **columns}).to_csv(directory / "table.csv", index=False)
    return directory / "table.csv"


@pytest.mark.parametrize("purpose", RELEASES)
@pytest.mark.parametrize("suffix", ["dcm", "png"])
def test_release_rejects_a_hinted_column_that_divides_a_patient(tmp_path, purpose, suffix):
    names = [f"{name}.{suffix}" for name in ("1_left", "1_right", "2_left")]
    write_images(tmp_path, *names)
    study = STUDY.replace(columns=Columns(patient="accession"))
    table = write_csv(tmp_path, names, accession=["x", "y", "z"])
    with pytest.raises(DataError, match=f"(?s){SPLIT_PATIENT} in 2 rows.*--patient"):
        load_validated_records(table, study, SKIP_BAD_ROWS, purpose)
    assert len(load_validated_records(table, study, DEFAULT_OPTIONS, Purpose.TRAINING).records) == 3
    assert len(load_validated_records(table, study, DataOptions(study.columns), purpose).records) == 3
    table = write_csv(tmp_path, names, accession=["x", "x", "z"])
    assert load_validated_records(table, study, DEFAULT_OPTIONS, purpose).records.patients.tolist() == ["x", "x", "z"]


@pytest.mark.parametrize("purpose", RELEASES)
def test_release_skips_a_missing_image_but_not_an_ambiguous_one(tmp_path, purpose):
    write_images(tmp_path, "part1/0.png", "part1/1.png")
    table = write_csv(tmp_path, ["0.png", "1.png", "missing.png"], patient=["p", "q", "r"])
    assert load_validated_records(table, STUDY, SKIP_BAD_ROWS, purpose).records.patients.tolist() == ["p", "q"]
    write_images(tmp_path, "part2/1.png")
    assert load_validated_records(table, STUDY, SKIP_BAD_ROWS, Purpose.TRAINING).records.patients.tolist() == ["p"]
    with pytest.raises(DataError, match=r"row 3: '1\.png' could be"):
        load_validated_records(table, STUDY, SKIP_BAD_ROWS, purpose)


def test_image_column_as_patient_does_not_identify_unparsed_paths(tmp_path):
    names = ["p10000032/a.png", "p10000032/b.png", "patient01/a.png", "eyes/7_left.png", "0a-1.png"]
    write_images(tmp_path, *names)
    findings = wardround.check(write_csv(tmp_path, names), STUDY, patient="image")
    assert [(error.kind, error.rows) for error in findings.errors] == [(NO_PATIENT_ID, [2, 3])]


def test_drafting_decodes_images_only_with_skip_bad_rows(tmp_path):
    write_images(tmp_path, "0.png")
    (tmp_path / "1.png").write_text("not an image")
    table = write_csv(tmp_path, ["0.png", "1.png"])
    assert load_validated_records(table, None, DEFAULT_OPTIONS, Purpose.DRAFTING).records.rows.tolist() == [2, 3]
    assert load_validated_records(table, None, SKIP_BAD_ROWS, Purpose.DRAFTING).records.rows.tolist() == [2]


def test_prediction_without_a_study_reads_only_images(tmp_path):
    write_images(tmp_path, "0.png")
    table = write_csv(tmp_path, ["0.png", "missing.png"], note="cough")
    findings = load_validated_records(table, None, SKIP_BAD_ROWS, Purpose.PREDICTION)
    assert (findings.records.labels, findings.records.notes.tolist()) == (None, [""])
    assert (findings.input_records.rows.tolist(), findings.kept.tolist()) == ([2, 3], [True, False])
