import logging
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests.support import datasets
from wardround.privacy import keys

logging.getLogger("wardround").addHandler(logging.lastResort)
settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory):
    """Keep tests away from the user's cache and ledger."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARDROUND_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("WARDROUND_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def repeatable_noise(request, monkeypatch):
    """Seed keys and noise with the test's name, so that tests are deterministic."""
    monkeypatch.setattr(keys, "secrets", SimpleNamespace(token_bytes=random.Random(request.node.name).randbytes))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty ledger."""
    monkeypatch.setenv("WARDROUND_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def shared_data():
    """The public data sets of docs/benchmarks.md, which the project does not ship."""
    directory = Path(os.environ.get("WARDROUND_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not directory.is_dir():
        pytest.skip("the public data sets are missing; set WARDROUND_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def tiny_encoders(tmp_path_factory):
    """Real transformers architectures, a few kilobytes each: keywords for `init` and `simulate`."""
    directory = tmp_path_factory.mktemp("encoders")
    return {
        "image_encoder": str(datasets.write_image_encoder(directory / "image")),
        "text_encoder": str(datasets.write_text_encoder(directory / "text")),
        "image_size": 32,
    }


@pytest.fixture(scope="session")
def clinics(tmp_path_factory):
    """A table (image, label, note, patient, clinic, split) of five clinics with skewed labels."""
    return datasets.write_clinics(tmp_path_factory.mktemp("clinics"))


@pytest.fixture(scope="session")
def public_table(tmp_path_factory):
    """A table (image, note) for `public_data`."""
    return datasets.write_public_table(tmp_path_factory.mktemp("public"))


@pytest.fixture
def consortium(tmp_path, clinics, tiny_encoders, home):
    """Return a factory of studies among the clinics, each with its own ledger."""
    return lambda *arguments, **options: datasets.Consortium(tmp_path, clinics, tiny_encoders, *arguments, **options)


@pytest.fixture
def trained(consortium):
    """Return a factory of consortia that have finished training."""

    def train(*arguments, **options):
        group = consortium(*arguments, **options)
        group.model = group.run_all_rounds()
        return group

    return train
