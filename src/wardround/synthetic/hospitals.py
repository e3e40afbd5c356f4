"""Write synthetic data sets: three hospitals for the demo, and OmniMed-FL's Dataset A."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from wardround.data.table_io import write_table
from wardround.errors import ConfigurationError
from wardround.progress import track_progress
from wardround.seeds import create_rng, derive_seed
from wardround.storage import PathLike, write_directory_atomically
from wardround.synthetic.notes import CLASSES, generate_notes
from wardround.synthetic.xrays import Anatomy, Scanner, draw_xray


@dataclass(frozen=True)
class Hospital:
    """A site's distribution. `class_fractions` follows the order of `CLASSES`."""

    class_fractions: tuple[float, ...]
    scanner: Scanner
    missing_note_fraction: float


# Each hospital almost lacks two of the classes; pooled, the five are about equally frequent.
HOSPITALS = {
    "synthetic-north": Hospital((0.30, 0.54, 0.14, 0.02, 0.00), Scanner(0.9, 1.0, 0.012, 1.0), 0.05),
    "synthetic-east": Hospital((0.02, 0.00, 0.46, 0.44, 0.08), Scanner(1.1, 0.92, 0.018, 1.03), 0.10),
    "synthetic-south": Hospital((0.30, 0.04, 0.00, 0.14, 0.52), Scanner(1.0, 1.06, 0.015, 0.97), 0.25),
}
SECOND_IMAGE_FRACTION = 0.1
TEST_FRACTION = 0.2


@dataclass(frozen=True)
class HospitalTables:
    """The table of each site by name, and the table of held-out patients."""

    sites: dict[str, Path]
    held_out: Path


def write_hospitals(
    output_directory: PathLike,
    patients_per_site: int,
    seed: int,
    size: int = 112,
    *,
    held_out_patients: int | None = None,
) -> HospitalTables:
    """Write `NAME/records.csv` (image, label, note, patient) and `NAME/images/` per hospital and the held-out set.

    Args:
        output_directory: The output directory.
        patients_per_site: The number of patients at each hospital.
        seed: Determines all images and notes.
        size: The width and height of the images.
        held_out_patients: The size of the held-out set, which is balanced over classes and hospitals. By default it is
            a fifth of all patients.
    """
    if held_out_patients is None:
        held_out_patients = max(
            len(CLASSES), round(patients_per_site * len(HOSPITALS) * TEST_FRACTION / (1 - TEST_FRACTION))
        )
    _check_counts(min(patients_per_site, held_out_patients), size)
    hospitals = list(HOSPITALS.values())
    patients_by_site = {
        name: [(label, hospital) for label in _allocate_labels(hospital.class_fractions, patients_per_site)]
        for name, hospital in HOSPITALS.items()
    }
    patients_by_site["synthetic-held-out"] = [
        (CLASSES[index % len(CLASSES)], hospitals[index % len(hospitals)]) for index in range(held_out_patients)
    ]
    with write_directory_atomically(Path(output_directory)) as temporary_directory:
        for name, patients in patients_by_site.items():
            table = _write_images(temporary_directory / name, patients, seed, size, SECOND_IMAGE_FRACTION, name)
            write_table(table, temporary_directory / name / "records.csv")
    tables = {name: Path(output_directory) / name / "records.csv" for name in patients_by_site}
    return HospitalTables(held_out=tables.pop("synthetic-held-out"), sites=tables)


def write_dataset_a(output_directory: PathLike, per_class: int = 600, seed: int = 42, size: int = 224) -> Path:
    """Write a balanced, shuffled `records.csv` (image, label, note, patient, split), and return its path.

    As in the paper, every patient has one image and a note, and the last fifth is `test`, without stratification.

    Args:
        output_directory: The output directory.
        per_class: The number of patients per class.
        seed: Determines all images and notes.
        size: The width and height of the images.
    """
    _check_counts(per_class, size)
    hospital_profile = Hospital((1 / len(CLASSES),) * len(CLASSES), Scanner(), missing_note_fraction=0)
    patients = [(label, hospital_profile) for label in CLASSES * per_class]
    with write_directory_atomically(Path(output_directory)) as temporary_directory:
        table = _write_images(temporary_directory, patients, seed, size, second_image_fraction=0, name="synthetic-a")
        table["split"] = np.where(table.index < round((1 - TEST_FRACTION) * len(table)), "train", "test")
        write_table(table, temporary_directory / "records.csv")
    return Path(output_directory) / "records.csv"


def _check_counts(patient_count: int, size: int) -> None:
    if patient_count < 1 or size < 16:
        raise ConfigurationError(f"There must be at least 1 patient and 16 pixels, not {patient_count} and {size}.")


def _allocate_labels(class_fractions: Sequence[float], count: int) -> list[str]:
    """Return `count` labels in the proportions `class_fractions`, rounded to whole numbers."""
    return [CLASSES[index] for index in np.searchsorted(np.cumsum(class_fractions), (np.arange(count) + 0.5) / count)]


def _write_images(
    directory: Path, patients: list[tuple[str, Hospital]], seed: int, size: int, second_image_fraction: float, name: str
) -> pd.DataFrame:
    """Draw the patients in random order and return their table. A patient's rows share one note."""
    rng = create_rng(seed, "patients", name)
    patients = [patients[index] for index in rng.permutation(len(patients))]
    notes = generate_notes((label for label, _ in patients), derive_seed(seed, name))
    (directory / "images").mkdir(parents=True)
    rows: list[tuple[str, str, str, str]] = []
    with track_progress(f"Drawing {name}", len(patients)) as advance:
        for number, ((label, hospital), note) in enumerate(zip(patients, notes, strict=True), 1):
            anatomy, has_note = Anatomy.draw(rng), rng.random() >= hospital.missing_note_fraction
            for _ in range(1 + (rng.random() < second_image_fraction)):
                image = f"images/{len(rows) + 1:05d}.png"
                xray = draw_xray(label, rng, size, anatomy=anatomy, scanner=hospital.scanner)
                Image.fromarray(xray.image).save(directory / image, compress_level=1)
                rows.append((image, label, note if has_note else "", f"{name}-{number:05d}"))
            advance(1)
    return pd.DataFrame(rows, columns=["image", "label", "note", "patient"])
