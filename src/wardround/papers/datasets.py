"""The records that trials run on: the user's table, OmniMed-FL's Datasets A and B, and FedMME's four data sets."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from wardround.data.options import DataOptions
from wardround.data.reader import read_records
from wardround.data.records import Records
from wardround.data.splits import compute_class_indices, compute_test_mask
from wardround.data.table_io import read_table, write_table
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError, DataError, format_list
from wardround.log import get_logger
from wardround.papers.experiment import Corpus, PublicCorpus
from wardround.seeds import create_rng
from wardround.study import Columns, Study, normalize_label
from wardround.synthetic.hospitals import write_dataset_a
from wardround.synthetic.notes import CLASSES, generate_notes

logger = get_logger(__name__)

OMNIMED_DATA_SEED = 42
TRAINING_FRACTION = 0.8
KERMANY = "Kermany's chest X-rays (directories NORMAL and PNEUMONIA)"
COVID = "the COVID-19 Radiography Database (directory COVID)"
NIH = "NIH ChestX-ray14 (Data_Entry_2017.csv and its images)"
COLLECTIONS = {"Normal": KERMANY, "Pneumonia": KERMANY, "COVID-19": COVID, "Pleural Effusion": NIH, "Cardiomegaly": NIH}
DIRECTORY_LABELS = {"NORMAL": "Normal", "PNEUMONIA": "Pneumonia", "COVID": "COVID-19"}
NIH_LABELS = {"Effusion": "Pleural Effusion", "Cardiomegaly": "Cardiomegaly"}

FEDMME_DATA_SEED = 1
RSNA_TEST_FRACTION = 0.1
_COLUMNS = Columns(image="image", label="label", patient="patient")


class CorpusLoader:
    """Reads each corpus once, so that all trials share its features. `options` apply to the user's table."""

    def __init__(self, output_directory: Path, data: Path | None, options: DataOptions) -> None:
        self._output_directory, self._data, self._options = output_directory, data, options
        self._records: dict[Corpus, Records] = {}
        self._datasets: dict[Corpus, EncodedDataset] = {}

    def read_labels(self, corpus: Corpus) -> tuple[str, ...]:
        """Return the corpus's labels: in OmniMed-FL's order if they are that paper's five, else sorted."""
        labels = self._get_records(corpus).labels
        assert labels is not None
        found = {normalize_label(label): str(label) for label in np.unique(labels)}
        return CLASSES if found.keys() == set(map(normalize_label, CLASSES)) else tuple(found.values())

    def load_split(self, corpus: Corpus, study: Study) -> tuple[EncodedDataset, EncodedDataset]:
        """Return the training and test records. The split does not depend on the seed of `study`."""
        records = self._get_records(corpus)
        if study.text and not study.reports and not (records.notes != "").any():
            raise DataError(
                f"This experiment needs notes, and {records.source} has none. "
                "Name their column with --text, or add synthetic ones with `wardround notes`."
            )
        is_test = compute_test_mask(records, OMNIMED_DATA_SEED)
        if is_test.all() or not is_test.any():
            raise DataError(f"{records.source} lacks training or test records. Add rows, or correct the split.")
        dataset = self._datasets.setdefault(corpus, EncodedDataset(records, study)).with_study(study)
        return dataset.take(~is_test), dataset.take(is_test)

    def _get_records(self, corpus: Corpus) -> Records:
        if corpus not in self._records and isinstance(corpus, PublicCorpus):
            self._records[corpus] = read_public_corpus(corpus, self._data)
        elif corpus not in self._records:
            self._records[corpus] = (
                self._read_user_table() if corpus.kind == "given" else self._build_omnimed_dataset(corpus)
            )
        return self._records[corpus]

    def _read_user_table(self) -> Records:
        if self._data is None:
            raise ConfigurationError("This experiment needs --data: a table of images, notes and labels.")
        return read_records(self._data, self._options, notes="search")

    def _build_omnimed_dataset(self, corpus: Corpus) -> Records:
        table = self._output_directory / f"{corpus.kind}-{corpus.per_label * len(CLASSES)}" / "records.csv"
        if corpus.kind == "dataset-b":
            if self._data is None:
                raise ConfigurationError("Dataset B needs --data: the directory with its downloaded collections.")
            write_dataset_b(self._data, table, corpus.per_label)
            logger.warning(f"Dataset B is {table}. Pass it as --data to run the other experiments on it.")
        elif not table.is_file():
            write_dataset_a(table.parent, corpus.per_label, OMNIMED_DATA_SEED)
        return read_records(table, notes="search")


def write_dataset_b(downloads: Path, table: Path, per_label: int) -> None:
    """Write Dataset B: a balanced, shuffled table (image, label, note, split) whose last fifth is "test".

    As in the paper, the notes are synthetic, and the split is neither stratified nor grouped by patient.

    Args:
        downloads: The directory that contains the three public collections. No image is copied.
        table: The CSV file to write.
        per_label: The number of images of each label.
    """
    if not downloads.is_dir():
        raise ConfigurationError(
            f"{downloads} is not a directory. Pass --data the one that contains {KERMANY}, {COVID} and {NIH}."
        )
    found = find_images_by_label(downloads)
    if scarce_labels := [label for label in CLASSES if len(found[label]) < per_label]:
        details = "".join(f"\n  {label}: {len(found[label])}, from {COLLECTIONS[label]}" for label in scarce_labels)
        raise DataError(
            f"Dataset B needs {per_label} images per label. Unpack more into {downloads}, which has:{details}"
        )
    rng = create_rng(OMNIMED_DATA_SEED, "dataset-b")
    samples = [(label, index) for label in CLASSES for index in rng.choice(len(found[label]), per_label, replace=False)]
    shuffled = [samples[index] for index in rng.permutation(len(samples))]
    labels = [label for label, _ in shuffled]
    columns = {
        "image": [str(found[label][index].resolve()) for label, index in shuffled],
        "label": labels,
        "note": generate_notes(labels, OMNIMED_DATA_SEED),
        "split": np.where(np.arange(len(labels)) < round(TRAINING_FRACTION * len(labels)), "train", "test"),
    }
    write_table(pd.DataFrame(columns), table)


def find_images_by_label(downloads: Path) -> dict[str, list[Path]]:
    """Search `downloads` recursively, and return each label's images sorted by name."""
    files = sorted(
        Path(directory, name) for directory, _, names in os.walk(downloads, followlinks=True) for name in names
    )
    files = [file for file in files if not file.name.startswith(".")]
    findings = _read_nih_labels(files)
    # Keyed by file name, because Kermany's archive on Kaggle holds every image twice.
    found: dict[str, dict[str, Path]] = {label: {} for label in CLASSES}
    for file in files:
        # Newer releases of the COVID-19 database keep `images` beside `masks` in each label's directory.
        directory = file.parent.parent if file.parent.name == "images" else file.parent
        label = findings.get(file.name) or DIRECTORY_LABELS.get(directory.name)
        if label and file.suffix.lower() in (".png", ".jpg", ".jpeg"):
            found[label].setdefault(file.name, file)
    return {label: [images[name] for name in sorted(images)] for label, images in found.items()}


def _read_nih_labels(files: list[Path]) -> dict[str, str]:
    """Return the label of each NIH image whose only finding is in `NIH_LABELS`."""
    labels: dict[str, str] = {}
    for file in files:
        if file.match("Data_Entry_2017*.csv"):
            entries = read_table(file)
            if not {"Image Index", "Finding Labels"} <= set(entries.columns):
                raise DataError(f"{file} lacks the column 'Image Index' or 'Finding Labels'. Download it again.")
            findings = zip(entries["Image Index"], entries["Finding Labels"], strict=True)
            labels |= {image: NIH_LABELS[finding] for image, finding in findings if finding in NIH_LABELS}
    return labels


def read_public_corpus(corpus: PublicCorpus, data: Path | None) -> Records:
    """Read a FedMME data set from `data`. Returns the training records, then the test records, with `held_out` set."""
    records = _read_download(corpus.kind, data, corpus.class_count)
    is_test = compute_test_mask(records, FEDMME_DATA_SEED, RSNA_TEST_FRACTION)
    parts = [(np.flatnonzero(~is_test), corpus.training_count), (np.flatnonzero(is_test), corpus.test_count)]
    kept = [indices[_sample_stratified(records.take(indices), count)] for indices, count in parts]
    return replace(records, held_out=is_test).take(np.concatenate(kept))


def _read_download(kind: str, data: Path | None, class_count: int) -> Records:
    """Read the download, and check that its labels are the numbers from 0 to `class_count` − 1."""
    descriptions = {
        "rsna": "your download of the RSNA Pneumonia Detection Challenge",
        "diabetic": "your download of EyePACS",
    }
    if data is None:
        raise ConfigurationError(
            f"This experiment needs --data: {descriptions.get(kind, f'the {kind} file of MedMNIST')}."
        )
    reader = {"rsna": _read_rsna, "diabetic": _read_diabetic}.get(kind) if data.is_dir() else None
    records = reader(data) if reader else read_records(data, images="required", notes="ignored")
    assert records.labels is not None
    if (found := sorted(set(records.labels))) != [str(number) for number in range(class_count)]:
        raise DataError(
            f"{data} has the labels {format_list(found)}, and the {kind} data set has 0 to {class_count - 1}. "
            "Check --data."
        )
    return records


def _sample_stratified(records: Records, count: int | None) -> np.ndarray:
    """Return the sorted indices of a stratified sample of `count` records. A larger `count` gives a superset."""
    classes, rng = compute_class_indices(records), create_rng(FEDMME_DATA_SEED, "subset")
    ranks = np.empty(len(records))
    for number, size in enumerate(np.bincount(classes)):
        ranks[classes == number] = rng.permutation(size) / size  # every class has a record of rank 0
    return np.sort(np.argsort(ranks, kind="stable")[:count])


def _read_rsna(directory: Path) -> Records:
    """Label "Normal" 0 and the other two classes 1. The file has a row per bounding box; each patient is kept once."""
    classes = _read_label_table(directory / "stage_2_detailed_class_info.csv", "patientId", "class").drop_duplicates(
        "patientId"
    )
    ids, abnormal = classes["patientId"], classes["class"] != "Normal"
    table = pd.DataFrame({"image": "stage_2_train_images/" + ids + ".dcm", "label": abnormal * 1, "patient": ids})
    return read_records(table, DataOptions(_COLUMNS, image_root=directory))


def _read_diabetic(directory: Path) -> Records:
    """Use the 2015 competition's split. An image is named after its patient and eye, as in 10_left."""
    parts = []
    for split, file in (("train", "trainLabels.csv"), ("test", "retinopathy_solution.csv")):
        grades = _read_label_table(directory / file, "image", "level")
        columns = {"image": f"{split}/" + grades["image"] + ".jpeg", "label": grades["level"], "split": split}
        parts.append(pd.DataFrame(columns | {"patient": grades["image"].str.split("_").str[0]}))
    return read_records(pd.concat(parts), DataOptions(_COLUMNS, image_root=directory))


def _read_label_table(path: Path, *columns: str) -> pd.DataFrame:
    if not path.is_file():
        raise DataError(f"{path.parent} has no {path.name}. Pass --data the unpacked download.")
    table = read_table(path)
    if missing := [column for column in columns if column not in table.columns]:
        raise DataError(f"{path} has no column {format_list(missing)}. Use the file as it was published.")
    return table
