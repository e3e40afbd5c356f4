import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import wardround
from tests.support.servers import mock_server
from wardround import ConfigurationError, EncoderError
from wardround.encoders.weights import compute_weights_digest
from wardround.study import DEFAULT_REPORT_MODEL, EncoderSpec

OFFLINE_SCRIPT = """
import sys, wardround
table, reports = sys.argv[1:]
wardround.init(table, "study.toml", text="note", privacy="open", image_size=56, yes=True)
wardround.contribute(table, "study.toml", "north", "north.update", yes=True)
wardround.combine(["north.update"], "study.toml", "model")
wardround.predict("model", table, "predictions.csv")
wardround.demo("demo", patients=20)
wardround.describe(wardround.data.table_io.read_table(table)[:1], "reports.csv", model=reports, size=64, max_tokens=2)
"""


@pytest.mark.slow
@pytest.mark.network
def test_commands_run_from_a_bundle_without_a_hub_request(tmp_path, clinics):
    wardround.prepare(tmp_path / "packed", reports=DEFAULT_REPORT_MODEL)
    bundle_directory = shutil.move(tmp_path / "packed", tmp_path / "carried")
    assert not any(path.is_symlink() for path in bundle_directory.rglob("*"))
    table = pd.read_csv(clinics)[:24].drop(columns="split")
    table.assign(image=[clinics.parent / image for image in table["image"]]).to_csv(tmp_path / "t.csv", index=False)

    with mock_server(lambda *_: (404, "", {})) as hub:
        hub.RequestHandlerClass = type("Any", (hub.RequestHandlerClass,), {"do_HEAD": hub.RequestHandlerClass.do_GET})
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS_"))
        }
        environment |= {name: str(tmp_path / name) for name in ("HF_HOME", "WARDROUND_CACHE", "WARDROUND_HOME")}
        environment |= {"HF_ENDPOINT": hub.url.removesuffix("/v1"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

        def run_script(**variables):
            command = [sys.executable, "-c", OFFLINE_SCRIPT, "t.csv", DEFAULT_REPORT_MODEL]
            return subprocess.run(command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True)

        unprepared = run_script()
        assert "wardround prepare" in unprepared.stderr
        assert hub.requests
        hub.requests.clear()
        prepared = run_script(WARDROUND_ENCODERS=str(bundle_directory))
        assert prepared.returncode == 0, prepared.stderr
        assert hub.requests == []
    assert len(pd.read_csv(tmp_path / "predictions.csv")) == 24
    assert (tmp_path / "demo/report.html").is_file()
    assert (tmp_path / "reports.csv").is_file()


@pytest.fixture
def bundle(tmp_path, clinics, tiny_encoders, monkeypatch):
    """A study and its bundle, after the encoder's original directory was deleted."""
    source_directory = shutil.copytree(tiny_encoders["image_encoder"], tmp_path / "authors")
    study = wardround.init(
        clinics, tmp_path / "s.toml", privacy="open", image_encoder=str(source_directory), image_size=32, yes=True
    )
    directory = wardround.prepare(tmp_path / "packed", tmp_path / "s.toml")
    shutil.rmtree(source_directory)
    monkeypatch.setenv("WARDROUND_ENCODERS", str(directory))
    return study, directory


def test_compute_weights_digest_finds_a_bundled_encoder_by_its_weights(bundle):
    study, _ = bundle
    assert compute_weights_digest(study.image.model_copy(update={"encoder": "/elsewhere"})) == study.image.weights


def test_compute_weights_digest_rejects_a_damaged_incomplete_or_missing_bundle(bundle, monkeypatch, tmp_path):
    study, directory = bundle
    [weights] = directory.glob("*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(EncoderError, match="not those that were packed"):
        compute_weights_digest(EncoderSpec(encoder=study.image.encoder))
    with pytest.raises(EncoderError, match="nothing is downloaded"):
        compute_weights_digest(EncoderSpec(encoder=str(tmp_path / "absent")))
    monkeypatch.setenv("WARDROUND_ENCODERS", str(tmp_path))
    with pytest.raises(ConfigurationError, match="that `prepare` wrote"):
        compute_weights_digest(study.image)


def test_prepare_rejects_a_directory_of_other_files(tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(ConfigurationError, match="not written by this command"):
        wardround.prepare(tmp_path, overwrite=True)
