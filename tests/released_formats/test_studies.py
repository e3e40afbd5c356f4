"""Files exchanged under 0.1.0 still combine, and studies that it left unfinished continue."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from safetensors import safe_open

import wardround
from tests.released_formats.support import SITES, assert_predictions_match, read_json

pytestmark = pytest.mark.usefixtures("fixture_copy")


def get_paths(study_name, suffix):
    return [Path("studies", study_name, f"{site}.{suffix}") for site in SITES]


def finish_study(study_name, sites=SITES, table_suffix=""):
    """Run the remaining rounds by file exchange, and return the model."""
    study, state, model = f"studies/{study_name}/study.toml", Path("studies", study_name, "state.bin"), None
    while model is None:
        options = {"state": state if state.exists() else None, "yes": True, "overwrite": True}
        updates = [
            wardround.contribute(
                f"data/{site}{table_suffix}.csv", study, site, f"{site}.update", home=f"homes/{site}", **options
            )
            for site in sites
        ]
        model = wardround.combine(updates, study, "model", state=state)
    return model


def get_study_epsilon(study_name):
    fingerprint = wardround.inspect(f"studies/{study_name}/study.toml")["protocol_fingerprint"]
    return wardround.ledger(home="homes/north")["sites"]["north"]["studies"][fingerprint]["epsilon"]


@pytest.mark.parametrize("name", ["private", "masked", "open", "multi-label-private", "multi-label-open"])
def test_combine_updates_reproduces_model(name):
    model = wardround.combine(get_paths(name, "update"), f"studies/{name}/study.toml", "model")
    assert_predictions_match(model, f"studies/{name}/model/predictions.csv")


def test_combine_default_encoder_updates_uses_shipped_basis(monkeypatch):
    monkeypatch.delenv("WARDROUND_ENCODERS")
    model = wardround.combine(get_paths("default-encoder", "update"), "studies/default-encoder/study.toml", "model")
    assert_predictions_match(model, "studies/default-encoder/model/predictions.csv", tolerance=2e-3)


@pytest.mark.parametrize("name", ["refine-private", "refine-masked"])
def test_combine_last_round_with_state_reproduces_model(name):
    directory = Path("studies", name)
    model = wardround.combine(
        get_paths(name, "update"), directory / "study.toml", "model", state=directory / "state.bin"
    )
    assert_predictions_match(model, directory / "model/predictions.csv")


@pytest.mark.parametrize("name", ["private", "open", "multi-label-private", "multi-label-open"])
def test_combine_evaluations_reproduces_calibrated_model(name):
    model = wardround.combine(get_paths(name, "counts"), f"studies/{name}/study.toml", "model")
    assert_predictions_match(model, f"studies/{name}/calibrated-model/predictions.csv")


def test_roster_accepts_cards():
    study = Path("studies/enrolled/study.toml")
    expected = wardround.inspect(study)["fingerprint"]
    study.write_text(study.read_text(encoding="utf-8").partition("[[roster]]")[0], encoding="utf-8")
    wardround.roster(get_paths("enrolled", "card"), study)
    assert wardround.inspect(study)["fingerprint"] == expected


@pytest.mark.parametrize("name", ["private", "masked"])
def test_repeated_commands_return_stored_files_without_spending(name):
    study, initial_ledger = f"studies/{name}/study.toml", wardround.ledger(home="homes/east")
    wardround.enroll("data/east.csv", study, "east", "east.card", home="homes/east", yes=True)
    wardround.contribute("data/east.csv", study, "east", "east.update", home="homes/east", yes=True)
    assert wardround.inspect("east.card") == wardround.inspect(f"studies/{name}/east.card")
    assert Path("east.update").read_bytes() == Path("studies", name, "east.update").read_bytes()
    assert wardround.ledger(home="homes/east") == initial_ledger


def test_withdrawal_and_second_updates_finish_study():
    study, expected_path = "studies/withdrawal/study.toml", "studies/withdrawal/model/predictions.csv"
    options = {"without": ["west"], "withdrawals": ["studies/withdrawal/west.withdrawal"], "yes": True}
    update = wardround.contribute("data/north.csv", study, "north", "north.update", **options)
    updates = [update, *get_paths("withdrawal", "second-update")[1:]]
    assert_predictions_match(wardround.combine(updates, study, "model", without=["west"]), expected_path)
    with pytest.raises(wardround.WardroundError, match="withdr"):
        wardround.contribute("data/west.csv", study, "west", "west.update", home="homes/west", yes=True)


@pytest.mark.parametrize("name", ["enrolled", "refine-private-round-1"])
def test_private_study_continues_with_remaining_budget(name):
    assert 0 < get_study_epsilon(name) < 3.9
    assert finish_study(name).sites == tuple(sorted(SITES))
    assert get_study_epsilon(name) == pytest.approx(4)


def test_new_update_combines_with_stored_masked_updates():
    """The masks cancel only if key derivation and the masked message are unchanged."""
    shutil.rmtree("homes/north/studies")  # the copies of the updates that were sent
    with closing(sqlite3.connect("homes/north/ledger.sqlite")) as connection, connection:
        connection.execute("DELETE FROM entries WHERE kind = 'update'")
    study = "studies/masked/study.toml"
    update = wardround.contribute("data/north.csv", study, "north", "north.update", yes=True)
    model = wardround.combine([update, *get_paths("masked", "update")[1:]], study, "model")
    assert_predictions_match(model, "studies/masked/model/predictions.csv", tolerance=2e-3)


def test_masked_study_continues_to_recorded_model():
    model = finish_study("refine-masked-round-1")
    assert_predictions_match(model, "studies/refine-masked-round-1/final-predictions.csv", tolerance=2e-3)


def test_scaffold_study_continues_with_site_memory():
    model = finish_study("scaffold-round-1", SITES[:2], "-notes")
    # Another dropout sequence changes these probabilities by about 0.02, and losing the memory by about 0.06.
    assert_predictions_match(model, "studies/scaffold-round-1/final-predictions.csv", tolerance=0.03)


def test_simulate_resumes_from_checkpoint():
    with safe_open(next(Path("interrupted-simulation/checkpoints").iterdir()), "numpy") as checkpoint:
        (first_round,) = json.loads(checkpoint.metadata()["wardround"])["header"]["rounds"]
    options = {"study": "studies/scaffold-round-1/study.toml", "site": "hospital", "compare": False, "calibrate": False}
    wardround.simulate("data/pooled-notes.csv", "interrupted-simulation", **options)
    rounds = read_json("interrupted-simulation/results.json")["runs"][0]["rounds"]
    assert len(rounds) == 2
    assert rounds[0]["seconds"] == first_round["seconds"]  # a repeated round would have another duration


def test_network_run_resumes_from_journal():
    """The coordinator stopped in the last round with every update delivered, so no site needs to connect."""
    model = wardround.network.run("studies/network/kits/coordinator", "model", timeout=5, evaluate=False)
    assert_predictions_match(model, "studies/network/final-predictions.csv")
