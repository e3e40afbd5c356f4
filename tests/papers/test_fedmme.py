"""FedMME's experiments, with small encoders and a mock vision-language model."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wardround
from tests.support.servers import build_completion, decode_request_image, mock_server
from wardround.cli import main
from wardround.errors import ConfigurationError, DataError
from wardround.methods.registry import build_method
from wardround.methods.sgd import SgdTrainer
from wardround.papers import catalog, fedmme
from wardround.papers.datasets import read_public_corpus
from wardround.papers.experiment import PublicCorpus, ZeroShotTrial
from wardround.study import ImageSpec, Study

SERVED = {"model": "mock for blood", "served": True, "size": 64}


@pytest.fixture(scope="module")
def bloodmnist(tmp_path_factory):
    """Eight classes of unequal size. An image's first pixel is its label."""
    rng, arrays = np.random.default_rng(0), {}
    for split, min_count in (("train", 6), ("test", 2)):
        labels = np.repeat(np.arange(8), min_count * np.array([3, 1, 1, 1, 1, 1, 1, 1]))
        images = rng.integers(255, size=(len(labels), 64, 64, 3), dtype=np.uint8)
        images[:, 0, 0, 0] = labels
        arrays |= {f"{split}_images": images, f"{split}_labels": labels}
    np.savez(path := tmp_path_factory.mktemp("blood") / "blood.npz", **arrays)
    return path


@pytest.fixture
def run_rows(bloodmnist, tiny_encoders, tmp_path, monkeypatch):
    """Runs some rows of an experiment. The mock classifies only basophils and platelets correctly."""

    def shrink_trial(trial):
        trial = fedmme.reduce_trial(trial)
        if isinstance(trial, ZeroShotTrial):
            return trial.with_changes(reports=trial.reports | SERVED)
        if trial.text:
            changes = {
                "encoder": tiny_encoders["text_encoder"],
                "reports": trial.text.reports.model_copy(update=SERVED),
            }
            trial = trial.with_changes(text=trial.text.model_copy(update=changes))
        trial = trial.with_changes(
            image=trial.image and ImageSpec(encoder=tiny_encoders["image_encoder"], size=16), sites=2
        )
        trial = trial.with_changes(cycles=1, steps=1) if "steps" in trial.settings else trial
        return trial.with_changes(local_epochs=1, channels=2) if trial.settings else trial

    def reproduce(name, rows=slice(None)):
        experiment = catalog.EXPERIMENTS[name]
        experiment = replace(
            experiment, rows=experiment.rows[rows], reduced=replace(experiment.reduced, adapt_trial=shrink_trial)
        )
        monkeypatch.setitem(catalog.EXPERIMENTS, name, experiment)
        [(markdown_path, results)] = wardround.reproduce(name, tmp_path / "out", data=bloodmnist, seed=0).items()
        return markdown_path, results.set_index(["row", "measure"])

    replies = {0: "A basophil.", 7: "Platelet | <b>", 1: "I'm sorry, I can't help.", 2: "A round cell."}
    with mock_server(
        lambda request, _: build_completion(replies.get(decode_request_image(request)[0, 0, 0], "Basophil"))
    ) as server:
        monkeypatch.setenv("WARDROUND_REPORT_SERVER", server.url)
        yield reproduce


@pytest.mark.slow
@pytest.mark.network
def test_table_1_runs_every_method_and_shares_teachers(run_rows, monkeypatch):
    trained, train = [], SgdTrainer.run_epochs
    monkeypatch.setattr(SgdTrainer, "run_epochs", lambda self: trained.append(self.site.name) or train(self))
    _, results = run_rows("fedmme-blood", slice(14, None))
    assert len(trained) == 2 * 3  # the five baselines together, and FedMME with each vote
    assert len(results) == 11 * 2 and results["mean"].between(0, 1).all() and set(results["seeds"]) == {1}
    assert results.loc[("α 0.1, FedMME", "accuracy"), "paper"] == "0.681"
    assert results.loc["The vision-language model alone", "mean"].tolist() == [8 / 20, 2 / 8]


@pytest.mark.slow
def test_reproduce_runs_selected_cells_and_prints_results_json_keys(bloodmnist, tmp_path, capsys):
    options = "--method fedensemble --alpha 0.3 --seed 4 --set local_epochs=1 --set channels=2 --json"
    with pytest.raises(SystemExit, match="0"):
        main(["reproduce", "fedmme-blood", "--data", str(bloodmnist), "--out", str(tmp_path), *options.split()])
    [run] = json.loads(capsys.readouterr().out)["runs"]
    assert (run["method"], run["alpha"], run["seed"], run["settings"]["local_epochs"]) == ("fedensemble", 0.3, 4, 1)
    assert run["accuracy"] == np.trace(run["confusion"]) / 20 == run["measures"]["accuracy"]
    assert run["bytes_up"] > 0 and run["paper"]["accuracy"]["value"] == pytest.approx(0.7103)
    [markdown_path] = tmp_path.glob("*.md")
    assert markdown_path.name != "fedmme-blood-reduced.md" and "local_epochs=1" in markdown_path.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "fedprox"}, "--method fedprox matches no row.*fedisca"),
        ({"alpha": 0.5}, "--alpha 0.5 matches no row.*0.3"),
        ({"methods": "dafl", "rows": "α 0.3, DENSE"}, "No row matches"),
        ({"methods": "fedavg", "settings": {"cycles": 1}}, "cycles: there is no such setting"),
    ],
)
def test_reproduce_rejects_invalid_selection(bloodmnist, tmp_path, options, message):
    with pytest.raises(ConfigurationError, match=message):
        wardround.reproduce("fedmme-blood", tmp_path, data=bloodmnist, **options)


@pytest.mark.slow
def test_simulate_trains_shared_teachers_once(bloodmnist, tmp_path, monkeypatch):
    trained, train = [], SgdTrainer.run_epochs
    monkeypatch.setattr(SgdTrainer, "run_epochs", lambda self: trained.append(self.site.name) or train(self))
    settings = {"recipe": "fedmme", "stem": "small", "channels": 2, "local_epochs": 1}
    options = {"methods": ["fedensemble", "fedavg"], "settings": settings, "sites": 2, "image_size": 16}
    results = wardround.simulate(bloodmnist, tmp_path / "out", **options)
    assert len(trained) == 2 and [run["method"] for run in results["runs"]] == options["methods"]
    assert results["encoders"]["image"]["encoder"] == "builtin:random-features"


@pytest.mark.network
def test_write_cases_shows_images_prompt_and_escaped_reports(run_rows):
    markdown_path, _ = run_rows("fedmme-blood-case")
    text = markdown_path.read_text()
    assert "Prompt: This is a microscope image" in text and "Report generated by mock" in text
    assert "| eosinophil | (none) |" in text and r"| platelet | Platelet \| &lt;b&gt; |" in text
    assert Image.open(markdown_path.with_name(f"{markdown_path.stem}-images.png")).size == (8 * 224, 224)


@pytest.mark.parametrize("experiment", fedmme.EXPERIMENTS, ids=lambda experiment: experiment.name)
def test_trials_of_both_protocols_are_valid_and_distinct(experiment):
    assert experiment not in catalog.get_experiments("all")
    for protocol in (experiment.full, experiment.reduced):
        trials = [protocol.adapt_trial(row.trial) for row in experiment.rows]
        assert len(set(map(repr, trials))) == len(trials)
        for trial in trials:
            fields = {"image": trial.image, "text": trial.text, "method": {"name": trial.method, **trial.settings}}
            settings = build_method(Study(labels=("0", "1"), privacy={"level": "open"}, **fields)).settings
            if protocol is experiment.full and trial.settings:
                assert (settings.initial_learning_rate, settings.batch_size, settings.channels) == (1e-3, 128, 64)


def test_read_public_corpus_samples_nested_stratified_subsets(bloodmnist):
    small, large = (
        read_public_corpus(PublicCorpus("blood", class_count=8, training_count=n, test_count=10), bloodmnist)
        for n in (20, 40)
    )
    assert np.bincount(small.labels[~small.held_out].astype(int)).tolist() == [6] + [2] * 7
    assert np.bincount(small.labels[small.held_out].astype(int)).tolist() == [3] + [1] * 7
    assert set(small.rows) < set(large.rows)
    with pytest.raises(DataError, match="derma data set has 0 to 6"):
        read_public_corpus(PublicCorpus("derma", class_count=7), bloodmnist)


def create_empty_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()


def test_read_public_corpus_deduplicates_rsna_patients(tmp_path):
    corpus = PublicCorpus("rsna", class_count=2)
    with pytest.raises(DataError, match=r"has no stage_2_detailed_class_info\.csv"):
        read_public_corpus(corpus, tmp_path)
    kinds = ["Normal", "Lung Opacity", "No Lung Opacity / Not Normal"] * 10
    table = pd.DataFrame({"patientId": [f"p{n}" for n in range(30)], "class": kinds})
    pd.concat([table, table[1::3]]).to_csv(tmp_path / "stage_2_detailed_class_info.csv", index=False)
    create_empty_files(tmp_path, "stage_2_train_images/" + table["patientId"] + ".dcm")
    records = read_public_corpus(corpus, tmp_path)
    assert (len(records), (records.labels == "1").sum(), records.held_out.sum()) == (30, 20, 3)


def test_read_public_corpus_keeps_diabetic_split(tmp_path):
    for first, split, file in ((0, "train", "trainLabels.csv"), (5, "test", "retinopathy_solution.csv")):
        names = [f"{first + n}_{eye}" for eye in ("left", "right") for n in range(5)]
        pd.DataFrame({"image": names, "level": [*range(5)] * 2}).to_csv(tmp_path / file, index=False)
        create_empty_files(tmp_path, [f"{split}/{name}.jpeg" for name in names])
    records = read_public_corpus(PublicCorpus("diabetic", class_count=5), tmp_path)
    assert [path.parent.name == "test" for path in records.images] == records.held_out.tolist()
    assert (len(records), len(set(records.patients))) == (20, 10)
