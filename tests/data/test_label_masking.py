import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wardround
from tests.support.datasets import read_dataset
from wardround.data.label_masking import LabelMasker
from wardround.study import Study

LABELS = ["COVID-19", "Pulmonary Edema", "pleural_effusion", "Mass", "No Finding", "normal", "other", "0", "肺炎"]
MASKER = LabelMasker(LABELS, {"covid-19": ["SARS-CoV-2"]})
FORMAT_1_MASKER = LabelMasker(LABELS, {"covid-19": ["SARS-CoV-2"]}, study_format=1)


@pytest.mark.parametrize(
    ("note", "expected_text", "expected_labels"),
    [
        ("Tested positive for covid19.", "Tested positive for .", {"COVID-19"}),
        ("Sars Cov 2 swab, COVID ward", "swab, ward", {"COVID-19"}),
        ("pulmonary oedema and small effusions", "and small", {"Pulmonary Edema", "pleural_effusion"}),
        ("Two masses.\nNo findings elsewhere", "Two .\n elsewhere", {"Mass", "No Finding"}),
        ("右肺炎の疑い", "右 の疑い", {"肺炎"}),
        ("ClassicCOVID-19pattern", "Classic pattern", {"COVID-19"}),
        ("MASS.", "", {"Mass"}),
    ],
)
def test_mask_note_keeps_punctuation_in_format_1(note, expected_text, expected_labels):
    assert (FORMAT_1_MASKER.mask_note(note), FORMAT_1_MASKER.find_labels(note)) == (expected_text, expected_labels)


@pytest.mark.parametrize(
    "note", ["Normal heart size; no other  change in 0 days", "massive pulmonary embolism, biomass smoke", "aged 19"]
)
def test_mask_note_keeps_generic_words_numerals_and_substrings(note):
    assert (FORMAT_1_MASKER.mask_note(note), MASKER.find_labels(note)) == (note, set())
    assert MASKER.mask_note(note).split() == re.findall(r"\w+", note.lower())


@given(st.lists(st.sampled_from([*LABELS, "no", "finding", "covid", "19", "-", ".", "\n", "cough"])))
def test_mask_note_removes_every_label_and_no_other_word(words):
    masked = MASKER.mask_note(" ".join(words))
    assert not MASKER.find_labels(masked)
    assert masked.count("cough") == words.count("cough")


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4), st.text())
def test_mask_note_treats_labels_as_literal_text(labels, note):
    assert len(LabelMasker(labels, study_format=1).mask_note(note)) <= len(note)
    assert set(LabelMasker(labels).mask_note(note)) <= set(note.lower() + " ")


def test_dataset_masks_notes_by_default_and_keeps_raw_records():
    table = pd.DataFrame({"label": ["asthma", "gout"], "note": ["known asthma, wheeze", "podagra"]})
    study = Study(labels=("asthma", "gout"), text={"synonyms": {"Gout": ["podagra"]}})
    dataset = read_dataset(table, study, text="note")
    assert list(dataset.take(np.array([1, 0])).prepare_records().notes) == ["", "known , wheeze"]
    assert list(dataset.with_study(study.replace(format=2)).prepare_records().notes) == ["known wheeze", ""]
    assert dataset.with_study(study.replace(format=2)).get_presence("text").tolist() == [True, False]
    assert list(dataset.raw_records.notes) == list(table["note"])
    assert list(dataset.with_study(study.replace(text={"mask": False})).prepare_records().notes) == list(table["note"])


@pytest.mark.parametrize("mask", [True, False])
@pytest.mark.slow
def test_masking_prevents_label_leakage_in_training_and_prediction(tmp_path, tiny_encoders, home, mask):
    labels = np.random.default_rng(0).choice(["rose", "moss"], 120)
    table = pd.DataFrame({"label": labels, "note": [f"seen today {label}" for label in labels], "patient": range(120)})
    study, update = tmp_path / "study.toml", tmp_path / "update"
    options = {"text": "note", "yes": True}
    wardround.init(table, study, privacy="open", mask=mask, text_encoder=tiny_encoders["text_encoder"], **options)
    wardround.contribute(table, study, "ash", update, **options)
    wardround.combine([update], study, tmp_path / "model")
    probabilities = wardround.Model.load(tmp_path / "model").predict_proba(table, text="note")
    assert np.ptp(probabilities[:, 0]) == pytest.approx(0 if mask else 1, abs=0.01)


@pytest.mark.slow
def test_init_stores_synonyms_but_not_the_label_map(tmp_path, tiny_encoders):
    table = pd.DataFrame({"label": ["1", "gout"] * 10, "note": ["wheeze", "podagra"] * 10})
    options = {"text": "note", "text_encoder": tiny_encoders["text_encoder"], "label_map": ["1=asthma"], "yes": True}
    options["privacy"] = "open"
    wardround.init(table, tmp_path / "study.toml", synonyms=["gout=podagra", "gout=tophus"], **options)
    study = Study.load(tmp_path / "study.toml")
    assert (study.labels, study.text.synonyms) == (("asthma", "gout"), {"gout": ("podagra", "tophus")})
    assert study.columns.label_map == {}
    with pytest.raises(wardround.WardroundError, match="entry for 'flu', which is not one of the labels"):
        wardround.init(table, tmp_path / "other.toml", synonyms={"flu": "grippe"}, **options)


@pytest.mark.parametrize(
    ("label", "note"), [("İltihap", "İltihap İLTİHAP iltihap"), ("Ödem", "OEDEM Ödem"), ("Erguß", "ERGUSS Erguß")]
)
def test_mask_note_handles_case_folding_and_transliteration(label, note):
    assert LabelMasker([label]).mask_note(f"{note} links") == "links"
