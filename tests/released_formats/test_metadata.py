"""Fingerprints, headers, ledgers and results written by 0.1.0 keep their meaning."""

import pandas as pd
import pytest

import wardround
from tests.released_formats.support import FIXTURE_DIRECTORY, SITES, assert_contains, read_json
from wardround.evaluation.results import Results
from wardround.report.page import render_report_page

pytestmark = pytest.mark.usefixtures("fixture_copy")

EXPECTED_LEDGERS = read_json(FIXTURE_DIRECTORY / "expected-ledgers.json")
DISPLAY_ONLY_KEYS = ("sharing", "holds", "tensors")


def test_inspect_returns_recorded_fields():
    for path, fields in read_json("expected-inspections.json").items():
        if not path.startswith("neural-models/"):
            expected = {key: value for key, value in fields.items() if key not in DISPLAY_ONLY_KEYS}
            assert_contains(wardround.inspect(path), expected, path)


@pytest.mark.parametrize("home", EXPECTED_LEDGERS)
def test_ledger_returns_recorded_spend(home):
    assert_contains(
        wardround.ledger(home=home), {key: EXPECTED_LEDGERS[home][key] for key in ("cap", "delta", "sites")}
    )


def test_ledger_enforces_cap_including_recorded_spend():
    home = "default-cap-homes/north"  # has spent ε = 4 of 10, so ε = 9.5 fits only an empty ledger
    options = {"label": "label", "labels": wardround.Study.load("studies/private/study.toml").labels, "yes": True}
    wardround.init("data/north.csv", "new.toml", epsilon=9.5, image_encoder="tiny/vit", image_size=32, **options)
    with pytest.raises(wardround.WardroundError, match="cap"):
        wardround.enroll("data/north.csv", "new.toml", "north", "north.card", home=home, yes=True)
    wardround.enroll("data/north.csv", "new.toml", "north", "north.card", home="empty-home", yes=True)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("home", ["homes/{site}", "empty-home"])
def test_evaluate_scores_recorded_held_out_patients(site, home):
    """With the site's ledger its digests identify the training patients; without it, the study's `hold_out` does."""
    table = pd.read_csv(f"data/{site}.csv", dtype=str, keep_default_na=False)
    table["patient_copy"] = table["patient"]
    options = {"by": "patient_copy", "image_root": "data", "home": home.format(site=site)}
    evaluation = wardround.evaluate("studies/private/model", table, **options)
    assert set(evaluation.groups["patient_copy"]) == set(read_json("expected-held-out-patients.json")[site])


def test_evaluate_excludes_patients_that_trained_simulated_model():
    table = pd.read_csv("data/pooled.csv", dtype=str, keep_default_na=False)
    evaluation = wardround.evaluate("simulation/model", table.drop(columns="split"), image_root="data")
    assert evaluation.scores.patients == table["patient"][table["split"] == "test"].nunique()


@pytest.mark.parametrize("directory", ["simulation", "studies/private/calibrated-model", "studies/masked/model"])
def test_results_render_as_report(directory):
    results = read_json(f"{directory}/results.json")
    assert results["repeat"]["model"] in render_report_page(Results.model_validate(results))


@pytest.mark.parametrize("path", sorted(FIXTURE_DIRECTORY.rglob("results.json")), ids=lambda path: path.parent.name)
def test_results_round_trip_through_schema(path):
    expected = read_json(path)
    actual = Results.model_validate(expected).model_dump(mode="json")
    # The only keys that were added after 0.1.0.
    assert actual["data"].pop("simulated_private") is False
    if actual["checks"]:
        assert actual["checks"]["notes"].pop("uses_encoder") is False
    assert actual == expected
