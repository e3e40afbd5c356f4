import numpy as np
import pandas as pd
import pytest

import wardround
from wardround.study import Study
from wardround.synthetic.hospitals import write_hospitals
from wardround.validation.notes import LABEL_IN_NOTE, LEAKING_WORD


def create_table(pneumonia_suffix, normal_suffix, count=200):
    rng = np.random.default_rng(0)
    filler = [" ".join(rng.choice(["cough", "fever", "pain", "tired", "smoker"], 3)) for _ in range(count)]
    notes = [
        f"{words}. {(pneumonia_suffix, normal_suffix, normal_suffix, normal_suffix)[number % 4]}"
        for number, words in enumerate(filler)
    ]
    labels = ["Pneumonia", "Normal", "Normal", "Normal"] * (count // 4)
    return pd.DataFrame({"label": labels, "note": notes, "patient": range(count)})


def test_check_quotes_and_scores_a_stated_label():
    findings = wardround.check(create_table("PNEUMONIA", ""))
    [problem] = findings.problems
    assert (problem.kind, problem.rows) == (LABEL_IN_NOTE, list(range(1, 201, 4)))
    assert any(line.startswith("row 1 (Pneumonia)") and line.endswith("PNEUMONIA'") for line in problem.details)
    assert (findings.notes.text_only, findings.notes.majority) == (1, 0.75)
    assert findings.notes.text_only_masked < 0.78


@pytest.mark.slow
def test_check_warns_that_masking_is_off(tiny_encoders):
    study = Study(labels=("Normal", "Pneumonia"), text={"encoder": tiny_encoders["text_encoder"], "mask": False})
    assert "mask = true" in wardround.check(create_table("pneumonia", ""), study).warnings[0].remedy


@pytest.mark.slow
def test_check_suggests_a_leaking_word_as_a_synonym(tiny_encoders):
    table = create_table("Lungenentzündung", "")
    [problem] = wardround.check(table).problems
    assert problem.kind == LEAKING_WORD
    assert 'synonyms = { "Pneumonia" = ["lungenentzündung"] }' in problem.remedy
    text = {"encoder": tiny_encoders["text_encoder"], "synonyms": {"Pneumonia": ["lungenentzündung"]}}
    study = Study(format=2, labels=("Normal", "Pneumonia"), text=text)
    findings = wardround.check(table, study)
    assert [problem.kind for problem in findings.problems] == [LABEL_IN_NOTE]
    assert findings.notes.text_only_masked < 0.78


def test_check_counts_a_repeated_note_once_per_patient():
    table = pd.DataFrame(
        [(str(n % 2), f"word{n}", f"p{n}") for n in range(40)] * 30, columns=["label", "note", "patient"]
    )
    findings = wardround.check(table)
    assert findings.problems == []
    assert findings.notes.text_only <= 0.5


@pytest.mark.parametrize("notes", [["?"] * 12, ["a"] + [""] * 11, [""] * 12, ["pneumonia"] * 12])
def test_check_accepts_degenerate_notes(notes):
    assert wardround.check(pd.DataFrame({"label": ["Pneumonia"] * 11 + ["Normal"], "note": notes})).errors == []


@pytest.mark.slow
def test_check_finds_labels_in_real_case_reports(shared_data):
    findings = wardround.check(shared_data / "covid-notes/records.csv")
    [label_warning] = [problem for problem in findings.warnings if problem.kind == LABEL_IN_NOTE]
    table = pd.read_csv(shared_data / "covid-notes/records.csv", keep_default_na=False)
    is_explicit = table["clinical_notes"].str.contains("COVID-19") & (table["label"] == "COVID-19")
    assert set(table.index[is_explicit] + 2) <= set(label_warning.rows) != set()


@pytest.mark.parametrize("column", ["note_a", "note_b", "note_c"])
@pytest.mark.slow
def test_check_accepts_notes_of_signs_and_symptoms(shared_data, column):
    assert wardround.check(shared_data / "chest5/notes.csv", text=column).problems == []


def test_check_accepts_the_demo_hospitals(tmp_path):
    for table in write_hospitals(tmp_path, 600, 0, 32).sites.values():
        findings = wardround.check(table)
        assert findings.errors + findings.warnings == []
