"""Every experiment, under both protocols, with tiny encoders and sizes."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wardround
from wardround.cli import main
from wardround.errors import ConfigurationError, DataError
from wardround.methods.registry import METHODS
from wardround.papers import catalog, omnimed, procedures
from wardround.papers.catalog import EXPERIMENTS
from wardround.papers.datasets import write_dataset_b
from wardround.papers.experiment import PublishedValue, Row, TrialResult
from wardround.papers.omnimed import REFERENCE
from wardround.papers.procedures import PUBLISHED_COUNTS, partition_trial
from wardround.papers.runner import Runner
from wardround.papers.tables import format_markdown
from wardround.simulation.partitioning import assign_proportionally
from wardround.study import ImageSpec, TextSpec
from wardround.synthetic.hospitals import write_dataset_a
from wardround.synthetic.notes import CLASSES

# Experiments that vary one setting, of which one row is run.
SWEEPS = ("anti-collapse", "fusion", "grid", "traffic", "costs", "missing-text", "dataset-b")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_dataset_a(tmp_path_factory.mktemp("table") / "a", per_class=8, size=32)


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """Six usable images of each label in the collections' published layouts, among files that must be ignored."""
    directory, rng = tmp_path_factory.mktemp("downloads"), np.random.default_rng(0)
    findings = ["Effusion", "Cardiomegaly", "Cardiomegaly|Effusion", "No Finding"] * 6
    entries = pd.DataFrame({"Image Index": [f"{n:08}_000.png" for n in range(24)], "Finding Labels": findings})
    names = [f"nih/images_001/images/{name}" for name in entries["Image Index"]]
    for number in range(6):
        names += [f"COVID-19_Radiography_Dataset/COVID/{kind}/COVID-{number}.png" for kind in ("images", "masks")]
        names += [f"COVID-19_Radiography_Dataset/Normal/images/Normal-{number}.png"]
        for copy, prefix in (("chest_xray", ""), ("chest_xray/chest_xray", ""), ("chest_xray/__MACOSX", "._")):
            names += [f"{copy}/train/{label}/{prefix}{label}-{number}.jpeg" for label in ("NORMAL", "PNEUMONIA")]
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(255, size=(32, 32), dtype=np.uint8)).save(directory / name)
    entries.to_csv(directory / "nih" / "Data_Entry_2017.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def get_tiny_experiment(tiny_encoders):
    """Returns an experiment by name, with only its encoders, sizes and seeds reduced."""

    def shrink_trial(trial, rounds):
        averages = trial.method != "fedensemble"
        return trial.with_changes(
            image=trial.image and ImageSpec(encoder=tiny_encoders["image_encoder"], size=32),
            text=trial.text and TextSpec(encoder=tiny_encoders["text_encoder"]),
            corpus=replace(trial.corpus, per_label=4),
            start_from=trial.start_from and shrink_trial(trial.start_from, rounds),
            local_epochs=1,
            **{"rounds": rounds} if averages else {},
        )

    def shrink_protocol(protocol, rounds):
        return replace(protocol, adapt_trial=lambda trial: shrink_trial(protocol.adapt_trial(trial), rounds), seeds=())

    def shrink_experiment(name, rounds=1):
        variant = EXPERIMENTS[name]
        return replace(
            variant,
            full=shrink_protocol(variant.full, rounds),
            reduced=shrink_protocol(variant.reduced, rounds),
            seeds=(0,),
        )

    return shrink_experiment


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.mark.parametrize("name", [item.name for item in omnimed.EXPERIMENTS])
@pytest.mark.slow
def test_run_experiment_computes_every_published_measure(get_tiny_experiment, output_directory, table, downloads, name):
    experiment, runner = (
        get_tiny_experiment(name),
        Runner(output_directory, downloads if name == "dataset-b" else table),
    )
    for row in experiment.rows:
        runner.create_setup(experiment.reduced.adapt_trial(row.trial), seed=0)
    if name in SWEEPS:
        experiment = replace(experiment, rows=experiment.rows[-1:] if name != "costs" else experiment.rows[:1])
    results = runner.run_experiment(experiment, experiment.full)
    for row in experiment.rows:
        assert row.trial.settings["tuning"] == "full"
        assert set(row.published) <= set(experiment.measures)
        assert all(math.isfinite(results[row.label][0].measures[measure]) for measure in row.published)
    assert len(results) == len(experiment.rows)


@pytest.mark.parametrize("name", ["starts", "grid", "traffic"])
@pytest.mark.slow
def test_reproduce_writes_table_and_plot(get_tiny_experiment, table, tmp_path, monkeypatch, capsys, name):
    experiment = get_tiny_experiment(name)
    monkeypatch.setitem(catalog.EXPERIMENTS, name, replace(experiment, rows=experiment.rows[:3]))
    with pytest.raises(SystemExit, match="0"):
        main(["reproduce", name, "--data", str(table), "--out", str(tmp_path)])
    results = pd.read_csv(tmp_path / f"{name}-reduced.csv")
    assert set(results["row"]) == {row.label for row in experiment.rows[:3]}
    assert f"{results['mean'][0]:.3f}" in capsys.readouterr().out
    assert Image.open(tmp_path / f"{name}-reduced.png").width > 500


def test_reproduce_lists_experiments_without_name(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["reproduce"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == list(EXPERIMENTS)


@pytest.mark.slow
def test_run_experiment_resumes_and_caches_by_inputs(get_tiny_experiment, table, tmp_path, monkeypatch):
    experiment = replace(get_tiny_experiment("costs", rounds=3), rows=(Row("plain", REFERENCE.with_changes(sites=1)),))
    compute_metrics, rounds = procedures.TrialSetup.compute_metrics, []

    def count_and_interrupt(setup, probabilities):
        rounds.append(True)
        if len(rounds) == 5:
            raise KeyboardInterrupt
        return compute_metrics(setup, probabilities)

    def get_losses(out, data=table, **changes):
        variant = replace(experiment, rows=(Row("row", experiment.rows[0].trial.with_changes(**changes)),))
        return [
            step["training_loss"] for step in Runner(out, data).run_experiment(variant, variant.reduced)["row"][0].steps
        ]

    monkeypatch.setattr(procedures.TrialSetup, "compute_metrics", count_and_interrupt)
    full_run = get_losses(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        get_losses(tmp_path)
    assert (get_losses(tmp_path), len(rounds)) == (full_run, 7)
    assert (get_losses(tmp_path, fusion="concat"), len(rounds)) == (full_run, 7)
    assert get_losses(tmp_path, fusion="gated") != full_run
    pd.read_csv(table).assign(note="other words").to_csv(table.with_name("edited.csv"), index=False)
    assert get_losses(tmp_path, table.with_name("edited.csv")) != full_run


@pytest.mark.slow
def test_scaffold_adamw_has_oversized_controls_and_is_unregistered(get_tiny_experiment, output_directory, table):
    def compute_control_norm(row):
        setup = Runner(output_directory, table).create_setup(experiment.reduced.adapt_trial(row.trial), seed=0)
        tensors = procedures.run_federation(setup.method, partition_trial(setup.training, setup.trial)).state.tensors
        return math.sqrt(sum((tensor**2).sum() for name, tensor in tensors.items() if name.startswith("control/")))

    experiment = get_tiny_experiment("scaffold")
    _, published, corrected = experiment.rows
    assert compute_control_norm(corrected) <= 1 < 100 < compute_control_norm(published)
    assert published.trial.method not in METHODS


def test_partition_trial_removes_notes_at_other_sites(get_tiny_experiment, output_directory, table):
    experiment = get_tiny_experiment("missing-text")
    setup = Runner(output_directory, table).create_setup(
        experiment.reduced.adapt_trial(experiment.rows[0].trial), seed=0
    )
    setup.training.get_features("text")
    sites = partition_trial(setup.training, replace(setup.trial, alpha=100))
    assert [bool(dataset.get_features("text").any()) for dataset in sites.values()] == [True, True, False, False, True]


@pytest.mark.parametrize("counts", PUBLISHED_COUNTS.values())
def test_assign_proportionally_reproduces_published_counts(counts):
    targets = np.random.default_rng(0).permutation(np.repeat(np.arange(5), np.sum(counts, axis=0)))
    sites = assign_proportionally(targets, np.array(counts), np.random.default_rng(0))
    assert [np.bincount(targets[sites == site], minlength=5).tolist() for site in range(5)] == counts


def test_compute_nominal_traffic_matches_published_values():
    volumes = [procedures.compute_nominal_traffic(sites, 8, 153_935_621) / 2**30 for sites in (3, 5, 10, 20)]
    assert volumes == pytest.approx([27.5, 45.9, 91.8, 183.5], abs=0.05)


def test_format_markdown_shows_mean_deviation_and_published_value():
    rows = (
        Row("a", REFERENCE, macro_f1=PublishedValue(0.6, 0.1)),
        Row("b", REFERENCE, macro_f1=PublishedValue.from_range(0.1, 0.3)),
    )
    experiment = replace(EXPERIMENTS["methods"], rows=rows)
    results = {
        "a": [TrialResult({"macro_f1": 0.703}), TrialResult({"macro_f1": 0.591})],
        "b": [TrialResult({"macro_f1": 0.5})],
    }
    text = " ".join(format_markdown(experiment, experiment.full, results).split())
    assert "| a | 0.647 ± 0.079 | 0.600 ± 0.100 | | b | 0.500 | 0.100 to 0.300 |" in text


def test_write_dataset_b_takes_each_label_from_its_collection(downloads, tmp_path):
    write_dataset_b(downloads, tmp_path / "b.csv", per_label=6)
    built_table = pd.read_csv(tmp_path / "b.csv")
    origins = {
        "Normal": r"/NORMAL/NORMAL-",
        "Pneumonia": r"/PNEUMONIA/PNEUMONIA-",
        "COVID-19": r"/COVID/images/",
        "Pleural Effusion": r"(?:00|04|08|12|16|20)_000",
        "Cardiomegaly": r"(?:01|05|09|13|17|21)_000",
    }
    for label in CLASSES:
        images = built_table["image"][built_table["label"] == label]
        assert images.str.contains(origins[label]).sum() == images.str.rsplit("/").str[-1].nunique() == 6
    assert built_table["split"].tolist() == ["train"] * 24 + ["test"] * 6
    with pytest.raises(DataError, match="Pneumonia: 6, from Kermany"):
        write_dataset_b(downloads, tmp_path / "more.csv", per_label=7)


def test_reproduce_rejects_invalid_input(table, tmp_path):
    pd.read_csv(table).drop(columns="note").to_csv(table.with_name("bare.csv"), index=False)
    for name, out, data, error_class, message in (
        ("fig-2", tmp_path, table, ConfigurationError, "no experiment 'fig-2'"),
        ("methods", tmp_path, None, ConfigurationError, "needs --data"),
        ("methods", tmp_path, table.with_name("bare.csv"), DataError, "needs notes"),
        ("methods", table.parent, table, ConfigurationError, "not written by this command"),
        ("dataset-b", tmp_path, table, ConfigurationError, "is not a directory"),
    ):
        with pytest.raises(error_class, match=message):
            wardround.reproduce(name, out, data=data)
