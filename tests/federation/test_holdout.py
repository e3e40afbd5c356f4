"""Which of a site's patients `evaluate` treats as held out."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wardround
from tests.support.federation import THREE_SITES, evaluate_site, export_counts
from wardround import WardroundError
from wardround.data.splits import compute_holdout_mask
from wardround.errors import DataError


def split_table(table):
    return (table[table["split"] == split].drop(columns="split") for split in ("train", "test"))


def renumber_patients(table, first_id=1):
    return table.assign(patient=pd.factorize(table["patient"])[0] + first_id)


def test_evaluate_excludes_training_patients(trained, capsys):
    parties = trained("private", THREE_SITES)
    site_table = parties.tables["ash"]
    train, test = (site_table[site_table["split"] == split].drop(columns="split") for split in ("train", "test"))
    assert (
        evaluate_site(parties, "ash", site_table.drop(columns="split")).scores
        == evaluate_site(parties, "ash", test).scores
    )
    assert f"{len(train)} rows are left out" in capsys.readouterr().err

    new_image = parties.tables["birch"].iloc[:1].drop(columns="split").assign(patient=train["patient"].iloc[0])
    new_id = train.iloc[:1].assign(patient="someone else")
    assert evaluate_site(parties, "ash", pd.concat([test, new_image, new_id])).scores.records == len(test)
    for attempt in (evaluate_site, export_counts):
        with pytest.raises(DataError, match=r"Every patient in .* was in training"):
            attempt(parties, "ash", train)
    with pytest.raises(WardroundError, match="Leave out --all"):
        export_counts(parties, "ash", train, all_rows=True)
    with pytest.raises(DataError, match="no column 'patient'"):
        export_counts(parties, "ash", test.drop(columns="patient"), one_row_per_patient=True)
    all_rows_result = evaluate_site(parties, "ash", train, all_rows=True)
    assert (all_rows_result.held_out, all_rows_result.scores.records) == (False, len(train))


def test_evaluate_applies_hold_out_to_training_table_only(consortium):
    parties = consortium("open", THREE_SITES)
    parties.study = wardround.Study.load(parties.study).replace(hold_out=0.3)
    parties.tables = {name: table.drop(columns="split") for name, table in parties.tables.items()}
    parties.run_all_rounds()
    holdout_result, separate_table_result = (
        evaluate_site(parties, "ash").scores,
        parties.table[parties.table["clinic"] == "elm"].drop(columns="split"),
    )
    assert 8 < holdout_result.patients < 28
    assert evaluate_site(parties, "ash", home=parties.homes / "elsewhere").scores == holdout_result
    assert evaluate_site(parties, "ash", separate_table_result).scores.records == len(separate_table_result)


def test_evaluate_simulated_model_uses_simulation_test_rows(trained, tiny_encoders, tmp_path):
    table = trained("open", THREE_SITES).table.drop(columns="split")
    run = wardround.simulate(table, tmp_path / "run", compare=False, text="note", **tiny_encoders)["runs"][0]
    result = wardround.evaluate(tmp_path / "run" / "model", table)
    assert result.scores.confusion == run["confusion"]


def test_evaluate_finds_unpinned_study_in_ledger(consortium):
    parties = consortium("open", THREE_SITES)
    lines = parties.study.read_text().splitlines()
    parties.study.write_text("\n".join(line for line in lines if not line.startswith(("weights", "id "))))
    assert not wardround.Study.load(parties.study).id
    parties.run_all_rounds()
    site_table = parties.tables["ash"]
    assert (
        evaluate_site(parties, "ash", site_table.drop(columns="split")).scores.records
        == (site_table["split"] == "test").sum()
    )


def test_evaluate_does_not_mark_colliding_ids_as_held_out(consortium, capsys):
    parties = consortium("open", THREE_SITES)
    train, test = split_table(parties.tables["ash"])
    parties.tables["ash"] = renumber_patients(train)
    parties.run_all_rounds()
    capsys.readouterr()
    result = evaluate_site(parties, "ash", renumber_patients(test))
    assert (result.held_out, result.scores) == (False, evaluate_site(parties, "ash", test).scores)
    output = capsys.readouterr().err
    assert "give them ids of their own" in output
    assert "too small to learn" not in output
    with pytest.raises(DataError, match="give them ids of their own"):
        export_counts(parties, "ash", renumber_patients(test))

    partial_overlap_result = evaluate_site(parties, "ash", renumber_patients(test, train["patient"].nunique() - 2))
    assert (partial_overlap_result.held_out, partial_overlap_result.scores.patients) == (
        True,
        test["patient"].nunique() - 3,
    )
    assert "give them ids of their own" in capsys.readouterr().err
    assert evaluate_site(parties, "ash", test.drop(columns="patient")).scores.records == len(test)
    assert "has no patient ids" in capsys.readouterr().err


def test_evaluate_with_shared_ledger_uses_site_name(consortium, capsys):
    parties = consortium("open", THREE_SITES)
    parties.combine(parties.contribute_all(home=parties.homes / "ash"))
    train, test = split_table(parties.tables["birch"])
    overlapping_table = pd.concat([test.iloc[1:], test.iloc[:1].assign(patient=train["patient"].iloc[0])])
    assert evaluate_site(parties, "ash", overlapping_table).scores.records == len(test)
    assert "were in training at 'birch'" in capsys.readouterr().err
    for name, records in [("birch", len(test) - 1), ("cedar", len(test))]:
        result = wardround.evaluate(
            parties.directory / "model", overlapping_table, name=name, home=parties.homes / "ash"
        )
        assert result.scores.records == records


@pytest.mark.parametrize("ledger", ["ash", "elsewhere"])
def test_evaluate_excludes_reencoded_training_image(consortium, tmp_path, ledger):
    parties = consortium("private", THREE_SITES, hold_out=0.3, enroll=False)
    parties.tables = {name: table.drop(columns="split") for name, table in parties.tables.items()}
    wardround.roster([parties.enroll(name) for name in THREE_SITES], parties.study)
    parties.run_all_rounds()
    site_table, study = parties.tables["ash"], wardround.Study.load(parties.study)
    ids = np.array([*site_table["patient"], *(f"new {number}" for number in range(20))])
    holdout_mask = compute_holdout_mask(ids, study.hold_out, study.seed)
    original = site_table[~holdout_mask[: len(site_table)]].iloc[:1]
    Image.open(original["image"].item()).save(tmp_path / "again.png", compress_level=0)
    table_with_duplicate = pd.concat(
        [site_table, original.assign(image=str(tmp_path / "again.png"), patient=ids[holdout_mask][-1])]
    )
    assert (
        evaluate_site(parties, "ash", table_with_duplicate, home=parties.homes / ledger).scores.records
        == holdout_mask[: len(site_table)].sum()
    )


def test_evaluate_adapted_model_excludes_all_its_training_records(trained, tiny_encoders, tmp_path):
    table = trained("open", THREE_SITES).table
    first_table, second_table = (table[table["clinic"] == name] for name in ("elm", "ash"))
    wardround.simulate(first_table, tmp_path / "run", compare=False, text="note", **tiny_encoders)
    adapted, _ = wardround.adapt(tmp_path / "run" / "model", second_table)
    combined_table = pd.concat([first_table, second_table])
    assert (
        wardround.evaluate(adapted, combined_table.drop(columns="split")).scores.records
        == (combined_table["split"] == "test").sum()
    )
