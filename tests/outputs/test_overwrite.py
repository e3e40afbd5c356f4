"""`overwrite` replaces an output as a whole, and never an input, a ledger or a file of the user's."""

import shutil

import pandas as pd
import pytest

import wardround
from tests.support.datasets import CLINICS
from wardround import ConfigurationError, Model, network


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def simulate(clinics, tiny_encoders):
    options = {"text": "note", "sites": 3, "compare": False, **tiny_encoders}
    return lambda out, **overrides: wardround.simulate(clinics, out, **options | overrides)


def test_simulate_removes_stale_files_and_keeps_user_files(simulate, tmp_path):
    out = tmp_path / "run"
    simulate(out)
    (out / "checkpoints").mkdir()
    user_files = {"notes.txt", "model/notes.txt", "checkpoints/mine.safetensors"}
    for name in (*user_files, "model/report.html", f"checkpoints/fedavg-{'0' * 16}.safetensors"):
        (out / name).write_text("earlier")
    assert (out / "calibrated-model").is_dir()
    simulate(out, calibrate=False, overwrite=True)
    expected = {"results.json", "report.html", "model/model.safetensors", "model/model-card.md"}
    assert set(read_tree(out)) == expected | user_files
    assert not (out / "calibrated-model").exists()


def test_simulate_rejects_foreign_results_and_linked_subdirectories(simulate, tmp_path):
    (tmp_path / "results.json").write_text('{"accuracy": 0.9}')
    with pytest.raises(ConfigurationError, match="not written by this command"):
        simulate(tmp_path, overwrite=True)
    simulate(tmp_path / "run", calibrate=False)
    (tmp_path / "run" / "model").rename(tmp_path / "deployed")
    (tmp_path / "run" / "model").symlink_to(tmp_path / "deployed")
    with pytest.raises(ConfigurationError, match="symbolic link"):
        simulate(tmp_path / "run", overwrite=True)


@pytest.mark.slow
@pytest.mark.network
def test_demo_removes_the_files_of_an_earlier_private_demo(tmp_path):
    out = tmp_path / "demo"
    wardround.demo(out, patients=20)
    earlier_files = {*out.glob("exchange/*.card.json"), *out.glob("hospitals/*/home/studies/*/*")}
    (out / "hospitals" / "notes.txt").write_text("mine")
    wardround.demo(out, patients=20, privacy="open", overwrite=True)
    assert len(earlier_files) > 3
    assert not any(path.exists() for path in earlier_files)
    assert (out / "hospitals" / "notes.txt").read_text() == "mine"


def test_adapt_removes_the_report_of_the_model_that_it_replaces(consortium):
    federation = consortium("open", CLINICS[:2])
    model = federation.run_all_rounds()
    assert (federation.directory / "model" / "report.html").is_file()
    wardround.adapt(model, federation.tables["ash"], federation.directory / "model", overwrite=True)
    assert set(read_tree(federation.directory / "model")) == {"model.safetensors", "model-card.md"}


def test_provision_removes_the_kit_of_a_dropped_site_and_keeps_the_rounds(consortium, tmp_path):
    study, out = consortium("open").study, tmp_path / "kits"
    network.provision(study, out, host="localhost", sites=["ash", "birch"])
    (out / "coordinator" / "rounds").mkdir()
    network.provision(study, out, host="localhost", sites=["ash"], overwrite=True)
    assert {path.name for path in out.iterdir()} == {"ash", "coordinator"}
    assert (out / "coordinator" / "rounds").is_dir()


def test_prepare_removes_an_unlisted_encoder_but_not_its_own_source(consortium, tiny_encoders, tmp_path):
    study, out = consortium("open").study, tmp_path / "encoders"
    extra = shutil.copytree(tiny_encoders["image_encoder"], tmp_path / "extra")
    (extra / "processor_config.json").write_text("{}")
    wardround.prepare(out, study, encoders=str(extra))
    [bundled] = out.glob("extra-*")
    with pytest.raises(ConfigurationError, match="is an input"):
        wardround.prepare(out, study, encoders=str(bundled), overwrite=True)
    wardround.prepare(out, study, overwrite=True)
    assert not bundled.exists()


def test_output_cannot_replace_an_input_or_a_protected_file(consortium, tiny_encoders, tmp_path):
    encoder = shutil.copytree(tiny_encoders["image_encoder"], tmp_path / "encoder")
    federation = consortium("masked", CLINICS[:3], image_encoder=str(encoder))
    federation.run_all_rounds()
    model_directory, table = federation.directory / "model", tmp_path / "table.csv"
    kits = network.provision(federation.study, tmp_path / "kits", host="localhost")
    images = [shutil.copy(federation.table["image"][0], tmp_path / name) for name in ("scan.png", "scan")]
    pd.DataFrame({"image": images, "note": "sky", "label": "blue"}).to_csv(table, index=False)
    (tmp_path / "hard-link.csv").hardlink_to(table)
    targets = [
        table,
        tmp_path / "hard-link.csv",
        *images,
        *model_directory.iterdir(),
        *encoder.iterdir(),
        *kits["ash"].iterdir(),
        *(path for path in (federation.homes / "ash").rglob("*") if path.is_file()),
    ]
    for index, target in enumerate(list(targets)):
        targets.append(tmp_path / f"link-{index}")
        targets[-1].symlink_to(target)
    model, original_files = Model.load(model_directory), read_tree(tmp_path)
    for target in targets:
        with pytest.raises(ConfigurationError, match=r"is an input|no output may replace"):
            wardround.predict(model, table, target, overwrite=True)
    for source in (model, model_directory, model_directory / "model.safetensors"):
        with pytest.raises(ConfigurationError, match="is an input"):
            wardround.adapt(source, table, model_directory, overwrite=True)
    with pytest.raises(ConfigurationError, match="holds an encoder"):
        model.save(encoder, overwrite=True)
    assert read_tree(tmp_path) == original_files
    with pytest.raises(ConfigurationError, match="ledger"):
        federation.contribute("ash", federation.homes / "ash" / "ledger.sqlite", overwrite=True)
    assert (
        federation.contribute("ash", "again.update").read_bytes() == (federation.directory / "ash.update").read_bytes()
    )
