import pandas as pd
import pytest

from wardround.data.notes import MAX_NOTE_CHARACTERS
from wardround.data.options import DataOptions
from wardround.data.reader import read_records
from wardround.errors import DataError
from wardround.study import Columns


def read_note(row, explicit_columns=(), hints=(), fields=(), mode="search"):
    frame = pd.DataFrame([{"label": "x", **row}])
    arguments = {"hints": Columns(text=hints), "notes": mode, "text_fields": fields, "images": "ignored"}
    return read_records(frame, DataOptions(Columns(text=explicit_columns)), **arguments).notes[0]


def test_read_records_prefers_named_then_hinted_then_default_note_columns():
    row = {"Clinical Notes": "usual", "hinted": "hint", "given": "explicit"}
    assert read_note(row, ("given",), ("hinted",)) == "explicit"
    assert read_note(row, (), ("hinted",)) == "hint"
    assert read_note(row, (), ("absent",)) == "usual"
    assert read_note(row, (), ("hinted",), mode="named") == ""
    assert read_note(row, ("given",), mode="ignored") == ""
    assert read_note({"other": "words"}) == ""


@pytest.mark.parametrize(
    ("row", "explicit_columns"),
    [
        ({"SEX": "male", "Age": 80.0}, ("SEX", "Age")),
        ({"alter": "80.0", "geschlecht": "male"}, ("alter", "geschlecht")),
        ({"sex": "male", "years": "80,0"}, ("sex", "years")),
        ({"sex": "male", "age": 80}, ()),
    ],
)
def test_read_records_composes_equal_notes_from_equivalent_columns(row, explicit_columns):
    assert read_note(row, explicit_columns, fields=("age", "sex")) == "age: 80; sex: male"


def test_read_records_splits_comma_separated_note_columns():
    assert read_note({"age": 80, "sex": "male"}, ("age, sex",)) == "age: 80; sex: male"
    assert read_note({"age": 80, "sex": "male", "age,sex": "both"}, ("age,sex",)) == "both"


def test_read_records_omits_empty_and_absent_fields(capsys):
    assert read_note({"age": None, "sex": "male"}, ("age", "sex")) == "sex: male"
    assert read_note({"age": None, "sex": ""}, ("age", "sex")) == ""
    assert read_note({"sex": "male"}, ("sex",), fields=("age", "sex")) == "sex: male"
    assert read_note({"g": "male"}, hints=("a", "g"), fields=("age", "sex")) == "sex: male"
    assert "no column 'a'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell_text", "expected"), [("100", "100"), ("0.500", "0.5"), ("1.200", "1.200"), ("T 39.0", "T 39.0")]
)
def test_read_records_strips_trailing_zeros_only_from_decimals(cell_text, expected):
    assert read_note({"note": cell_text}) == expected


def test_read_records_rejects_columns_that_match_no_fields():
    with pytest.raises(DataError, match=r"'age', 'sex', 'site'.*--text"):
        read_note({"a": 1, "b": 2}, ("a", "b"), fields=("age", "sex", "site"))


def test_read_records_limits_the_note_length():
    assert len(read_note({"note": "a" * MAX_NOTE_CHARACTERS})) == MAX_NOTE_CHARACTERS
    with pytest.raises(DataError, match="over the limit"):
        read_note({"note": "a" * (MAX_NOTE_CHARACTERS + 1)})
