"""At `private`, neither the coordinator's model nor its hints may decide how a site's records are read or held out."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pytest

import wardround
from tests.support.federation import THREE_SITES, export_counts
from wardround import Study
from wardround.errors import PrivacyError
from wardround.storage import LEDGER_FILE


def enroll_sites(parties, **options):
    wardround.roster([parties.enroll(name, **options) for name in parties.names], parties.study)


def edit_ledger(parties, statement):
    """Execute the SQL `statement` on the ledger of `ash`, to reproduce a wardround 0.1.0 ledger."""
    with closing(sqlite3.connect(parties.homes / "ash" / LEDGER_FILE)) as connection, connection:
        connection.execute(statement)


def edit_study(parties, old_text, new_text):
    text = parties.study.read_text()
    assert old_text in text
    parties.study.write_text(text.replace(old_text, new_text))


@pytest.fixture
def parties_with_hint(consortium):
    """A study whose hint `pid` selects the patient column. The column `visit` has one id per row."""
    parties = consortium("private", THREE_SITES, enroll=False)
    edit_study(parties, 'patient = "patient"', 'patient = "pid"')
    for name, table in parties.tables.items():
        parties.tables[name] = table.rename(columns={"patient": "pid"}).assign(visit=[f"v{i}" for i in table.index])
    return parties


@pytest.mark.parametrize("change", ["seed", "hold_out", "id", "text fields"])
def test_evaluate_rejects_model_with_altered_study(trained, change):
    parties = trained("private", THREE_SITES)
    study = parties.model.study
    fields = {
        "seed": {"seed": 5},
        "hold_out": {"hold_out": 0.1},
        "id": {"id": "other"},
        "text fields": {"text": study.text.model_copy(update={"fields": ("clinic",)})},
    }[change]
    replace(parties.model, study=study.replace(**fields)).save(parties.directory / "altered")
    with pytest.raises(PrivacyError, match="another study"):
        export_counts(parties, "ash", model="altered")
    assert not (parties.directory / "ash.counts").exists()
    assert export_counts(parties, "ash").is_file()


def test_evaluate_accepts_own_model_of_unpinned_study(consortium):
    parties = consortium("private", THREE_SITES, enroll=False)
    lines = parties.study.read_text().splitlines(keepends=True)
    parties.study.write_text("".join(line for line in lines if not line.startswith("weights")))
    enroll_sites(parties)
    assert parties.run_all_rounds().study.protocol_fingerprint != Study.load(parties.study).protocol_fingerprint
    assert export_counts(parties, "ash").is_file()


def test_evaluate_uses_columns_pinned_for_exact_revision(parties_with_hint, capsys):
    parties = parties_with_hint
    edit_study(parties, "seed = 0", "seed = 1")
    parties.enroll("ash", "earlier.card", text="")
    edit_study(parties, "seed = 1", "seed = 0")
    enroll_sites(parties)
    model = parties.run_all_rounds()
    hints = model.study.columns.model_copy(update={"patient": "visit"})
    replace(model, study=model.study.replace(columns=hints)).save(parties.directory / "altered")
    edit_study(parties, 'patient = "pid"', 'patient = "visit"')
    capsys.readouterr()
    export_counts(parties, "ash", model="altered")
    assert "patient 'pid'" in capsys.readouterr().err


@pytest.mark.parametrize("keeps_some_ids", [False, True])
def test_release_rejects_changed_hint_when_no_columns_are_pinned(parties_with_hint, keeps_some_ids):
    parties, table = parties_with_hint, parties_with_hint.tables["ash"]
    if keeps_some_ids:
        table["visit"] = table["visit"].where(table["pid"].duplicated(), table["pid"])
    enroll_sites(parties)
    edit_ledger(parties, "DELETE FROM pinned_columns")
    edit_study(parties, 'patient = "pid"', 'patient = "visit"')
    with pytest.raises(PrivacyError, match="--patient"):
        parties.contribute("ash")

    edit_study(parties, 'patient = "visit"', 'patient = "pid"')
    parties.run_all_rounds()
    edit_ledger(parties, "DELETE FROM pinned_columns")
    edit_study(parties, 'patient = "pid"', 'patient = "visit"')
    with pytest.raises(PrivacyError, match="--patient"):
        export_counts(parties, "ash")
    assert export_counts(parties, "ash", patient="pid").is_file()


def test_evaluate_excludes_by_image_when_ledger_has_no_ids(consortium, capsys):
    parties = consortium("private", THREE_SITES, hold_out=0.3, enroll=False)
    parties.tables = {name: table.drop(columns="split") for name, table in parties.tables.items()}
    enroll_sites(parties)
    parties.run_all_rounds()
    shutil.copytree(parties.homes / "ash", parties.homes / "with ids")
    edit_ledger(parties, "UPDATE records SET patients = x''")
    summaries = []
    for home in ("with ids", "ash"):
        capsys.readouterr()
        export_counts(parties, "ash", suffix=home, home=parties.homes / home)
        summaries.append([line for line in capsys.readouterr().err.splitlines() if line.startswith("Site ash")])
    assert summaries[0] == summaries[1] != []


def test_changed_records_error_explains_regrouping_in_format_1_study(consortium):
    parties = consortium("masked", THREE_SITES, enroll=False)
    edit_study(parties, "format = 2", "format = 1")
    table = parties.tables["ash"].rename(columns={"patient": "lesion_id"})  # groups rows, but is not a patient column
    parties.tables["ash"] = table
    enroll_sites(parties)
    parties.contribute("ash")
    parties.tables["ash"] = table.drop(table.index[table["split"] == "train"][0])
    with pytest.raises(PrivacyError, match=r"0\.1\.0 .*new study"):
        parties.contribute("ash", "again")


@pytest.mark.parametrize("hold_out", [0.0, 0.3])
def test_evaluate_rejects_training_image_that_matches_several_patients(consortium, tmp_path, hold_out):
    parties = consortium("private", THREE_SITES, hold_out=hold_out, enroll=False)
    parties.tables = {name: table.drop(columns=["patient", "split"]) for name, table in parties.tables.items()}
    enroll_sites(parties, one_row_per_patient=True)
    parties.run_all_rounds()
    training, new_table = parties.tables["ash"].iloc[:10], parties.tables["birch"]

    def copy_images(count):
        paths = [
            shutil.copy(image, tmp_path / f"copy-{row}-{index}.png")
            for index in range(count)
            for row, image in enumerate(training["image"])
        ]
        return pd.concat([training] * count).assign(image=list(map(str, paths)))

    with pytest.raises(PrivacyError, match="spend ε twice"):
        export_counts(parties, "ash", pd.concat([new_table, copy_images(2)]))
    assert export_counts(parties, "ash", pd.concat([new_table, training])).is_file()
