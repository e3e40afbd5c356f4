import json

import pytest

from wardround.cli import main
from wardround.encoders import hardware
from wardround.encoders.optimized.kernels import Linear


@pytest.fixture(autouse=True)
def skip_timing(monkeypatch):
    monkeypatch.setattr(hardware, "MIN_TIMED_SECONDS", 0)
    monkeypatch.setattr(hardware, "SAMPLE_COUNT", 2)
    monkeypatch.setenv("WARDROUND_DEVICE", "cpu")


@pytest.mark.network
def test_hardware_default_encoders_agree_with_the_reference(capsys, monkeypatch):
    monkeypatch.setenv("WARDROUND_PRECISION", "float32")
    with pytest.raises(SystemExit) as exit_info:
        main(["hardware", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (exit_info.value.code, report["device"], report["precision"]) == (0, "cpu", "float32")
    assert [trial["modality"] for trial in report["encoders"]] == ["image", "text"]
    assert all(trial["difference"] < 1e-4 and trial["per_second"] > 0 for trial in report["encoders"])


@pytest.mark.parametrize("factor", [0.5, float("nan")])
@pytest.mark.network
def test_hardware_fails_on_an_incorrect_matrix_product(capsys, monkeypatch, tmp_path, factor):
    (tmp_path / "study.toml").write_text('labels = ["a", "b"]\n[text]\n')
    multiply = Linear.__call__
    monkeypatch.setattr(Linear, "__call__", lambda layer, rows: multiply(layer, rows) * factor)
    with pytest.raises(SystemExit, match="differ from the reference"):
        main(["hardware", "--study", str(tmp_path / "study.toml")])
    assert "NO" in capsys.readouterr().out
