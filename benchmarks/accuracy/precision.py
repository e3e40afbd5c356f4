"""The effect of bfloat16 features on accuracy."""

import os
from functools import cache
from itertools import product
from unittest import mock

import numpy as np

from benchmarks.datasets import select_datasets
from benchmarks.harness import Options, Row, Table
from wardround.data.options import DataOptions
from wardround.data.reader import read_records
from wardround.data.records import Records
from wardround.data.splits import assign_patient_folds, compute_class_indices, compute_test_mask
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.pooling_config import PoolingConfig
from wardround.encoders.protocol import Encoder
from wardround.federation.study_builder import build_study
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.fit import fit_heads
from wardround.methods.closed_form.statistics import compute_statistics
from wardround.models.linear import LinearClassifier
from wardround.simulation.partitioning import partition_records

MAX_RECORD_COUNTS = {
    "blood28": 6000,
    "derma28": 3000,
    "retinamnist": 1200,
    "chest5, images": 1000,
    "chest5, images and notes": 1000,
}
FOLD_COUNT, SITE_COUNT, ALPHA = 3, 5, 0.1
TRAINING_PRECISIONS, PREDICTION_PRECISIONS = ("float32", "bfloat16", "mixed"), ("float32", "bfloat16")


def measure_mixed_precision(options: Options) -> Table:
    """Accuracy when hardware differs.

    Accuracy of `closed-form` without noise over three patient folds of the training split, and the points gained, with
    their standard error, when it trains → predicts in other precisions. In *mixed*, three of five skewed sites use
    bfloat16, so rounding is correlated with the labels.
    """
    pairs = list(product(TRAINING_PRECISIONS, PREDICTION_PRECISIONS))
    yield ["Data", "Records", "float32", *(" → ".join(pair) for pair in pairs[1:])]
    results = []
    for name, dataset in select_datasets(options, *MAX_RECORD_COUNTS).items():
        data_options = DataOptions.from_keywords(text=dataset.text_columns[0])
        records = read_records(options.data_directory / dataset.path, data_options)
        indices = np.random.default_rng(0).permutation(np.flatnonzero(~compute_test_mask(records, 0)))
        results.append(_cross_validate(records.take(indices[: 60 if options.quick else MAX_RECORD_COUNTS[name]])))
        yield _format_gains(name, results[-1])
    yield _format_gains("All", np.hstack(results))


def _cross_validate(records: Records) -> np.ndarray:
    """Return (training precisions × prediction precisions, records) whether each held-out prediction is correct."""
    study = build_study(records, method="closed-form", settings={}, privacy={"level": "open"})

    @cache
    def get_features(precision: str, name: str, pooling: PoolingConfig | None) -> np.ndarray:
        with mock.patch.dict(os.environ, WARDROUND_PRECISION=precision):
            return EncodedDataset(records, study).get_features(name, pooling)

    def build_dataset(uses_bfloat16: bool | np.ndarray) -> EncodedDataset:
        def encode(encoder: Encoder, _: np.ndarray, pooling: PoolingConfig | None) -> np.ndarray:
            reduced, full = (get_features(precision, encoder.name, pooling) for precision in ("bfloat16", "float32"))
            return np.where(np.reshape(uses_bfloat16, (-1, 1)), reduced, full)

        return EncodedDataset(records, study, encode)

    layout = ClosedForm(study).layout
    folds = assign_patient_folds(records.patients, compute_class_indices(records), FOLD_COUNT, seed=0)
    is_correct = np.zeros((len(TRAINING_PRECISIONS), len(PREDICTION_PRECISIONS), len(records)), bool)
    for fold in range(FOLD_COUNT):
        sites = list(partition_records(records, "omnimed", SITE_COUNT, ALPHA, seed=fold).values())
        masks = {"float32": False, "bfloat16": True, "mixed": np.isin(np.arange(len(records)), np.hstack(sites[::2]))}
        for training_precision, rows in zip(TRAINING_PRECISIONS, is_correct, strict=True):
            statistics = compute_statistics(build_dataset(masks[training_precision]).take(folds != fold), layout)
            classifier = LinearClassifier(layout, fit_heads(statistics, layout).heads)
            for prediction_precision, row in zip(PREDICTION_PRECISIONS, rows, strict=True):
                test = build_dataset(masks[prediction_precision]).take(folds == fold)
                row[folds == fold] = classifier.predict_probabilities(test).argmax(axis=1) == test.targets
    return is_correct.reshape(-1, len(records))


def _format_gains(name: str, is_correct: np.ndarray) -> Row:
    gains = 100 * (is_correct[1:].astype(int) - is_correct[0])
    errors = gains.std(axis=1) / np.sqrt(gains.shape[1])
    cells = (f"{gain:+.2f} ± {error:.2f}" for gain, error in zip(gains.mean(axis=1), errors, strict=True))
    return [name, f"{is_correct.shape[1]:,}", f"{is_correct[0].mean():.2%}", *cells]
