"""The default method: accuracy by privacy level and by modality, and membership tests."""

from collections import defaultdict

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

import wardround
from benchmarks.datasets import DATASETS, format_mean_scores, select_datasets
from benchmarks.harness import Options, Table, create_temporary_directory
from wardround.data.splits import assign_patient_folds

DRAW_COUNT, FOLD_COUNT = 20, 5


def measure_levels(options: Options) -> Table:
    """Accuracy at each privacy level.

    Accuracy / macro-F1 of `closed-form` on the test split. `private` is the mean of 20 noise draws, and chest5 with
    notes the mean over its three note columns. "Each site alone" is the range over the sites, on the same test split.
    Uploads are per site.
    """
    scores = ["`masked` or `open`", "`private`, ε 4", "`private`, ε 1", "Each site alone"]
    yield ["Data", *scores, "Upload, `masked`", "Upload, `private`"]
    for name, dataset in select_datasets(options).items():
        masked = dataset.simulate(options, privacy="masked", methods=["closed-form", "local"])
        private = [[runs[0] for runs in dataset.simulate(options, DRAW_COUNT, epsilon=epsilon)] for epsilon in (4, 1)]
        local = np.mean([[(run["accuracy"], run["macro_f1"]) for run in runs[1:]] for runs in masked], axis=0)
        ranges = " / ".join(f"{column.min():.2f}–{column.max():.2f}" for column in local.T)
        uploads = (f"{run['bytes_up'] / run['sites'] / 1e6:.1f} MB" for run in (masked[0][0], private[0][0]))
        yield [
            name,
            format_mean_scores(runs[0] for runs in masked),
            *map(format_mean_scores, private),
            ranges,
            *uploads,
        ]


def measure_modalities(options: Options) -> Table:
    """Images and real notes.

    Macro-F1 on covid-notes without noise, pooled over five patient folds, for three divisions into folds. Many of the
    COVID-19 notes name the diagnosis; that word is masked, as by default.
    """
    yield ["Reads", "Macro-F1", "By division"]
    path = options.data_directory / DATASETS["covid-notes"].path
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    scores = defaultdict(list)
    for seed in range(options.get_repeat_count(3)):
        folds = assign_patient_folds(table["patientid"].to_numpy(), pd.factorize(table["label"])[0], FOLD_COUNT, seed)
        confusions = defaultdict(list)
        for fold in range(options.get_repeat_count(FOLD_COUNT)):
            data = table.assign(split=np.where(folds == fold, "test", "train"))
            for run in wardround.simulate(data, text="clinical_notes", image_root=path.parent, sites=1)["runs"]:
                if run["method"] == "closed-form" and run["epsilon"] is None:
                    confusions[" and ".join(run["modalities"])].append(run["confusion"])
        for modalities, matrices in confusions.items():
            confusion = np.sum(matrices, axis=0)
            targets, predicted = np.indices(confusion.shape).reshape(2, -1)
            scores[modalities].append(f1_score(targets, predicted, sample_weight=confusion.ravel(), average="macro"))
    for modalities, values in scores.items():
        yield [modalities, f"{np.mean(values):.3f}", ", ".join(f"{value:.3f}" for value in values)]


def measure_membership(options: Options) -> Table:
    """Membership tests.

    `wardround audit`, for one noise draw. Chance is 0.50 and 0.01. `masked` has the figures of `open`, since the audit
    assumes that the other sites' records are known.
    """
    yield ["Data", "Level", "Test", "AUC", "True positives at 1% false"]
    for name, dataset in select_datasets(options, "chest5, images", "blood28").items():
        path = options.data_directory / dataset.path
        with create_temporary_directory() as directory:
            study = wardround.init(path, directory / "study.toml", yes=True)
        for result in wardround.audit(path, study):
            yield [name, f"`{result.level}`", result.test, f"{result.auc:.2f}", f"{result.true_positives:.2f}"]
