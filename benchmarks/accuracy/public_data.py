"""The effect of `--public-data` on the shared private model."""

from pathlib import Path

import numpy as np
import pandas as pd

import wardround
from benchmarks.datasets import DATASETS, cross_validate, select_datasets
from benchmarks.harness import Options, Table, create_temporary_directory
from wardround.data.reader import read_study_records
from wardround.encoders.dataset import EncodedDataset

DRAW_COUNT, PUBLIC_RECORD_COUNT = 10, 500

# Data set -> (number of sites, public data of the same kind, public data of another kind)
CASES = {"chest5, images": (3, "nih14", "skin10k"), "skin4": (4, "skin10k", "nih14")}


def measure_public_data(options: Options) -> Table:
    """Public data.

    Accuracy / macro-F1 of the shared `closed-form` model at ε = 4, pooled over four patient folds of the training
    split, as the mean of 10 noise draws. The public data is 500 unlabelled images of other patients. The gain is in
    macro-F1, with its standard error over the draws. The settings for public data were chosen on folds of these two
    training splits.
    """
    yield ["Data", "Sites", "Public data", "Accuracy / macro-F1", "Gain", "Study file"]
    for name, source in select_datasets(options, *CASES).items():
        path, (site_count, *public_names) = options.data_directory / source.path, CASES[name]
        baseline, dataset = None, None
        for public_name in (None, *public_names):
            public = _select_public_images(options.data_directory, public_name) if public_name else None
            with create_temporary_directory() as directory:
                study = wardround.init(path, directory / "study.toml", public_data=public, yes=True)
                size = (directory / "study.toml").stat().st_size
            if dataset is None:
                records = read_study_records(path, study)
                dataset = EncodedDataset(records.take(~records.held_out), study)
            draws = range(options.get_repeat_count(DRAW_COUNT))
            scores = np.array([cross_validate(dataset.with_study(study), site_count) for _ in draws])
            baseline = scores if baseline is None else baseline
            gains = scores[:, 1] - baseline[:, 1]
            yield [
                name,
                str(site_count),
                public_name or "None",
                " / ".join(f"{mean:.3f}" for mean in scores.mean(axis=0)),
                f"{gains.mean():+.3f} ± {gains.std() / max(len(gains) - 1, 1) ** 0.5:.3f}" if public_name else "",
                f"{size / 1e3:,.0f} kB",
            ]


def _select_public_images(data_directory: Path, name: str) -> pd.DataFrame:
    """Return a table of images of patients who are in neither chest5 nor skin4."""
    table = pd.read_csv(data_directory / name / "records.csv")
    if name == "nih14":
        table = table[table["in_chest5"] == 0]
    else:
        table = table[~table["patient"].isin(pd.read_csv(data_directory / DATASETS["skin4"].path)["lesion_id"])]
    images = table["image"].sample(PUBLIC_RECORD_COUNT, random_state=0)
    return pd.DataFrame({"image": [str(data_directory / name / image) for image in images]})
