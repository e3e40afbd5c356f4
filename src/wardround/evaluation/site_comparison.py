"""Compares a site's own model with the shared and the adapted one, on that site's patients."""

import math

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.evaluation.intervals import Z_95, Metric
from wardround.evaluation.local import score_predictions
from wardround.evaluation.paired_differences import compute_paired_differences
from wardround.evaluation.point_metrics import MAIN_METRICS
from wardround.evaluation.results import SiteComparison
from wardround.models.blend import compute_clipped_log
from wardround.models.classifier import Classifier

type Classified = tuple[np.ndarray, np.ndarray]  # (records, labels) probabilities, and bool predictions


def classify_records(classifier: Classifier, dataset: EncodedDataset) -> Classified:
    """Return the probabilities and the predictions of `classifier`, without calibration."""
    probabilities = classifier.predict_probabilities(dataset)
    return probabilities, classifier.predict_labels(probabilities)


def compute_log_losses(dataset: EncodedDataset, probabilities: np.ndarray) -> np.ndarray:
    """Return (records,) the log loss in nats. If multi-label, it is the mean over the labels."""
    if dataset.study.multi_label:
        return -compute_clipped_log(np.where(dataset.indicators, probabilities, 1 - probabilities)).mean(axis=1)
    return -compute_clipped_log(probabilities[dataset.indicators])


def compute_site_metrics(dataset: EncodedDataset, classified: Classified) -> dict[str, float | None]:
    """Return `MAIN_METRICS`, "auroc" and "log_loss" on `dataset`. An undefined metric is None."""
    study = dataset.study
    scores = score_predictions(dataset.indicators, *classified, dataset.patients, study.labels, study.multi_label)
    log_loss = float(compute_log_losses(dataset, classified[0]).mean()) if len(dataset) else None
    return {name: getattr(scores, name).value for name in (*MAIN_METRICS, "auroc")} | {"log_loss": log_loss}


def compare_site_models(
    dataset: EncodedDataset, alone: Classified, shared: Classified, adapted: Classified | None = None
) -> SiteComparison:
    """Score the models' predictions for `dataset`, and their paired differences from `alone`."""

    def compute_gains(classified: Classified) -> dict[str, Metric]:
        arrays = dataset.indicators, classified[1], alone[1], dataset.patients
        return compute_paired_differences(*arrays, dataset.study.multi_label)

    fields = {}
    if adapted and len(dataset):
        reductions = compute_log_losses(dataset, alone[0]) - compute_log_losses(dataset, adapted[0])
        gains = compute_gains(adapted) | {"log_loss": _estimate_mean(reductions, dataset.patients)}
        fields = {"adapted": compute_site_metrics(dataset, adapted), "adapted_ahead": gains}
    return SiteComparison.model_validate(
        {
            "records": len(dataset),
            "patients": len(np.unique(dataset.patients)),
            "shared": compute_site_metrics(dataset, shared),
            "alone": compute_site_metrics(dataset, alone),
            "ahead": compute_gains(shared),
            **fields,
        }
    )


def _estimate_mean(values: np.ndarray, patients: np.ndarray) -> Metric:
    """Return the mean of `values` (records,). Its variance is that under the null hypothesis, summed by patient."""
    totals = np.bincount(patients, values) / len(values)
    value, margin = float(totals.sum()), Z_95 * math.sqrt(totals @ totals)
    return Metric(value=value, low=value - margin, high=value + margin)
