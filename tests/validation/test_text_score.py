import numpy as np
import pandas as pd
import pytest

import wardround
from wardround.encoders import text_inference as text
from wardround.study import Study
from wardround.validation import text_score

LABELS = ("Normal", "Pneumonia")


def create_table(row_count=200):
    """Symptoms are drawn independently of the label. Every pneumonia note ends by naming it."""
    rng = np.random.default_rng(0)
    symptoms = [" ".join(rng.choice(["cough", "fever", "pain", "tired", "smoker"], 3)) for _ in range(row_count)]
    labels = np.resize(LABELS, row_count)
    notes = [
        f"{words}." + " Pneumonia." * (label == "Pneumonia")
        for words, label in zip(symptoms, labels.tolist(), strict=True)
    ]
    return pd.DataFrame({"label": labels, "note": notes, "patient": range(row_count)})


@pytest.fixture
def study(tiny_encoders):
    return Study(format=2, labels=LABELS, text={"encoder": tiny_encoders["text_encoder"]}, privacy={"level": "open"})


@pytest.fixture
def encoded_notes(monkeypatch, tmp_path):
    """Every note that reaches the encoder, starting from an empty cache."""
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
    recorded_notes, encode_notes = [], text.encode_notes

    def record_and_encode(notes, *arguments):
        recorded_notes.extend(notes)
        return encode_notes(notes, *arguments)

    monkeypatch.setattr(text, "encode_notes", record_and_encode)
    return recorded_notes


@pytest.mark.parametrize(("study_format", "expected_accuracy", "tolerance"), [(1, 1.0, 0.01), (2, 0.5, 0.12)])
@pytest.mark.slow
def test_check_agrees_with_the_trained_model(study, home, study_format, expected_accuracy, tolerance):
    """Format 1 leaves "fever. ." in every pneumonia note, and the model reads that."""
    table, study = create_table(400), study.replace(format=study_format)
    [run] = wardround.simulate(table, study=study, sites=1, compare=False, calibrate=False)["runs"]
    score = wardround.check(table, study).notes
    assert (score.text_only, score.uses_encoder) == (1, True)
    assert run["accuracy"] == pytest.approx(expected_accuracy, abs=tolerance)
    assert score.text_only_masked == pytest.approx(expected_accuracy, abs=tolerance)


@pytest.mark.slow
def test_check_finds_a_signal_that_only_the_encoder_reads(study):
    """Each note is a different word, so hashed words do not generalize. The encoder sees the shared letters."""
    table = create_table()
    table["note"] = [f"{('aaaaaa', 'zzzzzz')[index % 2]}{index}" for index in range(len(table))]
    assert wardround.check(table).notes.text_only_masked < 0.65
    assert wardround.check(table, study).notes.text_only_masked > 0.95


@pytest.mark.slow
def test_check_bounds_the_encoded_characters(study, encoded_notes, monkeypatch):
    monkeypatch.setattr(text_score, "MAX_ENCODED_CHARACTERS", 4000)
    monkeypatch.setattr(text_score, "MAX_EXCERPT_CHARACTERS", 100)
    table = create_table()
    table["note"] = [f"{index} {'seen today ' * 50}{note}" for index, note in enumerate(table["note"])]
    assert wardround.check(table, study).notes.notes == 40
    assert sum(map(len, encoded_notes)) < 2 * 4200


@pytest.mark.slow
def test_contribute_encodes_each_masked_note_once(study, encoded_notes, home, tmp_path):
    table = create_table()
    wardround.contribute(table, study, "ash", tmp_path / "update", yes=True)
    expected_notes = {note.partition(".")[0] for note in table["note"]}
    assert sorted(note for note in encoded_notes if "Cough and fever" not in note) == sorted(expected_notes)
