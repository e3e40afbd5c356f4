import inspect
import shutil
from dataclasses import replace

import pytest

from benchmarks import __main__ as cli
from benchmarks import measurements
from benchmarks.harness import Options
from benchmarks.measurements import Measurement, render_page
from benchmarks.registry import BENCHMARKS, load_benchmark


@pytest.fixture
def measurement_directory(tmp_path, monkeypatch):
    """A copy of the recorded measurements, with the page redirected to `tmp_path`."""
    directory = shutil.copytree(measurements.MEASUREMENT_DIRECTORY, tmp_path / "measurements")
    monkeypatch.setattr(measurements, "MEASUREMENT_DIRECTORY", directory)
    monkeypatch.setattr(cli, "PAGE_PATH", tmp_path / "benchmarks.md")
    return directory


def test_page_is_current():
    assert measurements.PAGE_PATH.read_text("utf-8") == render_page(), "run `python -m benchmarks page`"


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS)
def test_load_benchmark_returns_function_with_title_and_method(name):
    title, _, method = inspect.getdoc(load_benchmark(name)).partition("\n\n")
    assert "\n" not in title
    assert method


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", ["decoding", "scaling-files", "network-sizing"])
def test_quick_benchmark_yields_rectangular_table(name, tmp_path):
    header, *rows = load_benchmark(name)(Options(tmp_path, quick=True))
    assert {len(row) for row in rows} == {len(header)}


def test_record_stores_table_with_provenance_and_regenerates_page(measurement_directory, monkeypatch):
    def measure_example(options):
        """Example title.

        Method with "quotes", a \\ and ε.
        """
        yield ["Clock", "Value"]
        yield [str(options.cpu_time), "12.5 s"]

    monkeypatch.setattr(cli, "load_benchmark", lambda _: measure_example)
    monkeypatch.setattr(cli, "describe_hardware", lambda: "a test CPU")
    cli.main(["decoding", "--cpu-time", "--record"])

    stored = Measurement.load(measurement_directory / "decoding.toml")
    assert replace(stored, version="") == Measurement(
        title="Example title",
        command="python -m benchmarks decoding --cpu-time",
        hardware="a test CPU",
        version="",
        method='Method with "quotes", a \\ and ε.',
        rows=[["Clock", "Value"], ["True", "12.5 s"]],
    )
    page = cli.PAGE_PATH.read_text("utf-8")
    assert f"| True | 12.5 s |\n\nMeasured with wardround {stored.version} on a test CPU" in page


def test_quick_run_cannot_be_recorded():
    with pytest.raises(SystemExit):
        cli.parse_arguments(["decoding", "--quick", "--record"])


def test_render_page_rejects_measurement_without_benchmark(measurement_directory):
    (measurement_directory / "decoding.toml").rename(measurement_directory / "removed.toml")
    with pytest.raises(ValueError, match="removed"):
        render_page()
