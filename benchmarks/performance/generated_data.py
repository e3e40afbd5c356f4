"""Generated sites of any size. As a script: `generated_data.py DIRECTORY JSON`, with the keywords of `write_sites`."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from pydicom import Dataset
from pydicom.uid import DigitalXRayImageStorageForPresentation, generate_uid

MAX_DISTINCT_NOTES = 2000  # more would only measure the text encoder
CHEST_LABELS = ("Normal", "Pneumonia", "COVID-19", "Pleural Effusion", "Cardiomegaly")
WORDS = """
    patient reports cough fever pain since days weeks left right lower upper base apex no with without mild marked
    opacity shadow heart lungs clear stable prior study history smoker breath short night sweats weight loss swelling
    legs oxygen saturation pulse regular crackles wheeze film line tube position unchanged follow advised
    """.split()  # noqa: SIM905


def write_sites(directory: Path, label_count: int = 0, site_count: int = 3, **first_site: Any) -> None:
    """Write labels.json, site-0.csv with the keywords in `first_site`, and the other sites with 30 rows each."""
    labels = list(map(str, range(label_count))) or list(CHEST_LABELS)
    write_table(directory / "site-0.csv", labels, seed=0, **first_site)
    for index in range(1, site_count):
        write_table(directory / f"site-{index}.csv", labels, row_count=30, seed=index)
    (directory / "labels.json").write_text(json.dumps(labels))


def write_table(
    path: Path,
    labels: list[str],
    row_count: int,
    seed: int,
    side: int = 32,
    extension: str = "png",
    word_count: int = 20,
) -> None:
    """Write a table and its images. Each label has a pattern and a word; a fifth of the patients are held out."""
    rng, image_directory = np.random.default_rng(seed), path.with_suffix("")
    image_directory.mkdir(parents=True)
    patterns, rows = np.random.default_rng(0).normal(size=(len(labels), 8, 8)), []
    for index in range(row_count):
        patient = index * 2 // 3
        label = patient % len(labels)
        image_path = image_directory / f"{index}.{extension}"
        save_image(draw_pixels(patterns[label], side, rng), image_path)
        words = np.random.default_rng([seed, index % MAX_DISTINCT_NOTES]).choice(WORDS, word_count - 1)
        note = " ".join([*words, WORDS[label % len(WORDS)]])
        split = "test" if patient // len(labels) % 5 == 1 else "train"
        rows.append((f"{image_directory.name}/{image_path.name}", labels[label], note, f"{seed}-{patient}", split))
    pd.DataFrame(rows, columns=["image", "label", "history", "patient", "split"]).to_csv(path, index=False)


def draw_pixels(pattern: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """Return (side, side) values in [0, 1]: `pattern`, enlarged, with coarse and fine noise."""
    coarse = Image.fromarray((pattern + 2 * rng.normal(size=pattern.shape)).astype(np.float32))
    smooth = np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))
    return np.clip(0.5 + 0.1 * smooth + 0.02 * rng.standard_normal((side, side), np.float32), 0, 1)


def save_image(pixels: np.ndarray, path: Path) -> None:
    """Write 12-bit DICOM if `path` ends in .dcm, else 8-bit RGB."""
    if path.suffix != ".dcm":
        Image.fromarray((pixels * 255).astype(np.uint8)).convert("RGB").save(path, quality=92, compress_level=1)
        return
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = DigitalXRayImageStorageForPresentation, generate_uid()
    dataset.set_pixel_data((pixels * 4095).astype(np.uint16), "MONOCHROME1", 12)
    dataset.WindowCenter, dataset.WindowWidth = 2048, 3000
    dataset.save_as(path, enforce_file_format=True)


if __name__ == "__main__":
    write_sites(Path(sys.argv[1]), **json.loads(sys.argv[2]))
