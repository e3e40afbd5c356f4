import numpy as np
import pandas as pd
import pytest
from PIL import Image


class SiteData:
    """A valid table with two labels and one image file per row. Index n is spreadsheet row n + 2."""

    def __init__(self, directory, count):
        self.directory, self.path, rng = directory, directory / "table.csv", np.random.default_rng(0)
        for number in range(count):
            Image.fromarray(rng.integers(0, 256, (12, 12), np.uint8)).save(directory / f"{number}.png")
        self.table = pd.DataFrame(
            {
                "image": [f"{number}.png" for number in range(count)],
                "label": [("Pneumonia", "Normal")[number % 2] for number in range(count)],
                "note": [" ".join(rng.choice(["cough", "fever", "pain", "tired", "smoker"], 3)) for _ in range(count)],
                "patient": [f"id-{number}" for number in range(count)],
                "split": ["test" if number >= 0.8 * count else "train" for number in range(count)],
            }
        )

    def duplicate_image(self, original, index, suffix="bmp"):
        """Copy one row's pixels to another row, in a different file format."""
        self.table.loc[index, "image"] = f"copy-{index}.{suffix}"
        Image.open(self.directory / f"{original}.png").convert("RGB").save(self.directory / f"copy-{index}.{suffix}")

    def blank_image(self, index, color="black"):
        Image.new("RGB", (12, 12), color).save(self.directory / f"{index}.png")

    def write_csv(self, *dropped_columns):
        self.table.drop(columns=list(dropped_columns)).to_csv(self.path, index=False)
        return self.path


@pytest.fixture
def site(tmp_path):
    return SiteData(tmp_path, 60)
