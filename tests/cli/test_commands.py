"""The commands, run through the command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wardround
from tests.support.datasets import CLINICS, LABELS
from wardround.cli import COMMANDS

EXECUTABLE = str(Path(sys.executable).with_name("wardround"))


@pytest.fixture
def encoder_arguments(tiny_encoders):
    return [argument for name, value in tiny_encoders.items() for argument in (f"--{name.replace('_', '-')}", value)]


def write_site_table(clinics, name, **new_names):
    table = pd.read_csv(clinics, keep_default_na=False)
    table[table["clinic"] == name].rename(columns=new_names).to_csv(f"{name}.csv", index=False)
    return [f"{name}.csv", "--image-root", clinics.parent, "--study", "study.toml", "--name", name]


@pytest.mark.slow
def test_private_study_from_init_to_predict(run_command, clinics, encoder_arguments):
    sites = {name: write_site_table(clinics, name) for name in CLINICS[1:]}
    sites["ash"] = [
        *write_site_table(clinics, "ash", label="Befund", note="Brief"),
        "--label",
        "Befund",
        "--text",
        "Brief",
    ]
    assert run_command("init", clinics, "--text", "note", *encoder_arguments, stdin="y\n")[0] == 0
    birch_arguments = [argument for argument in sites["birch"] if argument not in ("--name", "birch")]
    assert "drowned: needs" in run_command("price", *birch_arguments, "--sites", 3, "--epsilon", 0.5)[1]
    assert "leverage" in run_command("audit", *birch_arguments)[1]
    assert json.loads(run_command("ledger", "--json")[1])["sites"] == {}
    for name, arguments in sites.items():
        assert run_command("enroll", *arguments, "--out", f"{name}.card", "--yes")[0] == 0
    assert run_command("roster", *(f"{name}.card" for name in sites), "--study", "study.toml")[0] == 0

    status, output = run_command("contribute", *sites["ash"], "--out", "ash.update", stdin="n\n")
    assert status == 1
    assert not Path("ash.update").exists()
    fingerprint = json.loads(run_command("inspect", "study.toml", "--json")[1])["fingerprint"]
    for expected in ("private (ε = 4", "'birch', 'cedar', 'elm', 'fir'", "The file will hold"):
        assert expected in output
    assert fingerprint not in output  # it must come from another site
    for name, arguments in sites.items():
        assert run_command("contribute", *arguments, "--out", f"{name}.update", stdin=f"{fingerprint}\n")[0] == 0
    assert (
        run_command("combine", *(f"{name}.update" for name in sites), "--study", "study.toml", "--out", "model")[0] == 0
    )

    subprocess.run([EXECUTABLE, "predict", "model", clinics, "--out", "predictions.csv"], check=True)
    predictions = pd.read_csv("predictions.csv")
    assert list(predictions.columns) == ["prediction", *LABELS, "row", "patient", "image"]
    np.testing.assert_allclose(predictions[list(LABELS)], wardround.Model.load("model").predict_proba(clinics))
    assert (predictions["prediction"] == predictions[list(LABELS)].idxmax(axis=1)).all()
    for file, kind in {"ash.card": "card", "ash.update": "update", "model": "model", "study.toml": "study"}.items():
        assert f"kind: {kind}\n" in run_command("inspect", file)[1]
    assert run_command("adapt", "model", "birch.csv", "--image-root", clinics.parent, "--out", "adapted")[0] == 0
    assert "not for sharing" in run_command("inspect", "adapted")[1]
    assert "not for sharing" not in run_command("inspect", "model")[1]
    assert json.loads(run_command("ledger", "--json")[1])["sites"]["ash"]["epsilon_spent"] == pytest.approx(4)


def test_contribute_to_an_open_study_lists_the_risks_and_needs_a_reply(run_command, clinics, encoder_arguments):
    run_command("init", clinics, "--privacy", "open", "--text", "note", *encoder_arguments, "--yes")
    status, output = run_command("contribute", *write_site_table(clinics, "ash", patient="x"), "--out", "ash.update")
    assert status == 1
    assert not Path("ash.update").exists()
    for expected in ("Nothing is withheld", "under 5 patients here", "red (", "no patient id", "--yes"):
        assert expected in output


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"label": "mauve"}, [], "'mauve', in row 3"),
        ({"image": "images/lost.png"}, [], "lost.png"),
        ({}, ["--text", "letter"], "letter"),
        ({}, ["--patient", "case_id"], "case_id"),
    ],
)
def test_contribute_rejects_invalid_input_with_one_error_and_no_output(
    run_command, clinics, encoder_arguments, change, arguments, message
):
    run_command("init", clinics, "--privacy", "open", "--text", "note", *encoder_arguments, "--yes")
    site = write_site_table(clinics, "ash")
    table = pd.read_csv("ash.csv")
    for column, value in change.items():
        table.loc[1, column] = value
    table.to_csv("ash.csv", index=False)
    status, output = run_command("contribute", *site, *arguments, "--out", "update", "--yes")
    assert status == 1
    assert output.count("Error:") == 1
    assert message in output
    assert not Path("update").exists()


def test_contribute_rejects_a_blank_site_name(run_command, clinics, encoder_arguments):
    run_command("init", clinics, "--privacy", "open", *encoder_arguments[:2], "--yes")
    status, output = run_command(
        "contribute", clinics, "--study", "study.toml", "--name", " ", "--out", "update", "--yes"
    )
    assert (status, output.count("Error:")) == (1, 1)
    assert "name" in output
    assert not Path("update").exists()


def test_installed_command_fails_without_a_traceback(tmp_path):
    process = subprocess.run([EXECUTABLE, "roster", "a.card", "--study", tmp_path], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("Error: ")
    assert "Traceback" not in process.stderr


def test_inspect_prints_to_a_code_page_without_greek_letters(tmp_path):
    (tmp_path / "study.toml").write_text('labels = ["a", "b"]\n[image]\n')
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"privacy: private" in subprocess.check_output(
        [EXECUTABLE, "inspect", tmp_path / "study.toml"], env=environment
    )


def test_help_imports_no_slow_library_and_every_command_has_a_function():
    slow_modules = {"numpy", "pandas", "pydantic", "torch"}
    program = f"import sys, wardround.cli; wardround.cli.create_app(); print(*{slow_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
    assert all(callable(getattr(wardround, name)) for names in COMMANDS.values() for name in names)


def test_notes_is_deterministic_and_keeps_other_columns(run_command):
    Path("in.csv").write_text("id,label\n007,Normal\nNA,Pneumonia\n")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert "synthetic" in run_command("notes", "in.csv", "--out", name, "--seed", seed)[1]
    assert Path("a").read_text() == Path("b").read_text() != Path("c").read_text()
    assert list(pd.read_csv("a", dtype=str, keep_default_na=False)["id"]) == ["007", "NA"]
    assert "is an input" in run_command("notes", "in.csv", "--out", "in.csv", "--overwrite")[1]
    assert "already has a column" in run_command("notes", "a", "--out", "d")[1]


@pytest.mark.slow
@pytest.mark.network
def test_demo_runs_a_private_exchange_with_the_default_encoders(run_command):
    status, output = run_command("demo", "--patients", 25, "--out", "demo")
    assert status == 0
    main_run = json.loads(Path("demo/results.json").read_text())["runs"][0]
    assert (main_run["method"], main_run["privacy"], main_run["sites"]) == ("closed-form", "private", 3)
    assert main_run["bytes_up"] == sum(path.stat().st_size for path in Path("demo/exchange").iterdir())
    assert "synthetic" in output
    assert "synthetic" in Path("demo/report.html").read_text()
    assert "--overwrite" in run_command("demo", "--out", "demo")[1]


@pytest.mark.network
def test_init_imports_no_slow_library(tmp_path, clinics):
    slow_modules = {"pandas", "scipy.linalg", "scipy.special", "torch", "transformers"}
    call = f"wardround.init({str(clinics)!r}, {str(tmp_path / 'study.toml')!r}, text='note', yes=True)"
    program = f"import sys, wardround; {call}; print(*{slow_modules} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""
