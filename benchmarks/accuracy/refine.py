"""`refine` against `closed-form`."""

from typing import Any

import numpy as np

import wardround
from benchmarks.datasets import DATASETS, cross_validate, format_mean_scores, select_datasets
from benchmarks.harness import Options, Table, create_temporary_directory
from wardround.data.reader import read_study_records
from wardround.encoders.dataset import EncodedDataset

DATASET_NAMES = ("chest5, images and notes", "covid-notes", "skin4", "blood28")
PRIVATE_DRAW_COUNTS = {"chest5, images": 12, "chest5, images and notes": 6, "skin4": 3, "blood28": 3}


def measure_exact(options: Options) -> Table:
    """`refine` without noise.

    Accuracy / macro-F1 on the test split at `masked`. Traffic is that of all sites, up and down, in all rounds.
    """
    return _compare_methods(options, dict.fromkeys(DATASET_NAMES, 1), privacy="masked")


def measure_private(options: Options) -> Table:
    """`refine` at `private`.

    Accuracy / macro-F1 on the test split at ε = 4, as the mean of 12 noise draws (6 with notes, and 3 for skin4
    and blood28).
    """
    return _compare_methods(options, PRIVATE_DRAW_COUNTS, epsilon=4)


def measure_private_folds(options: Options) -> Table:
    """`refine` at `private`, on patient folds.

    Accuracy / macro-F1 at ε = 4 with five sites, pooled over four patient folds of the training split of chest5's
    images, as the mean of 5 noise draws. The constants of `refine` were chosen on other folds of this training split
    and of skin4's.
    """
    yield ["Method", "Accuracy / macro-F1"]
    path = options.data_directory / DATASETS["chest5, images"].path
    with create_temporary_directory() as directory:
        study = wardround.init(path, directory / "study.toml", yes=True)
    records = read_study_records(path, study)
    dataset = EncodedDataset(records.take(~records.held_out), study)
    for name in ("closed-form", "refine"):
        method_dataset = dataset.with_study(study.replace(method={"name": name}))
        scores = [cross_validate(method_dataset, site_count=5) for _ in range(options.get_repeat_count(5))]
        yield [f"`{name}`", " / ".join(f"{mean:.3f}" for mean in np.mean(scores, axis=0))]


def _compare_methods(options: Options, draw_counts: dict[str, int], **keywords: Any) -> Table:
    yield ["Data", "`closed-form`", "`refine`", "Traffic, `closed-form`", "Traffic, `refine`"]
    for name, dataset in select_datasets(options, *draw_counts).items():
        simulations = dataset.simulate(options, draw_counts[name], methods=["closed-form", "refine"], **keywords)
        runs_by_method = list(zip(*simulations, strict=True))
        traffic = (np.mean([run["bytes_up"] + run["bytes_down"] for run in runs]) for runs in runs_by_method)
        yield [name, *map(format_mean_scores, runs_by_method), *(f"{size / 1e6:.0f} MB" for size in traffic)]
