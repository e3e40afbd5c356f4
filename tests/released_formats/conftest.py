import pytest

from tests.released_formats.support import copy_fixtures


@pytest.fixture
def fixture_copy(tmp_path, monkeypatch):
    """Make a writable copy of the fixtures the working directory. The prepared bundle provides the tiny encoders."""
    directory = tmp_path / "v1"
    copy_fixtures(directory)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("WARDROUND_ENCODERS", str(directory / "encoders"))
    monkeypatch.setenv("WARDROUND_HOME", str(directory / "homes/north"))
    monkeypatch.setenv("WARDROUND_DEVICE", "cpu")
    monkeypatch.setenv("WARDROUND_PRECISION", "float32")
    return directory
