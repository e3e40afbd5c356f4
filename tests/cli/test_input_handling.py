"""Repeated options, indicator columns, prediction identifiers and control characters, through the command line."""

import sys
import unicodedata

import pandas as pd
import pytest

import wardround
from tests.support.datasets import LABELS
from wardround import ConfigurationError
from wardround.cli import main
from wardround.study import Study

CLEAR_SCREEN = "\x1b[2J\x9b2J\x07"


@pytest.fixture
def frame(clinics):
    frame = pd.read_csv(clinics, keep_default_na=False).head(120)
    return frame.assign(image=[str(clinics.parent / image) for image in frame["image"]])


@pytest.fixture
def model(frame, tiny_encoders, tmp_path, home):
    wardround.init(frame, tmp_path / "study.toml", privacy="open", text="note", yes=True, **tiny_encoders)
    wardround.contribute(frame, tmp_path / "study.toml", "ash", tmp_path / "ash.update", yes=True)
    wardround.combine([tmp_path / "ash.update"], tmp_path / "study.toml", tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("check t.csv --patient a --patient=b", "--patient"),
        ("init t.csv --epsilon 1 --epsilon 8", "--epsilon"),
        ("init t.csv --mask --no-mask", "--mask/--no-mask"),
        ("network serve --kit a --kit b", "--kit"),
    ],
)
def test_main_rejects_a_repeated_single_valued_option(run_command, arguments, option):
    status, output = run_command(*arguments.split())
    assert status == 2
    assert f"{option} was given 2 times" in output


@pytest.mark.parametrize("privacy", ["masked", "private"])
def test_indicator_columns_train_a_multi_label_model(run_command, frame, tiny_encoders, privacy):
    names = sorted(LABELS[:2])  # rows of the third label have neither
    indicators = {name: (frame["label"] == name).map({True: "1.0", False: ""}) for name in names}
    table = frame.assign(**indicators).drop(columns="label")
    table.loc[0, names[0]] = "-1.0"
    sites = {"Zürich": table[table["clinic"] == "ash"], "Bern": table[table["clinic"] != "ash"]}
    table.to_csv("all.csv", index=False)
    init = ["init", "all.csv", "--label", names[0], "--label", names[1], "--privacy", privacy, "--yes"]
    init += ["--image-encoder", tiny_encoders["image_encoder"]]
    status, output = run_command(*init)
    assert status == 1
    assert "--uncertain present" in output
    assert run_command(*init, "--uncertain", "absent")[0] == 0
    study = Study.load("study.toml")
    assert (study.labels, study.multi_label, study.columns.label) == (tuple(names), True, tuple(names))

    sites["Genf"], sites["Bern"] = (sites["Bern"][sites["Bern"]["clinic"].eq("birch") == flag] for flag in (1, 0))
    for index, (name, rows) in enumerate(sites.items()):
        wardround.enroll(rows, "study.toml", unicodedata.normalize("NFD", name), f"{index}.card", yes=True)
    wardround.roster([f"{index}.card" for index in range(3)], "study.toml")
    for index, (name, rows) in enumerate(sites.items()):
        wardround.contribute(rows, "study.toml", name, f"{index}.update", yes=True)
    trained = wardround.combine([f"{index}.update" for index in range(3)], "study.toml", "model")
    assert sorted(trained.sites) == ["Bern", "Genf", "Zürich"]
    if privacy == "masked":
        predictions = wardround.predict(trained, table)
        expected = frame["label"].where(frame["label"].isin(names), "")
        assert (predictions["prediction"] == expected).mean() > 0.8


def test_predict_appends_the_row_patient_and_image(run_command, model, frame, tmp_path):
    first_image, second_image = frame["image"][:2]
    lines = [
        "image,note,case",
        ",,",
        f"{first_image},cough,007",
        "missing.png,cough,p2",
        f"{second_image},{'x' * 140_000},p3",
    ]
    (tmp_path / "new.csv").write_text("\n".join([*lines, f"{second_image},,p4"]))
    status, output = run_command(
        "predict", model, "new.csv", "--out", "out.csv", "--patient", "case", "--skip-bad-rows"
    )
    assert status == 0
    assert "no record in row 2" in output
    assert "limit of 100,000 characters in row 5" in output
    actual = pd.read_csv("out.csv", dtype=str)
    assert actual.iloc[:, -3:].to_dict("list") == {
        "row": ["3", "4", "5", "6"],
        "patient": ["007", "p2", "p3", "p4"],
        "image": [first_image, "missing.png", second_image, second_image],
    }
    assert actual["prediction"].notna().tolist() == [True, False, False, True]


def test_predict_takes_the_patient_column_from_the_enrollment(frame, tiny_encoders, tmp_path, home):
    study = wardround.init(frame, tmp_path / "study.toml", privacy="masked", text="note", yes=True, **tiny_encoders)
    sites = {name: rows.rename(columns={"patient": "case"}) for name, rows in frame.groupby("clinic")}
    for name, rows in sites.items():
        wardround.enroll(rows, study, name, tmp_path / f"{name}.card", patient="case", yes=True)
    study = wardround.roster(tmp_path.glob("*.card"), tmp_path / "study.toml")
    updates = [wardround.contribute(rows, study, name, tmp_path / name, yes=True) for name, rows in sites.items()]
    trained = wardround.combine(updates, study, tmp_path / "model")
    assert wardround.predict(trained, sites["ash"])["patient"].tolist() == sites["ash"]["case"].tolist()


def test_commands_escape_control_characters_from_data(run_command, frame, tiny_encoders):
    data = f"{CLEAR_SCREEN}.csv"
    labeled = frame.assign(label=frame["label"] + CLEAR_SCREEN, note=frame["label"] + CLEAR_SCREEN)
    labeled.to_csv(data, index=False)
    encoder = ["--image-encoder", tiny_encoders["image_encoder"]]
    for arguments in (
        ["check", data],
        ["check", data, "--label", "absent"],
        ["init", data, "--privacy", "open", "--yes", *encoder],
        ["contribute", data, "--study", "study.toml", "--name", "ash", "--out", "ash.update", "--yes"],
        ["combine", "ash.update", "--study", "study.toml", "--out", f"model{CLEAR_SCREEN}"],
        ["evaluate", f"model{CLEAR_SCREEN}", data],
    ):
        _, output = run_command(*arguments)
        assert not set(output) & set("\x1b\x9b\x07"), arguments
        assert arguments[0] == "contribute" or r"\x1b[2J" in output, output


def test_main_escapes_library_output_and_tracebacks(monkeypatch, capsys):
    def fail_check(*_, **__):
        print(f"UserWarning: {CLEAR_SCREEN}", file=sys.stderr)
        raise ValueError(CLEAR_SCREEN)

    monkeypatch.setattr(wardround, "check", fail_check)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(ValueError, match="2J") as raised:
        main(["check", "t.csv"])
    sys.excepthook(raised.type, raised.value, raised.tb)
    output = capsys.readouterr().err
    assert r"UserWarning: \x1b[2J\x9b2J\x07" in output
    assert r"ValueError: \x1b[2J\x9b2J\x07" in output


def load_study(path, study_format, form):
    text = f'format = {study_format}\nlabels = ["Ödem", "Normal"]\n[text]\nsynonyms = {{ "Ödem" = ["œdème"] }}\n'
    path.write_text(unicodedata.normalize(form, text), encoding="utf-8")
    return Study.load(path)


def test_study_load_composes_accents_from_format_2(tmp_path):
    path = tmp_path / "study.toml"
    assert load_study(path, 2, "NFD") == load_study(path, 2, "NFC")
    assert load_study(path, 1, "NFD").labels[0] == "O\u0308dem"  # its fingerprint covers this spelling


def test_resolve_site_name_keeps_the_spelling_of_a_format_1_roster(tmp_path):
    card = {"name": "Zu\u0308rich", "protocol": "", "signing_key": "", "masking_key": "", "signature": ""}
    study = load_study(tmp_path / "study.toml", 1, "NFC").replace(roster=[card])
    assert study.resolve_site_name("Zürich") == "Zu\u0308rich"
    with pytest.raises(ConfigurationError, match=f"'{'x' * 65}' has 65 characters"):
        study.resolve_site_name("x" * 65)
