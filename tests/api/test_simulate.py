import json
import shlex
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import wardround
from tests.support.datasets import CLINICS, read_dataset
from tests.support.neural_networks import build_test_method
from wardround import ConfigurationError, DataError, Model
from wardround.cli import main
from wardround.methods.closed_form import exact
from wardround.simulation import statistics_cache
from wardround.simulation.site_split import split_into_sites

RUN_KEYS = (
    *("method", "modalities", "seed", "sites", "alpha", "site", "privacy", "epsilon", "delta"),
    *("accuracy", "balanced_accuracy", "macro_f1", "bytes_up", "bytes_down", "seconds", "peak_memory_bytes"),
)


@pytest.fixture
def simulate(clinics, tiny_encoders, tmp_path):
    return lambda out, data=clinics, **options: wardround.simulate(data, tmp_path / out, **tiny_encoders | options)


@pytest.mark.slow
def test_model_equals_the_pooled_model_for_any_partition_and_level(simulate, clinics, tmp_path):
    def compute_probabilities(name, **options):
        simulate(name, text="note", compare=False, **options)
        return Model.load(tmp_path / name / "model").predict_proba(clinics)

    pooled = compute_probabilities("pooled", methods="pooled")
    for index, options in enumerate(
        [
            {"sites": 3},
            {"sites": 5, "alpha": 0.1},
            {"sites": 20, "alpha": 0.01},
            {"sites": 20, "alpha": 0.01, "partition": "fedmme"},
            {"site": "clinic"},
            {"sites": 3, "alpha": 0.1, "privacy": "masked"},
            {"sites": 50, "alpha": 0.1, "privacy": "masked"},
        ]
    ):
        np.testing.assert_array_equal(compute_probabilities(str(index), **options), pooled)


def test_results_list_requested_runs_first_and_match_the_saved_model(simulate, clinics, tmp_path):
    results = simulate("out", text="note", site="clinic", methods=["closed-form", "local"])
    runs = results["runs"]
    assert json.loads((tmp_path / "out" / "results.json").read_text()) == results
    assert all(key in run for run in runs for key in RUN_KEYS)
    assert [(run["method"], run["site"]) for run in runs[:6]] == [("closed-form", None)] + [
        ("local", clinic) for clinic in CLINICS
    ]
    added_runs = [(run["method"], run["privacy"], run["modalities"]) for run in runs[6:]]
    assert added_runs == [
        ("pooled", "open", ["image", "text"]),
        ("closed-form", "private", ["image", "text"]),
        ("closed-form", "open", ["image"]),
        ("closed-form", "open", ["text"]),
    ]

    table = pd.read_csv(clinics).assign(prediction=Model.load(tmp_path / "out" / "model").predict(clinics))
    test = table[table["split"] == "test"]
    assert runs[0]["macro_f1"] == pytest.approx(f1_score(test["label"], test["prediction"], average="macro"))
    scores = wardround.evaluate(tmp_path / "out" / "model", clinics).scores
    assert scores.calibration_error.value == pytest.approx(runs[0]["metrics"]["calibration_error"]["value"])


def test_test_records_affect_only_the_calibrated_model(simulate, clinics, tmp_path):
    def train_model(name, *data, **options):
        simulate(name, *data, text="note", compare=False, **options)
        return Model.load(tmp_path / name / "model")

    table = pd.read_csv(clinics)
    table.loc[table["split"] == "test", ["label", "note"]] = "red"
    original, corrupted = train_model("original"), train_model("corrupted", table, image_root=clinics.parent)
    assert original.serialize().checksum == corrupted.serialize().checksum
    calibrated = Model.load(tmp_path / "corrupted" / "calibrated-model")
    assert calibrated.temperature > 1 == original.temperature
    np.testing.assert_array_equal(calibrated.predict(clinics), original.predict(clinics))


def test_simulate_matches_the_file_exchange_in_predictions_and_bytes(consortium, clinics, tmp_path):
    federation = consortium("open")
    files = federation.contribute_all()
    federation.combine(files)
    [run] = wardround.simulate(clinics, tmp_path / "out", study=federation.study, site="clinic", compare=False)["runs"]
    simulation_output, file_exchange_output = (
        wardround.predict(directory / "model", clinics) for directory in (tmp_path / "out", federation.directory)
    )
    pd.testing.assert_frame_equal(simulation_output, file_exchange_output)
    assert run["bytes_up"] == sum(file.stat().st_size for file in files)
    assert run["bytes_down"] == len(files) * (federation.directory / "model" / "model.safetensors").stat().st_size


def test_simulate_trains_a_text_only_model(simulate, clinics, tmp_path):
    table = pd.read_csv(clinics).drop(columns="image").dropna()
    [run] = simulate("out", table, text="note", compare=False)["runs"]
    assert run["modalities"] == ["text"]
    rows = pd.DataFrame({"note": ["mild sky", "today moss", "seen rose"]})
    assert list(Model.load(tmp_path / "out" / "model").predict(rows)) == ["blue", "green", "red"]


def test_predict_identifies_the_images_of_a_directory(simulate, clinics, tmp_path):
    simulate("out", text="note", compare=False)
    by_row = wardround.predict(tmp_path / "out" / "model", clinics, text="").set_index(pd.read_csv(clinics)["image"])
    file_predictions = wardround.predict(tmp_path / "out" / "model", clinics.parent / "images")
    np.testing.assert_allclose(file_predictions["red"], by_row.loc["images/" + file_predictions["image"], "red"])


def test_simulate_scores_each_site_on_its_held_out_patients(simulate, clinics, tmp_path):
    runs = simulate("out", text="note", site="clinic")["runs"]
    table = pd.read_csv(clinics).assign(prediction=Model.load(tmp_path / "out" / "model").predict(clinics))
    sites = table[table["split"] == "test"].groupby("clinic")
    site_test = {run["site"]: run["own_patients"] for run in runs if run["method"] == "local"}
    assert {site: comparison["patients"] for site, comparison in site_test.items()} == sites[
        "patient"
    ].nunique().to_dict()
    for site, test in sites:
        assert site_test[site]["shared"]["accuracy"] == pytest.approx((test["label"] == test["prediction"]).mean())
        gain = site_test[site]["shared"]["accuracy"] - site_test[site]["alone"]["accuracy"]
        assert site_test[site]["ahead"]["accuracy"]["value"] == pytest.approx(gain)


def test_split_into_sites_matches_test_and_training_label_distributions(clinics, tiny_encoders):
    dataset = read_dataset(clinics, build_test_method(tiny_encoders).study)
    comparison = split_into_sites(dataset, dataset.raw_records.held_out, "omnimed", 4, 0.1)
    assert sorted(np.concatenate(list(comparison.test_rows.values()))) == list(range(len(comparison.test)))
    assert sum(len(set(comparison.test.patients[site_test])) for site_test in comparison.test_rows.values()) == len(
        set(comparison.test.patients)
    )
    for site, site_test in comparison.test_rows.items():
        fraction = comparison.sites[site].indicators.sum(axis=0) / comparison.training.indicators.sum(axis=0)
        expected = fraction * comparison.test.count_patients_by_label()
        np.testing.assert_allclose(comparison.test.take(site_test).count_patients_by_label(), expected, atol=1)


@pytest.mark.parametrize("has_multi_site_patients", [False, True])
def test_added_pooled_run_equals_the_requested_one(simulate, clinics, has_multi_site_patients):
    table = pd.read_csv(clinics)
    if has_multi_site_patients:
        table.loc[table["patient"].duplicated(), "clinic"] = "ash"
    options = {"image_root": clinics.parent, "text": "note", "site": "clinic"}
    [added_run] = [run for run in simulate("added", table, **options)["runs"] if run["method"] == "pooled"]
    [requested] = simulate("asked", table, methods="pooled", **options)["runs"]
    assert added_run["metrics"] == requested["metrics"]
    assert added_run.get("same_as_shared", False) != has_multi_site_patients


@pytest.mark.parametrize("privacy", ["masked", "private"])
def test_added_local_runs_reuse_statistics_and_equal_the_requested_ones(simulate, monkeypatch, privacy):
    options = {"text": "note", "site": "clinic", "privacy": privacy}
    requested = simulate("asked", methods="local", **options)["runs"]
    monkeypatch.setattr(statistics_cache, "MIN_CACHED_RECORDS", 1)
    monkeypatch.setattr(exact, "compute_statistics", compute_statistics := Mock(wraps=exact.compute_statistics))
    added_runs = [run for run in simulate("added", **options)["runs"] if run["method"] == "local"]
    assert [run["metrics"] for run in added_runs] == [run["metrics"] for run in requested]
    assert compute_statistics.call_count == len(CLINICS)


def test_multi_label_macro_f1_matches_scikit_learn(simulate, clinics, tmp_path):
    table = pd.read_csv(clinics)
    table["label"] += np.where(table["note"].str.contains("pain", na=False), "|sore", "")
    results = simulate("out", table, image_root=clinics.parent, text="note", site="clinic")
    test, model = table[table["split"] == "test"], Model.load(tmp_path / "out" / "model")
    predicted = pd.Series(model.predict(test, image_root=clinics.parent))
    true_indicators, predicted = (
        cells.str.get_dummies().reindex(columns=model.labels, fill_value=0) for cells in (test["label"], predicted)
    )
    assert results["runs"][0]["macro_f1"] == pytest.approx(f1_score(true_indicators, predicted, average="macro"))
    assert "gets every label right" in (tmp_path / "out" / "report.html").read_text()


def test_recorded_command_reproduces_the_run(clinics, tiny_encoders, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(tiny_encoders["image_encoder"]).parent)
    options = {"text": "note", "sites": 3, "alpha": 0.5, "seed": 4, "mask": False, "compare": False}
    options |= {"label_map": {"red": "dark red"}, "settings": {"shrinkage": 0.5}}
    original_results = wardround.simulate(clinics, **options | tiny_encoders)
    placeholders = {"DATA": str(clinics), "DIR": str(tmp_path / "again")}
    with pytest.raises(SystemExit, match="0"):
        main([placeholders.get(word, word) for word in shlex.split(original_results["repeat"]["command"])[1:]])
    repeated = json.loads((tmp_path / "again" / "results.json").read_text())
    assert "dark red" in original_results["data"]["labels"]
    assert repeated["repeat"] | {"command": ""} == original_results["repeat"] | {"command": ""}


def test_simulate_scores_every_round(simulate, tmp_path):
    [run] = simulate("out", text="note", methods="fedavg", settings={"rounds": 3, "local_epochs": 1}, sites=2)["runs"]
    assert [scores["round"] for scores in run["rounds"]] == [1, 2, 3]
    assert run["rounds"][-1]["macro_f1"] == run["macro_f1"]
    assert "Training loss, round by round" in (tmp_path / "out" / "report.html").read_text()


def test_simulate_resumes_in_a_directory_with_a_tilde(clinics, tiny_encoders, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "out" / "checkpoints").mkdir(parents=True)
    wardround.simulate(clinics, "~/out", text="note", compare=False, **tiny_encoders)
    file_names = {entry.name for entry in (tmp_path / "out").iterdir()}
    assert file_names == {"model", "calibrated-model", "report.html", "results.json"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"site": "clinic", "alpha": 1.0}, ConfigurationError, "Leave out --sites"),
        ({"methods": "fedmagic"}, ConfigurationError, "no method 'fedmagic'"),
        ({"privacy": "open", "epsilon": 1}, ConfigurationError, "has no effect"),
        ({"privacy": "masked", "sites": 2}, ConfigurationError, "Too few sites"),
        ({"label": "finding"}, DataError, "finding"),
    ],
)
def test_simulate_rejects_invalid_options_and_writes_nothing(simulate, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        simulate("out", text="note", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("privacy", "shareable"), [("private", False), ("masked", True)])
def test_simulate_marks_only_private_models_as_not_shareable(privacy, shareable, clinics, tiny_encoders, tmp_path):
    wardround.simulate(clinics, tmp_path, privacy=privacy, text="note", sites=3, compare=False, **tiny_encoders)
    for directory in (tmp_path / "model", tmp_path / "calibrated-model"):
        assert Model.load(directory).shareable is wardround.inspect(directory)["shareable"] is shareable
        card = (directory / "model-card.md").read_text(encoding="utf-8")
        assert ("exact counts and scores were written beside it" not in card) is shareable
        assert "Noise limits" not in card
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert ("not private, and not for sharing" not in report) is shareable
    assert "adapted model" not in report
    assert "noise limits" not in report
    if not shareable:
        study = Model.load(tmp_path / "model").study
        with pytest.raises(wardround.WardroundError, match="simulation of a private study"):
            wardround.evaluate(tmp_path / "model", clinics, study=study, name="ash", out=tmp_path / "ash.evaluation")
