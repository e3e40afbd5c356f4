import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wardround
from wardround.data.options import DEFAULT_OPTIONS, DataOptions, Purpose
from wardround.data.records import Records
from wardround.data.values import to_object_array
from wardround.errors import DataError
from wardround.study import Columns, Study
from wardround.validation.findings import check_records
from wardround.validation.loading import load_validated_records

PRIVATE = Study(labels=("Normal", "Pneumonia", "Hernia"), image={}, text={})
STUDY = PRIVATE.replace(privacy={"level": "open"})


def get_rows_by_kind(findings, *severities):
    return {problem.kind: list(problem.rows) for problem in findings.problems if problem.severity in severities}


@pytest.fixture
def invalid_table(site):
    site.table.loc[0, "image"] = "gone.png"
    (site.directory / "1.png").write_bytes((site.directory / "1.png").read_bytes()[:90])
    site.blank_image(2)
    site.table.loc[3, "label"], site.table.loc[4, "label"], site.table.loc[5, "split"] = "", "Pnemonia", "later"
    site.duplicate_image(6, 7)
    site.duplicate_image(8, 50)
    site.duplicate_image(10, 12, "tif")
    site.table.loc[13, "patient"] = "id-59"
    site.table.loc[14, "note"], site.table.loc[15, "note"] = "Mr Secret has pneumonia", ""
    site.table.loc[16, "label"], site.table.loc[17, "note"] = "hernia", "x" * 100_001
    site.path.write_text("Chest export\n\n" + site.table.to_csv(index=False))  # so index n is row n + 4
    return site.path


def test_check_reports_all_problems_with_spreadsheet_rows(invalid_table):
    findings = wardround.check(invalid_table, STUDY)
    assert get_rows_by_kind(findings, "error") == {
        "A missing image": [4],
        "An unreadable image": [5],
        "An empty label": [7],
        "A label that is not in the study": [8],
        "An unknown split": [9],
        "The same patient in training and test": [17, 63],
        "A note over the limit of 100,000 characters": [21],
    }
    assert get_rows_by_kind(findings, "warning", "remark") == {
        "A blank image": [6],
        "Duplicate images with conflicting labels": [10, 11],
        "Duplicate images in training and test": [12, 54],
        "Duplicate images": [14, 16],
        "A note that states its label": [18],
        "A missing note": [19],
        "A class too small to learn": [20],
    }
    assert any("'Pnemonia' (perhaps 'Pneumonia'), in row 8" in str(error) for error in findings.errors)


def test_load_validated_records_raises_unless_skip_bad_rows(invalid_table, capsys):
    with pytest.raises(DataError, match=r"(?s)row 4: 'gone.*row 5: .*1\.png.*--skip-bad-rows"):
        load_validated_records(invalid_table, STUDY, DEFAULT_OPTIONS, Purpose.TRAINING)
    findings = load_validated_records(
        invalid_table, STUDY, DataOptions.from_keywords(skip_bad_rows=True), Purpose.TRAINING
    )
    assert set(range(4, 64)) - set(findings.records.rows) == {*range(4, 13), 17, 21}
    stderr = capsys.readouterr().err
    assert "Skipped 10 of 60 rows" in stderr
    assert "Secret" not in stderr


def test_summary_contains_no_note_path_or_id(invalid_table):
    summary = json.dumps(wardround.check(invalid_table, STUDY).summary())
    assert "A missing image in 1 row." in summary
    assert not [
        secret for secret in ("Secret", "id-59", ".png", invalid_table.parent.name, "Pnemonia") if secret in summary
    ]


def test_check_command_fails_only_on_errors_and_does_not_import_torch(site):
    def run_check(*options):
        code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr))\n"
        command = [
            sys.executable,
            "-c",
            code + "from wardround.cli import main; main()",
            "check",
            site.write_csv(),
            *options,
        ]
        return subprocess.run(command, capture_output=True, text=True)

    site.duplicate_image(0, 2)
    warning_result = run_check()
    assert (warning_result.returncode, warning_result.stderr) == (0, "False\n")
    assert "0 errors, 1 warning" in warning_result.stdout
    site.table.loc[:55, "image"] = "gone"
    error_result = run_check("--json", "--text", "")
    assert (error_result.returncode, json.loads(error_result.stdout)["problems"][0]["rows"]) == (1, list(range(2, 58)))


def test_check_reports_nothing_for_a_valid_table(site):
    assert wardround.check(site.write_csv()).problems == []
    assert wardround.check(site.write_csv("note", "split")).problems == []
    assert [problem.kind for problem in wardround.check(site.write_csv("patient")).warnings] == ["No patient id"]


def test_load_validated_records_tolerates_a_few_blank_or_conflicting_images(site):
    site.blank_image(0)
    site.duplicate_image(2, 3)
    findings = load_validated_records(site.write_csv(), STUDY, DEFAULT_OPTIONS, Purpose.TRAINING)
    assert get_rows_by_kind(findings, "warning") == {
        "A blank image": [2],
        "Duplicate images with conflicting labels": [4, 5],
    }
    assert len(findings.records) == 60
    assert (
        len(
            load_validated_records(
                site.write_csv(), STUDY, DataOptions.from_keywords(skip_bad_rows=True), Purpose.TRAINING
            ).records
        )
        == 57
    )


@pytest.mark.parametrize(("color", "severity"), [("black", "error"), ("white", "error"), ("red", "warning")])
def test_check_rejects_many_black_or_white_images(site, color, severity):
    for index in range(5):
        site.blank_image(index, color)
    assert get_rows_by_kind(wardround.check(site.write_csv()), severity) == {"A blank image": [2, 3, 4, 5, 6]}


def test_load_validated_records_rejects_many_conflicting_duplicates(site):
    for index in (0, 2, 4):
        site.duplicate_image(index, index + 1)
    with pytest.raises(DataError, match="conflicting labels in 6 rows"):
        load_validated_records(site.write_csv(), STUDY, DEFAULT_OPTIONS, Purpose.TRAINING)


@pytest.mark.parametrize("same_file", [False, True])
@pytest.mark.parametrize("added_index", [50, 51, 41], ids=["in test", "in test with another label", "another label"])
def test_private_training_set_is_independent_of_other_patients(site, added_index, same_file):
    for index in (*range(2, 20, 2), added_index):  # the archive's placeholder for missing images
        site.duplicate_image(0, index)
        if same_file:
            site.table.loc[index, "image"] = "0.png"

    def get_other_training_patients():
        records = load_validated_records(
            site.write_csv(), PRIVATE, DataOptions.from_keywords(skip_bad_rows=True), Purpose.TRAINING
        ).records
        return set(records.patients[~records.held_out]) - {f"id-{added_index}"}

    with_added_patient = get_other_training_patients()
    site.table = site.table.drop(added_index)
    assert (
        with_added_patient
        == get_other_training_patients()
        == {f"id-{number}" for number in range(48) if number != added_index}
    )


def test_private_test_set_excludes_patients_with_a_training_duplicate(site):
    site.duplicate_image(0, 50)
    site.table.loc[51, "patient"] = "id-50"
    assert set(range(2, 62)) - set(
        load_validated_records(site.write_csv(), PRIVATE, DEFAULT_OPTIONS, Purpose.TRAINING).records.rows
    ) == {52, 53}


def test_private_skipping_drops_only_within_patient_conflicts(site, capsys):
    for index in (0, 2, 4):
        site.duplicate_image(index, index + 1)
    site.table.loc[1, "patient"] = "id-0"
    assert set(range(2, 62)) - set(
        load_validated_records(
            site.write_csv(), PRIVATE, DataOptions.from_keywords(skip_bad_rows=True), Purpose.TRAINING
        ).records.rows
    ) == {
        2,
        3,
    }
    assert "leaves in the copies of different patients" in capsys.readouterr().err


def test_training_set_excludes_duplicates_of_test_images(site):
    site.duplicate_image(50, 0)
    assert load_validated_records(
        site.write_csv(), None, DEFAULT_OPTIONS, Purpose.TRAINING
    ).records.rows.tolist() == list(range(3, 62))
    for index in range(2, 30, 2):
        site.duplicate_image(index + 30, index)
    records = load_validated_records(
        site.write_csv("split"), STUDY.replace(hold_out=0.5), DEFAULT_OPTIONS, Purpose.TRAINING
    ).records
    is_held_out = dict(zip(records.rows - 2, records.held_out, strict=True))
    assert len(records) < 60
    assert all(
        is_held_out[row_index] == is_held_out[row_index + 30]
        for row_index in range(2, 30, 2)
        if {row_index, row_index + 30} <= is_held_out.keys()
    )


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=30, max_size=30), st.integers(0, 9))
def test_compute_test_mask_separates_no_patient_or_duplicate(pairs, seed):
    images, patients = np.array([*pairs, *((number, number) for number in range(50, 70))]).T
    records = Records(
        source="",
        columns=Columns(patient="id"),
        rows=np.arange(50),
        patients=to_object_array(map(str, patients)),
        notes=to_object_array([""] * 50),
        images=to_object_array(np.array([[image, 255]], np.uint8) for image in images),
        labels=to_object_array(str(image % 2) for image in images),
    )
    test = check_records(records, None, []).compute_test_mask(seed)
    assert 0 < test.sum() < 50
    assert not set(images[test]) & set(images[~test])
    assert not set(patients[test]) & set(patients[~test])


def test_prediction_marks_the_kept_input_rows(invalid_table):
    findings = load_validated_records(
        invalid_table, STUDY, DataOptions.from_keywords(skip_bad_rows=True), Purpose.PREDICTION
    )
    assert np.flatnonzero(~findings.kept).tolist() == [0, 1, 2, 17]
    assert len(findings.records) == 56


def test_explanation_reads_optional_labels_and_patients(site):
    site.table.loc[0, "label"] = ""
    assert load_validated_records(site.write_csv(), STUDY, DEFAULT_OPTIONS, Purpose.EXPLANATION).records.labels[
        :2
    ].tolist() == ["", "Normal"]
    records = load_validated_records(site.write_csv("label"), STUDY, DEFAULT_OPTIONS, Purpose.EXPLANATION).records
    assert (records.labels, records.patients[0]) == (None, "id-0")


def test_load_validated_records_raises_if_every_row_is_skipped(site):
    site.table["label"] = "?"
    with pytest.raises(DataError, match="not in the study in 60 rows"):
        load_validated_records(site.write_csv(), STUDY, DataOptions.from_keywords(skip_bad_rows=True), Purpose.TRAINING)


def test_check_names_files_for_a_directory(site, tmp_path):
    for name in ("set/ill/a.png", "set/well/b.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes((tmp_path / "0.png").read_bytes())
    assert "'set/ill/a.png', 'set/well/b.png': 'ill', 'well'" in str(wardround.check(tmp_path / "set"))


def test_check_validates_each_label_of_a_multi_label_cell(site):
    site.table.loc[0, "label"], site.table.loc[1, "label"] = "Hernia | pneumonia", "Normal|Mass"
    site.table.loc[2, "label"] = "Pneumonia|Hernia"
    site.duplicate_image(0, 2)
    findings = wardround.check(site.write_csv(), STUDY.replace(multi_label=True))
    assert get_rows_by_kind(findings, "error") == {"A label that is not in the study": [3]}
    assert get_rows_by_kind(findings, "warning") == {"Duplicate images": [2, 4], "A class too small to learn": [2, 4]}
    assert "multi_label = true" in str(wardround.check(site.path, STUDY).errors[-1])


@pytest.mark.parametrize("name", ["blood28.npz", "derma28.npz", "retinamnist.npz"])
@pytest.mark.slow
def test_load_validated_records_accepts_published_archives(shared_data, name):
    findings = load_validated_records(shared_data / name, None, DEFAULT_OPTIONS, Purpose.TRAINING)
    assert len(findings.records) > 0.999 * findings.rows


def test_evaluation_skips_training_checks(site):
    site.table.loc[0, ["label", "note"]] = "Hernia", "a hernia"
    scored, trained = (
        load_validated_records(site.write_csv(), STUDY, DEFAULT_OPTIONS, Purpose.EVALUATION),
        load_validated_records(site.write_csv(), STUDY, DEFAULT_OPTIONS, Purpose.TRAINING),
    )
    assert (list(get_rows_by_kind(scored, "warning")), scored.notes) == (["A note that states its label"], None)
    assert "A class too small to learn" in get_rows_by_kind(trained, "warning")
    assert trained.notes
