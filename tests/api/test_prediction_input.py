"""Every way of predicting validates its input in the same way."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wardround
from wardround import ConfigurationError, DataError, Model

ENTRY_POINTS = {
    "predict": wardround.predict,
    "Model.predict": Model.predict,
    "Model.predict_proba": Model.predict_proba,
    "explain": lambda model, data, **columns: wardround.explain(model, data, rows=1, similar=0, **columns),
}
for_each_entry_point = pytest.mark.parametrize("entry_point", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


@pytest.fixture(scope="module")
def table(clinics):
    table = pd.read_csv(clinics, dtype=str, keep_default_na=False).head(80)
    return table.assign(image=[str(clinics.parent / image) for image in table["image"]])


def train_model(table, directory, **options):
    wardround.simulate(table, directory, sites=2, compare=False, calibrate=False, **options)
    return Model.load(directory / "model")


@pytest.fixture(scope="module")
def model(table, tiny_encoders, tmp_path_factory):
    return train_model(table, tmp_path_factory.mktemp("run"), text="note", **tiny_encoders)


@for_each_entry_point
def test_predict_rejects_a_missing_note_column_unless_text_is_empty(entry_point, model, table):
    without_notes = table.head(3).drop(columns="note")
    with pytest.raises(DataError, match=r"reads notes from 'note'.* has no note column.*--text \"\""):
        entry_point(model, without_notes)
    assert len(entry_point(model, without_notes, text=""))


def test_predict_proba_treats_an_empty_text_option_as_blank_notes(model, table):
    expected = model.predict_proba(table.assign(note=""))
    np.testing.assert_allclose(model.predict_proba(table.drop(columns="note"), text=""), expected)
    assert not np.allclose(model.predict_proba(table), expected)


def test_one_missing_note_field_is_rejected_unless_the_others_are_named(table, tiny_encoders, tmp_path):
    model = train_model(table, tmp_path, text=["note", "clinic"], **tiny_encoders)
    with pytest.raises(DataError, match="from 'note', 'clinic', and The DataFrame has only 'note'"):
        model.predict(table.drop(columns="clinic"))
    assert len(model.predict(table.drop(columns="clinic"), text="note")) == len(table)


@for_each_entry_point
def test_blank_image_and_drowned_labels_give_the_same_messages(entry_point, model, table, tmp_path, capsys):
    Image.new("RGB", (32, 32)).save(tmp_path / "blank.png")
    rows = table.head(2).assign(image=[table["image"][0], str(tmp_path / "blank.png")])
    entry_point(replace(model, drowned=("red",)), rows)
    output = capsys.readouterr().err
    assert "drowned 'red'" in output
    assert "A blank image in 1 row" in output


def test_predict_proba_rejects_skip_bad_rows(model, table):
    with pytest.raises(ConfigurationError, match="misalign"):
        model.predict_proba(table, skip_bad_rows=True)


def test_predict_names_the_file_of_a_single_image(model, clinics):
    predictions = wardround.predict(model, clinics.parent / "images" / "3.png")
    assert predictions[["row", "image"]].to_numpy().tolist() == [[1, "3.png"]]


def test_model_card_escapes_control_characters_in_labels(table, tiny_encoders, tmp_path):
    train_model(table.replace({"label": {"red": "red\x1b[2J"}}), tmp_path, text="note", **tiny_encoders)
    card = (tmp_path / "model" / "model-card.md").read_text("utf-8")
    assert "\x1b" not in card
    assert r"red\\x1b\[2J" in card
