"""Score a model on one site's records, overall and by subgroup. The scores are exact and stay at the site."""

from collections.abc import Mapping

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.evaluation.counts import CountLayout, Counts, LabeledPredictions, compute_counts
from wardround.evaluation.intervals import Metric, estimate_clustered_proportion
from wardround.evaluation.metrics import Scores, compute_scores
from wardround.evaluation.point_metrics import NO_CASE_REASON
from wardround.evaluation.results import Evaluation, SetScores
from wardround.evaluation.subgroups import compute_subgroup_masks
from wardround.models.model import Model


def score_predictions(
    truth: np.ndarray,
    probabilities: np.ndarray,
    predicted: np.ndarray,
    patients: np.ndarray,
    labels: tuple[str, ...],
    multi_label: bool = False,
) -> Scores:
    """Compute all metrics of some predictions.

    Args:
        truth: (records, labels) bool.
        probabilities: (records, labels).
        predicted: (records, labels) bool.
        patients: (records,) patient ids or indices.
        labels: The labels' names.
        multi_label: Whether a record may have several labels.
    """
    layout = CountLayout(labels, multi_label)
    predictions = LabeledPredictions(truth, probabilities, predicted, np.unique(patients, return_inverse=True)[1])
    return compute_scores(Counts(layout, compute_counts(layout, predictions)))


def evaluate_locally(
    model: Model, dataset: EncodedDataset, groups: Mapping[str, np.ndarray] | None = None
) -> Evaluation:
    """Score `model` on `dataset`.

    Args:
        model: The trained model.
        dataset: Labelled records.
        groups: The (records,) strings of each column to group by. The presence of each optional input is added.
    """
    dataset = dataset.with_study(model.study)
    predictions, truth, patients = model.compute_predictions(dataset), dataset.indicators, dataset.patients

    def score_rows(rows: np.ndarray | slice) -> Scores:
        arrays = truth[rows], predictions.probabilities[rows], predictions.predicted[rows], patients[rows]
        return score_predictions(*arrays, model.labels, model.study.multi_label)

    masks = {column: compute_subgroup_masks(column, values) for column, values in (groups or {}).items()}
    for name, encoder in dataset.inputs.encoders.items():
        if (is_present := dataset.get_presence(name)).any() and not is_present.all():
            column = f"{encoder.block_name} present" if encoder.block_name in masks else encoder.block_name
            masks[column] = {"with": is_present, "without": ~is_present}
    sets, is_ood = predictions.sets, predictions.unfamiliar
    return Evaluation(
        scores=score_rows(slice(None)),
        groups={column: {name: score_rows(rows) for name, rows in masks[column].items()} for column in masks},
        sets=None if sets is None else _score_label_sets(sets, truth, patients, model.labels),
        unfamiliar=None if is_ood is None else _estimate_proportion(is_ood, np.ones(len(truth)), patients),
    )


def _score_label_sets(sets: np.ndarray, truth: np.ndarray, patients: np.ndarray, labels: tuple[str, ...]) -> SetScores:
    covered, sizes = sets & truth, sets.sum(axis=1)
    return SetScores(
        coverage=_estimate_proportion(covered.sum(axis=1), truth.sum(axis=1), patients),
        size=Metric(value=sizes.mean()) if len(sets) else Metric(reason="no records"),
        empty=_estimate_proportion(sizes == 0, np.ones(len(sets)), patients),
        labels={
            name: _estimate_proportion(covered[:, label], truth[:, label], patients)
            for label, name in enumerate(labels)
        },
    )


def _estimate_proportion(hits: np.ndarray, totals: np.ndarray, patients: np.ndarray) -> Metric:
    return estimate_clustered_proportion(np.bincount(patients, hits), np.bincount(patients, totals), NO_CASE_REASON)
