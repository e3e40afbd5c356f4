import pandas as pd
import pytest
from PIL import Image

from wardround.data.options import DataOptions
from wardround.data.reader import read_records
from wardround.study import Columns


@pytest.fixture
def write_images(tmp_path):
    """Write small images under the test's directory."""

    def write_images(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4)).save(tmp_path / name, "PNG")

    return write_images


@pytest.fixture
def write_csv(tmp_path):
    """Write a CSV file from its lines."""

    def write_csv(*lines):
        (tmp_path / "table.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return tmp_path / "table.csv"

    return write_csv


@pytest.fixture
def create_records():
    """Create records from labels and other columns, without images or notes."""

    def create_records(labels, **columns):
        column_options = Columns(site="site" if "site" in columns else None)
        return read_records(
            pd.DataFrame({"label": labels, **columns}), DataOptions(column_options), images="ignored", notes="ignored"
        )

    return create_records
