"""The evaluation exchange: calibration, label sets, the unfamiliar-image flag and pooled scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

import wardround
from benchmarks.datasets import DATASETS, select_datasets, train_model
from benchmarks.harness import Options, Table
from wardround.data.reader import read_records
from wardround.data.splits import assign_patient_folds
from wardround.encoders.dataset import EncodedDataset
from wardround.evaluation.local import score_predictions
from wardround.evaluation.metrics import Scores
from wardround.models.calibration import Calibration
from wardround.models.classifier import select_top_label
from wardround.transports.in_process import simulate_evaluation

# Each data set, and the one whose images its model should flag.
OTHER_DATASET = {"blood28": "derma28", "skin4": "chest5, images", "chest5, images": "skin4", "derma28": "blood28"}
LEVELS = ("masked", "private")
FOLD_COUNT = DRAW_COUNT = 5
MIN_CASE_COUNT = 30


@dataclass(frozen=True)
class CrossValidation:
    """One noise draw: the model, and each test fold with the model as calibrated on the other folds."""

    model: wardround.Model
    folds: list[tuple[wardround.Model, EncodedDataset]]

    @property
    def indicators(self) -> np.ndarray:
        return np.vstack([fold.indicators for _, fold in self.folds])

    def compute_calibration_errors(self) -> list[float]:
        """Return the calibration error before and after calibration."""
        before = np.vstack([self.model.compute_probabilities(fold) for _, fold in self.folds])
        after = np.vstack([model.compute_probabilities(fold) for model, fold in self.folds])
        patients = np.arange(len(before))
        return [
            score_predictions(
                self.indicators, probabilities, select_top_label(probabilities), patients, self.model.labels
            ).calibration_error.value
            for probabilities in (before, after)
        ]

    def compute_set_statistics(self) -> list[float]:
        """Return coverage, worst label coverage, labels with a threshold and mean set size; empty without sets."""
        if not all(model.calibration.sets for model, _ in self.folds):
            return []
        sets = np.vstack([model.compute_predictions(fold).sets for model, fold in self.folds])
        case_counts = self.indicators.sum(axis=0)
        is_frequent = case_counts >= MIN_CASE_COUNT
        label_coverage = (sets & self.indicators).sum(axis=0)[is_frequent] / case_counts[is_frequent]
        threshold_count = np.mean([len(model.calibration.sets.assured) for model, _ in self.folds])
        return [sets[self.indicators].mean(), label_coverage.min(), threshold_count, sets.sum(axis=1).mean()]


def measure_calibration(options: Options) -> Table:
    """Calibration and label sets.

    Each fifth of the test patients is scored with the calibration from the other four fifths. `private` is at ε = 4,
    with the mean and range of five noise draws. "Logits doubled" makes the model overconfident first.
    """
    set_columns = [
        f"Worst label of {MIN_CASE_COUNT} cases or more",
        "Labels with their own threshold",
        "Labels in a set",
    ]
    yield ["Data", "Level", "Calibration error, before", "After", "Sets cover", *set_columns]
    names = select_datasets(options, *OTHER_DATASET)
    cases = [(name, 1.0) for name in names] + [(name, 0.5) for name in ("blood28", "skin4") if name in names]
    for name, temperature in cases:
        for level in LEVELS:
            draws = list(_cross_validate(options, name, level, temperature))
            errors = np.array([draw.compute_calibration_errors() for draw in draws]).T
            sets = np.array([values for draw in draws if (values := draw.compute_set_statistics())]).T
            set_cells = map(_format_range, sets, (3, 2, 1, 1)) if sets.size else ["no sets"] * 4
            yield [
                name + ", logits doubled" * (temperature != 1),
                f"`{level}`",
                *map(_format_range, errors),
                *set_cells,
            ]


def measure_ood_detection(options: Options) -> Table:
    """Unfamiliar images.

    The share of test images that are flagged, with the folds and noise draws of the calibration table.
    """
    yield ["Model", "Level", "Its own kind", "Other data", "Flagged"]
    for name in select_datasets(options, *OTHER_DATASET):
        for level in LEVELS:
            own_shares, other_shares = [], []
            for draw in _cross_validate(options, name, level):
                other = _load_test_split(options, OTHER_DATASET[name], draw.model.study)
                pairs = [(detector, fold) for model, fold in draw.folds if (detector := model.calibration.ood_detector)]
                if pairs:
                    own_shares.append(np.concatenate([detector.detect(fold) for detector, fold in pairs]).mean())
                    other_shares.append(np.mean([detector.detect(other).mean() for detector, _ in pairs]))
            cells = [_format_range(shares) if shares else "no flag" for shares in (own_shares, other_shares)]
            yield [name, f"`{level}`", cells[0], OTHER_DATASET[name], cells[1]]


def measure_pooled_scores(options: Options) -> Table:
    """Pooled scores.

    What one evaluation exchange over all test patients reports, beside the same model's exact scores over records.
    """
    yield ["Data", "Level", "Patients", "Accuracy", "Macro-F1", "Calibration error", "Exact accuracy", "Exact macro-F1"]
    for name in select_datasets(options, *OTHER_DATASET):
        for level in LEVELS:
            model = _train_model(options, name, level, 0)
            test = _load_test_split(options, name, model.study)
            pooled = Scores.model_validate(_calibrate_model(model, test).evaluation["scores"])
            exact = score_predictions(test.indicators, *model.classify(test), test.patients, model.labels)
            pooled_cells = map(str, (pooled.accuracy, pooled.macro_f1, pooled.calibration_error))
            exact_cells = (f"{metric.value:.3f}" for metric in (exact.accuracy, exact.macro_f1))
            yield [name, f"`{level}`", f"{pooled.patients:,}", *pooled_cells, *exact_cells]


def _cross_validate(options: Options, name: str, level: str, temperature: float = 1.0) -> Iterator[CrossValidation]:
    for draw in range(options.get_repeat_count(DRAW_COUNT) if level == "private" else 1):
        model = replace(_train_model(options, name, level, draw), calibration=Calibration(temperature), evaluation=None)
        test = _load_test_split(options, name, model.study)
        folds = assign_patient_folds(test.patients, test.targets, FOLD_COUNT, draw)
        masks = [folds == fold for fold in range(FOLD_COUNT)]
        yield CrossValidation(model, [(_calibrate_model(model, test.take(~mask)), test.take(mask)) for mask in masks])


@cache
def _train_model(options: Options, name: str, level: str, _draw: int) -> wardround.Model:
    dataset = DATASETS[name]
    return train_model(options.data_directory / dataset.path, privacy=level, **dataset.partition_options)


@cache
def _load_test_split(options: Options, name: str, study: wardround.Study) -> EncodedDataset:
    records = read_records(options.data_directory / DATASETS[name].path)
    return EncodedDataset(records.take(records.held_out), study)


def _calibrate_model(model: wardround.Model, dataset: EncodedDataset) -> wardround.Model:
    """Run the evaluation exchange. Totals do not depend on the partition, so patients are assigned round-robin."""
    sites = {site: dataset.take(dataset.patients % len(model.sites) == index) for index, site in enumerate(model.sites)}
    return simulate_evaluation(model, sites)[0]


def _format_range(values: Sequence[float], digits: int = 3) -> str:
    """Return the mean, followed by the range if the values differ."""
    low, mean, high = (f"{value:.{digits}f}" for value in (min(values), np.mean(values), max(values)))
    return mean if low == high else f"{mean} ({low}–{high})"
