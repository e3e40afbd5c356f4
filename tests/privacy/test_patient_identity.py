"""Patient identification, pinned columns and validation before a release."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

import wardround
from tests.support.federation import THREE_SITES, evaluate_site, export_counts
from wardround.data.options import DataOptions
from wardround.data.patient_ids import canonicalize_patient_id
from wardround.data.reader import read_records, read_study_records
from wardround.errors import DataError, PrivacyError
from wardround.privacy.record_digests import RecordDigestSet
from wardround.seeds import derive_seed
from wardround.study import Columns, format_fingerprint
from wardround.validation.release import NO_PATIENT_ID, SHARED_IMAGE


def write_table(directory, names, **columns):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 255, (8, 8), dtype=np.uint8)
        if name.endswith(".dcm"):
            dataset = pydicom.Dataset()
            dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
            dataset.set_pixel_data(pixels, "MONOCHROME2", 8)
            dataset.PatientID = name.rpartition("/")[2].partition("-")[0]
            dataset.save_as(directory / name, enforce_file_format=True)
        else:
            Image.fromarray(pixels).save(directory / name)
    pd.DataFrame({"image": names, "label": "a"} | columns).to_csv(directory / "records.csv", index=False)
    return directory / "records.csv"


def get_groups(records):
    return pd.factorize(records.patients)[0].tolist()


def get_severities(findings, kind):
    return [problem.severity for problem in findings.problems if problem.kind == kind]


def enroll_all(parties, **options):
    cards = [parties.enroll(name, **(options if name == "ash" else {})) for name in parties.names]
    wardround.roster(cards, parties.study)


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("007", "7"),
        ("7.0", "7"),
        ("000", "0"),
        (" P1 ", "p1"),
        ("Ｐ１", "p1"),
        ("P007", "p007"),
        ("7.10", "7.10"),
        ("N/A", ""),
    ],
)
def test_canonicalize_patient_id_normalizes_spelling(spelling, expected):
    assert canonicalize_patient_id(spelling) == expected


def test_contains_patients_matches_format_1_ids_reformatted_by_a_spreadsheet():
    digests = RecordDigestSet.create(patients=["007", "P12", "33.0"])
    assert digests.contains_patients(["7", "p12", "33", "70", "p1"]).tolist() == [True, True, True, False, False]


def test_check_rejects_rounded_ids(tmp_path):
    table = write_table(tmp_path, ["0.png", "1.png", "2.png"], patient=["7.31001E+11", "7,31001E+11", "12E3"])
    assert [(error.kind, error.rows) for error in wardround.check(table).errors] == [("A rounded patient id", [2, 3])]


def test_read_records_uses_dicom_patient_id_without_a_column(tmp_path):
    table = write_table(tmp_path, ["a/007-1.dcm", "b/7-2.dcm", "a/8-1.dcm", "a/-1.dcm"])
    records = read_records(table, problems=[])
    assert (get_groups(records), records.identified.tolist()) == ([0, 0, 1, 2], [True, True, True, False])
    table.unlink()
    assert sorted(read_records(tmp_path).patients) == ["(a/-1.dcm)", "7", "7", "8"]


def test_check_rejects_a_constant_dicom_patient_id(tmp_path):
    table = write_table(tmp_path, [f"1-{index}.dcm" for index in range(21)])
    assert [error.kind for error in wardround.check(table).errors] == ["A constant PatientID"]


def test_read_records_parses_eyepacs_names_per_row(tmp_path):
    records = read_records(write_table(tmp_path, ["1_left.png", "1_right.png", "repeat.png", "2_left.png"]))
    assert (get_groups(records), records.identified.tolist()) == ([0, 0, 1, 2], [True, True, False, True])


@pytest.mark.parametrize("column", ["lesion_id", "image"])
def test_read_records_identifies_patients_by_lesion_or_directory_only_when_named(tmp_path, column):
    names = ["patient1/a.png", "patient1/b.png", "patient2/a.png"]
    table = write_table(tmp_path, names, **({"lesion_id": ["x", "x", "y"]} if column == "lesion_id" else {}))
    for columns, expected in [(Columns(), False), (Columns(patient=column), True)]:
        records = read_records(table, DataOptions(columns), hints=Columns(patient=column))
        assert (get_groups(records), records.identified.tolist()) == ([0, 0, 1], [expected] * 3)
    assert get_severities(wardround.check(table), NO_PATIENT_ID) == ["warning"]


def test_read_study_records_hold_out_depends_on_id_spelling_only_in_format_1(tmp_path):
    ids = [f"{number:03d}" for number in range(40)]
    table = pd.read_csv(write_table(tmp_path, [f"{patient_id}.png" for patient_id in ids], patient=ids), dtype=str)
    resaved = table.assign(patient=table["patient"].astype(int))

    def get_mask(data, study_format):
        study = wardround.Study(format=study_format, labels=("a", "b"), image={}, hold_out=0.5)
        return read_study_records(data, study, DataOptions(image_root=tmp_path)).held_out.tolist()

    assert get_mask(table, 1) == [derive_seed(0, "kept back", patient_id) < 2**62 for patient_id in ids]
    assert get_mask(table, 2) == get_mask(resaved, 2) != get_mask(table, 1)
    both_spellings = get_mask(pd.concat([table, resaved.assign(label="b")]), 1)
    assert both_spellings == 2 * (np.array(get_mask(table, 1)) & get_mask(resaved, 1)).tolist()


@pytest.mark.parametrize("blank_count", [1, None])
def test_enroll_private_requires_ids_or_one_row_per_patient(consortium, blank_count):
    parties = consortium("private", THREE_SITES, enroll=False)
    table = parties.tables["ash"].drop_duplicates("patient").reset_index(drop=True)
    parties.tables["ash"] = table.drop(columns="patient") if blank_count is None else table.replace({"p0": ""})
    assert get_severities(wardround.check(parties.tables["ash"], parties.study), NO_PATIENT_ID) == ["error"]
    with pytest.raises(DataError, match="--one-row-per-patient"):
        parties.enroll("ash", skip_bad_rows=True)
    assert not wardround.ledger(home=parties.homes / "ash")["sites"]
    enroll_all(parties, one_row_per_patient=True)
    parties.run_all_rounds()
    assert export_counts(parties, "ash").is_file()


def test_enroll_ignores_one_row_per_patient_in_study_hints(consortium):
    parties = consortium("private", THREE_SITES, enroll=False)
    parties.study.write_text(parties.study.read_text().replace("[columns]", "[columns]\none_row_per_patient = true"))
    parties.tables["ash"] = parties.tables["ash"].drop(columns="patient")
    with pytest.raises(DataError, match="--one-row-per-patient"):
        parties.enroll("ash")


def test_enrolment_pins_the_columns_for_every_later_command(consortium, capsys, monkeypatch):
    parties = consortium("private", THREE_SITES, enroll=False)
    hints = parties.study.read_text()
    parties.study.write_text(hints.replace('patient = "patient"', 'patient = "pid"'))
    parties.tables["ash"] = table = (
        parties.tables["ash"].rename(columns={"patient": "pid"}).assign(visit=lambda t: t.index)
    )
    enroll_all(parties, text="")
    parties.study.write_text(parties.study.read_text().replace('patient = "pid"', 'patient = "visit"'))
    capsys.readouterr()
    training, held_out = (table[table["split"] == split] for split in ("train", "test"))
    parties.contribute("ash")
    assert f"{len(training)} records of {training['pid'].nunique()} patients, 0 with a note" in capsys.readouterr().err
    model = parties.run_all_rounds()
    export_counts(parties, "ash")
    assert f"{len(held_out)} records of {held_out['pid'].nunique()} patients, 0 with a note" in capsys.readouterr().err
    with pytest.raises(DataError, match="'pid'"):
        export_counts(parties, "ash", held_out.drop(columns="pid"), suffix="again")

    assert model.load_dataset(table).get_presence("text").any()
    monkeypatch.setenv("WARDROUND_HOME", str(parties.homes / "ash"))
    assert not model.load_dataset(table).get_presence("text").any()
    assert model.load_dataset(table, text="note").get_presence("text").any()
    adapted = [wardround.adapt(model, table, **options)[0] for options in ({}, {"text": "", "patient": "pid"})]
    assert adapted[0].checksum == adapted[1].checksum


def test_resaved_ids_of_training_patients_are_not_evaluated(consortium):
    parties = consortium("private", THREE_SITES, enroll=False)
    table = parties.tables["ash"]
    parties.tables["ash"] = table.assign(patient=table["patient"].str[1:].str.zfill(5))
    enroll_all(parties)
    parties.run_all_rounds()
    overlapping_table = (
        table[table["split"] == "train"].iloc[:5].assign(patient=lambda t: t["patient"].str[1:], split="test")
    )
    overlapping_table["image"] = parties.tables["birch"]["image"].iloc[:5].to_numpy()
    assert evaluate_site(
        parties, "ash", pd.concat([overlapping_table, parties.tables["ash"][table["split"] == "test"]])
    ).scores == (evaluate_site(parties, "ash").scores)


def test_image_shared_across_the_split_is_refused_and_not_skipped(consortium, tmp_path):
    parties = consortium("private", THREE_SITES, enroll=False)
    table = parties.tables["ash"]
    training_row = table[table["split"] == "train"].iloc[:1]
    copy = training_row.assign(
        image=str(shutil.copy(training_row["image"].item(), tmp_path)), patient="x", split="test"
    )
    parties.tables["ash"] = pd.concat([table, copy])
    assert get_severities(wardround.check(parties.tables["ash"], parties.study), SHARED_IMAGE) == ["error"]
    with pytest.raises(DataError, match=SHARED_IMAGE):
        parties.enroll("ash", skip_bad_rows=True)

    parties.tables["ash"] = table
    enroll_all(parties)
    parties.run_all_rounds()
    with pytest.raises(PrivacyError, match="another patient id had in training"):
        export_counts(parties, "ash", pd.concat([table[table["split"] == "test"], copy]))


def test_weights_that_overflow_do_not_stop_the_export(consortium, tmp_path):
    parties = consortium("private", THREE_SITES)
    saved = parties.run_all_rounds().serialize()
    infinite_tensors = {
        name: np.full_like(value, np.inf) for name, value in saved.tensors.items() if name.endswith("weights")
    }
    assert infinite_tensors
    (parties.directory / "overflowing").mkdir()
    replace(saved, tensors=saved.tensors | infinite_tensors).write(
        parties.directory / "overflowing" / "model.safetensors"
    )
    with np.errstate(all="ignore"):
        assert export_counts(parties, "ash", model="overflowing", report=tmp_path / "own.html").is_file()


def test_first_update_requires_the_fingerprint_of_another_site(consortium, monkeypatch, capsys):
    parties = consortium("private", THREE_SITES)
    expected = format_fingerprint(wardround.Study.load(parties.study).fingerprint)
    capsys.readouterr()
    for reply, message in [("y", "Not approved"), ("", "Not approved"), (expected[::-1], "differs")]:
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{reply}\n"))
        with pytest.raises(PrivacyError, match=message):
            parties.contribute("ash", yes=False)
    assert expected not in capsys.readouterr().err
    monkeypatch.setattr("sys.stdin", io.StringIO(expected.upper().replace("-", " ") + "\n"))
    assert parties.contribute("ash", yes=False).is_file()
