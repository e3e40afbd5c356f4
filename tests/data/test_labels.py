"""Indicator columns, serialized label lists and label spellings."""

import pandas as pd
import pytest

import wardround
from wardround.data.labels import parse_labels
from wardround.data.options import DataOptions
from wardround.data.reader import read_records, read_study_records
from wardround.errors import DataError
from wardround.study import Columns, Study

CHEXPERT = ("Path,Edema,Mass,Age", "a,1.0,,50", "b,-1.0,1.0,60", "c,0.0,,70")
LABELS = ("Edema", "Mass")


@pytest.fixture(autouse=True)
def write_default_images(write_images):
    write_images("a.png", "b.png", "c.png")


@pytest.mark.parametrize("label", [["MEL", "NV", "BCC"], ("mel", "nv", "bcc"), "MEL,NV,BCC", ["MEL,NV,BCC"]])
def test_read_records_reads_one_hot_columns(write_csv, label):
    path = write_csv("image,MEL,NV,BCC", "a,1.0,0.0,0.0", "b,0,0,1", "c,FALSE,TRUE,")
    records = read_records(path, DataOptions.from_keywords(label=label))
    assert (records.labels.tolist(), records.columns.label) == (["MEL", "BCC", "NV"], ("MEL", "NV", "BCC"))


@pytest.mark.parametrize(("uncertain", "expected"), [("present", [1, 1]), ("absent", [0, 1])])
def test_read_study_records_takes_indicator_columns_from_the_hints(write_csv, uncertain, expected):
    columns = read_records(write_csv(*CHEXPERT), DataOptions(Columns(label=LABELS, uncertain=uncertain))).columns
    study = Study(labels=LABELS, multi_label=True, image={}, columns=columns)
    records = read_study_records(write_csv(*CHEXPERT), Study.model_validate_json(study.model_dump_json()))
    assert records.encode_indicators(LABELS, multi_label=True).tolist() == [[1, 0], expected, [0, 0]]
    assert (records.columns.label, records.columns.uncertain) == (LABELS, uncertain)


def test_read_records_reads_one_indicator_column_as_two_classes(write_csv):
    records = read_records(write_csv(*CHEXPERT), DataOptions(Columns(label="Edema", uncertain="present")))
    assert records.labels.tolist() == ["1", "1", "0"]


def test_read_records_maps_indicator_names(write_csv):
    columns = Columns(label=LABELS, uncertain="present", label_map={"edema": "Oedema"})
    assert read_records(write_csv(*CHEXPERT), DataOptions(columns)).labels[:2].tolist() == ["Oedema", "Oedema|Mass"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": DataOptions(Columns(label=LABELS))}, r"uncertain label in row 3.\n.*--uncertain present"),
        ({"options": DataOptions(Columns(label=("Mass", "Age")))}, "row 2: 'Age' is '50'"),
        (
            {"options": DataOptions(Columns(label=LABELS, uncertain="present")), "multi_label": False},
            "several labels in 2 rows: 3, 4",
        ),
        ({"hints": Columns(label=(*LABELS, "Hernia"))}, "label columns, but not 'Hernia'"),
        ({}, "give --label once for each"),
    ],
)
def test_read_records_rejects_unusable_indicators(write_csv, arguments, message):
    with pytest.raises(DataError, match=message):
        read_records(write_csv(*CHEXPERT), **arguments)


def test_read_study_records_falls_back_to_a_label_column_without_the_hinted_indicators(write_csv):
    study = Study(labels=LABELS, image={}, columns=Columns(label=LABELS, uncertain="absent"))
    assert read_study_records(write_csv("image,label", "a,Mass"), study).labels.tolist() == ["Mass"]


def test_notes_reads_indicator_columns():
    one_hot = pd.DataFrame({"Normal": [1, 0], "Pneumonia": [0, 1]})
    expected = wardround.notes(pd.DataFrame({"label": ["Normal", "Pneumonia"]}))["note"]
    assert wardround.notes(one_hot, label=["Normal", "Pneumonia"])["note"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("['effusion', 'nodule']", "effusion|nodule"),
        ("['effusion' 'nodule']", "effusion|nodule"),
        ('["effusion","nodule"]', "effusion|nodule"),
        ("[np.str_('effusion'), np.str_('nodule')]", "effusion|nodule"),
        ("[pleural effusion, nodule]", "pleural effusion|nodule"),
        ("('clear',)", "clear"),
        ("{\"Crohn's\", 'pneumonia, viral'}", "Crohn's|pneumonia, viral"),
        ("[3 7]", "3|7"),
        ("[]", ""),
        ("(0, 10]", "(0, 10]"),
        ("(other)", "(other)"),
    ],
)
def test_parse_labels_parses_serialized_lists(cell, expected):
    assert parse_labels([cell], {}, None).tolist() == [expected]


def test_parse_labels_keeps_a_study_label_that_looks_like_a_list():
    assert parse_labels(["['a', 'b']"], {}, False, ["['a']", "['a', 'b']"]).tolist() == ["['a', 'b']"]


def test_parse_labels_rejects_a_comma_separated_list_of_other_labels():
    cells = ["effusion", "nodule", "nodule, effusion"]
    with pytest.raises(DataError, match=r"'nodule, effusion' is a list.*`\|`"):
        parse_labels(cells, {}, None)
    assert parse_labels(cells, {}, False).tolist() == cells


def test_parse_labels_uses_the_study_spelling_whatever_other_rows_contain():
    for other_cells in ([], ["MASS"] * 5):
        assert parse_labels(["mass", *other_cells], {}, False, LABELS)[0] == "Mass"
