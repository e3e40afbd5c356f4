"""Access to the files that wardround 0.1.0 wrote. See tests/fixtures/README.md."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import wardround

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "v1"
SITES = ("north", "east", "south")
# Probabilities were recorded in float32, and the order of additions differs between CPUs.
PROBABILITY_TOLERANCE = 2e-4


def copy_fixtures(output_directory):
    """Copy the fixtures, extract their archives, and restore the permissions that git does not store."""
    shutil.copytree(FIXTURE_DIRECTORY, output_directory)
    for path in list(output_directory.rglob("*.tar.xz")):
        if path.name != "neural-models.tar.xz":  # 54 MB when extracted, and only read
            extract_archive(path, path.parent)
    for kit in output_directory.glob("studies/network/kits/*"):
        kit.chmod(0o700)


def extract_archive(path, output_directory):
    with tarfile.open(path) as archive:
        archive.extractall(output_directory, filter="data")


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def assert_predictions_match(model, expected_path, tolerance=PROBABILITY_TOLERANCE):
    """Compare `predict` on data/new.csv with every column of the CSV file at `expected_path`."""
    expected = pd.read_csv(expected_path, keep_default_na=False)
    actual = wardround.predict(model, "data/new.csv")[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=tolerance)


def assert_contains(actual, expected, key_path="value"):
    """Compare JSON values. Objects in `actual` may have additional keys, and floats may differ by rounding."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{key_path} has no key {key!r}"
            assert_contains(actual[key], value, f"{key_path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), key_path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{key_path}[{index}]")
    else:
        assert actual == (pytest.approx(expected, abs=1e-6) if isinstance(expected, float) else expected), key_path
