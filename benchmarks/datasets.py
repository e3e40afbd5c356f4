"""The public data sets under `--data`, and the `simulate` options that divide them into sites."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, f1_score

import wardround
from benchmarks.harness import Options, create_temporary_directory
from wardround.data.splits import assign_patient_folds
from wardround.encoders.dataset import EncodedDataset
from wardround.methods.registry import build_method
from wardround.transports.in_process import run_federation

FOLD_COUNT = 4

type Run = dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    """A file, its alternative note columns, and the column of its real sites if it has one."""

    path: str
    text_columns: tuple[str | None, ...] = (None,)
    site_column: str | None = None

    @property
    def partition_options(self) -> dict[str, Any]:
        return {"site": self.site_column} if self.site_column else {"sites": 5, "alpha": 0.1}

    def simulate(self, options: Options, draw_count: int = 1, **keywords: Any) -> list[list[Run]]:
        """Return the runs of at least `draw_count` simulations, spread evenly over the note columns."""
        columns = self.text_columns * -(-options.get_repeat_count(draw_count) // len(self.text_columns))
        path = options.data_directory / self.path
        return [
            wardround.simulate(path, compare=False, text=column, **self.partition_options, **keywords)["runs"]
            for column in columns
        ]


DATASETS = {
    "blood28": Dataset("blood28.npz"),
    "derma28": Dataset("derma28.npz"),
    "retinamnist": Dataset("retinamnist.npz"),
    "skin4": Dataset("skin4/metadata.csv", site_column="dataset"),
    "chest5, images": Dataset("chest5/records.csv"),
    "chest5, images and notes": Dataset("chest5/notes.csv", ("note_a", "note_b", "note_c")),
    "covid-notes": Dataset("covid-notes/records.csv", ("clinical_notes",)),
}


def select_datasets(options: Options, *names: str) -> dict[str, Dataset]:
    """Return the named data sets, or all. With `--quick`, return only the one with the fewest records."""
    names = names or tuple(DATASETS)
    by_size = (
        "covid-notes",
        "chest5, images",
        "chest5, images and notes",
        "retinamnist",
        "skin4",
        "derma28",
        "blood28",
    )
    return {name: DATASETS[name] for name in ([min(names, key=by_size.index)] if options.quick else names)}


def format_mean_scores(runs: Iterable[Run]) -> str:
    """Return "accuracy / macro-F1", averaged over `runs`."""
    means = np.mean([(run["accuracy"], run["macro_f1"]) for run in runs], axis=0)
    return " / ".join(f"{mean:.3f}" for mean in means)


def train_model(data: Any, **keywords: Any) -> wardround.Model:
    """Return the uncalibrated model of one simulation."""
    with create_temporary_directory() as directory:
        wardround.simulate(data, directory, compare=False, **keywords)
        return wardround.Model.load(directory / "model")


def cross_validate(dataset: EncodedDataset, site_count: int) -> tuple[float, float]:
    """Return accuracy and macro-F1 for one noise draw. Totals do not depend on which site has which patient."""
    method, predicted = build_method(dataset.study), np.empty(len(dataset), int)
    folds = assign_patient_folds(dataset.patients, dataset.strata, FOLD_COUNT, 0)
    for fold in range(FOLD_COUNT):
        sites = {
            f"site {index}": dataset.take((folds != fold) & (dataset.patients % site_count == index))
            for index in range(site_count)
        }
        classifier = run_federation(method, sites).model.classifier
        predicted[folds == fold] = classifier.predict_probabilities(dataset.take(folds == fold)).argmax(axis=1)
    return accuracy_score(dataset.targets, predicted), f1_score(dataset.targets, predicted, average="macro")
