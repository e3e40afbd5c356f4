import pytest

from wardround import Study
from wardround.errors import ConfigurationError, FileFormatError

MINIMAL = 'labels = ["a", "b"]\n[image]\n'


def load_study(tmp_path, text, encoding="utf-8"):
    (tmp_path / "study.toml").write_text(text, encoding=encoding)
    return Study.load(tmp_path / "study.toml")


def test_load_defaults_to_private(tmp_path):
    assert str(load_study(tmp_path, MINIMAL).privacy) == "private (ε = 4, δ = 1e-05)"


def test_load_accepts_bom_and_crlf(tmp_path):
    assert load_study(tmp_path, MINIMAL.replace("\n", "\r\n"), "utf-8-sig") == load_study(tmp_path, MINIMAL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            MINIMAL + "[privacy]\nepsilom = 1\nlevel = 'secret'",
            r"(?s)privacy\.level.*privacy\.epsilom: there is no such",
        ),
        (MINIMAL + "[privacy]\nepsilon = inf", r"privacy\.epsilon"),
        ('labels = ["a", "A "]\n[image]', "differ only in letter case"),
        ('labels = ["\u00f6dem", "o\u0308dem"]\n[image]', "two labels are the same"),
        ('labels = ["a", "b"]', r"needs an \[image\] section"),
        ("format = 3\n" + MINIMAL, "newer wardround"),
        (MINIMAL + "[extra_inputs.words]\nkind = 'numeric'\ncolumns = ['age']", r"extra_inputs\.words"),
        (MINIMAL + "[extra_inputs.'a/b']\nkind = 'numeric'\ncolumns = ['age']", r"extra_inputs\.a/b"),
        (MINIMAL + "[extra_inputs.scan]\nkind = 'image'\ncolumns = ['path']", r"extra_inputs\.scan"),
        ("labels = [", "not a study file"),
    ],
)
def test_load_reports_every_invalid_key(tmp_path, text, message):
    error_class = FileFormatError if message in ("newer wardround", "not a study file") else ConfigurationError
    with pytest.raises(error_class, match=message):
        load_study(tmp_path, text)


@pytest.mark.parametrize(
    "change",
    [
        {"id": "x"},
        {"labels": ["b", "a"]},
        {"seed": 1},
        {"image": {"size": 112}},
        {"image": {"encoder": "another"}},
        {"image": {"weights": "00"}},
        {"text": {}},
        {"extra_inputs": {"vitals": {"kind": "numeric", "columns": ["age"]}}},
        {"method": {"shrinkage": 1}},
        {"privacy": {"epsilon": 5}},
        {"privacy": {"level": "open"}},
    ],
)
def test_protocol_fingerprint_covers_setting(change):
    study = Study(labels=("a", "b"), image={})
    assert study.replace(**change).protocol_fingerprint != study.protocol_fingerprint


def test_fingerprint_excludes_column_names():
    study = Study(labels=("a", "b"), image={})
    assert study.replace(columns={"label": "Befund"}).fingerprint == study.fingerprint


def test_inputs_lists_extra_inputs_last_in_name_order():
    spec = {"kind": "numeric", "columns": ["age"]}
    study = Study(labels=("a", "b"), text={}, image={}, extra_inputs={"vitals": spec, "labs": spec})
    assert list(study.inputs) == ["image", "text", "labs", "vitals"]
    assert "extra_inputs" not in study.replace(extra_inputs={}).model_dump()
