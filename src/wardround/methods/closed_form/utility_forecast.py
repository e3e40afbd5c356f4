"""Forecasts the effect of privacy noise on each label, by simulating it on one site's records. It spends no budget."""

import math
from dataclasses import dataclass

import numpy as np

from wardround.data.records import compute_patient_weights
from wardround.data.splits import assign_patient_folds
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError, DataError
from wardround.methods.closed_form.groups import compute_bounded_membership, count_groups
from wardround.methods.closed_form.private import PrivateClosedForm
from wardround.methods.closed_form.private_fit import compute_shortfall, fit_private_heads, get_min_patient_count
from wardround.methods.closed_form.private_statistics import (
    ENROLLMENT_BUDGET_FRACTION,
    center_projections,
    compute_enrollment_vector,
    compute_record_weights,
    compute_round_vector,
    get_projection_widths,
    get_segment_fractions,
    unpack_round_vector,
)
from wardround.models.centred import concatenate_inputs, project_inputs
from wardround.privacy.accounting import compute_epsilon, compute_mu
from wardround.privacy.noise import MIN_SITES, compute_total_variance
from wardround.seeds import create_rng
from wardround.study import MAX_EPSILON

FOLD_COUNT, NOISE_DRAW_COUNT = 4, 4
MIN_PATIENTS_FOR_F1 = 10  # of a label, at this site
_SEED_LABEL = "price"  # stored


@dataclass(frozen=True)
class LabelForecast:
    """The forecast for one label. The field names are public JSON keys.

    Attributes:
        patients_here: The number of this site's patients with the label.
        patients: The consortium's number, assuming this site's label distribution.
        drowned: Whether the signal-to-noise ratio is too low. None if this site lacks the label.
        epsilon_needed: For a drowned label, the ε that would suffice. None if no allowed ε does.
        patients_needed: For a drowned label, the total number of patients that would suffice.
        f1: The cross-validated F1 score with noise. None under `MIN_PATIENTS_FOR_F1` patients.
        f1_without_noise: The same estimator's score without noise.
    """

    label: str
    patients_here: float
    patients: float
    drowned: bool | None
    epsilon_needed: float | None
    patients_needed: int | None
    f1: float | None
    f1_without_noise: float | None


@dataclass(frozen=True)
class UtilityForecast:
    """The forecast for `patients` at `sites` in total. A label with under `fewest_per_label` patients is drowned."""

    sites: int
    patients: int
    epsilon: float
    fewest_per_label: int
    labels: tuple[LabelForecast, ...]

    @property
    def drowned(self) -> tuple[str, ...]:
        return tuple(forecast.label for forecast in self.labels if forecast.drowned)


def forecast_utility(
    dataset: EncodedDataset, site_count: int, patient_count: int | None = None, budget_fraction: float = 1.0
) -> UtilityForecast:
    """Forecast a private `closed-form` exchange.

    Args:
        dataset: One site's training records.
        site_count: The number of sites in the consortium.
        patient_count: The number of patients in the consortium. If None, every site is as large as this one.
        budget_fraction: The fraction of the study's budget that the exchange spends.
    """
    study, local_count = dataset.study, len(np.unique(dataset.patients))
    patient_count = local_count * site_count if patient_count is None else patient_count
    _check_arguments(dataset, site_count, local_count, patient_count)
    method, size_ratio = PrivateClosedForm(study, budget_fraction), patient_count / local_count
    mu, delta = method.mu, study.privacy.delta

    # Noise on the consortium's sums is equivalent to noise `size_ratio` times smaller on this site's sums.
    f1, f1_without_noise = _cross_validate(dataset, method, site_count, mu * size_ratio)
    _, sums_fraction, _ = get_segment_fractions(next(iter(dataset.inputs.encoders)) in study.public_data)
    round_noise = compute_round_noise(site_count, mu, method.enrollment_fraction)
    min_count = get_min_patient_count(round_noise / sums_fraction**0.5)
    membership = compute_bounded_membership(dataset)[:, : len(study.labels)]
    weighted_counts = [weights @ membership for weights in compute_record_weights(dataset).values()]
    shortfalls = compute_shortfall(size_ratio * np.array(weighted_counts), min_count)
    counts = compute_patient_weights(dataset.patients) @ dataset.indicators

    forecasts = []
    for index, label in enumerate(study.labels):
        count, shortfall = float(counts[index]), float(shortfalls[index])
        is_low_snr = shortfall > 1 if count else None
        required_mu = shortfall * mu / budget_fraction**0.5
        is_attainable = is_low_snr and required_mu <= compute_mu(MAX_EPSILON, delta)
        forecasts.append(
            LabelForecast(
                label=label,
                patients_here=count,
                patients=count * size_ratio,
                drowned=is_low_snr,
                epsilon_needed=compute_epsilon(required_mu, delta) if is_attainable else None,
                patients_needed=math.ceil(patient_count * shortfall) if is_low_snr else None,
                f1=float(f1[index]) if count >= MIN_PATIENTS_FOR_F1 else None,
                f1_without_noise=float(f1_without_noise[index]) if count >= MIN_PATIENTS_FOR_F1 else None,
            )
        )
    return UtilityForecast(site_count, patient_count, study.privacy.epsilon, math.ceil(min_count), tuple(forecasts))


def _check_arguments(dataset: EncodedDataset, site_count: int, local_count: int, patient_count: int) -> None:
    if dataset.study.method.name != PrivateClosedForm.name:
        raise ConfigurationError(
            f"The method {dataset.study.method.name} adds no noise, so it has no price. Run the forecast on a copy of "
            f"the study with the method {PrivateClosedForm.name}."
        )
    if site_count < MIN_SITES:
        raise ConfigurationError(
            f"A private study needs at least {MIN_SITES} sites, not {site_count}. Correct --sites."
        )
    if not local_count:
        raise DataError(f"{dataset.raw_records.source} has no training records. Check its split column.")
    if patient_count < local_count:
        raise ConfigurationError(
            f"This site has {local_count} patients, so the consortium cannot have {patient_count}. Correct --patients."
        )


def compute_round_noise(site_count: int, mu: float, enrollment_fraction: float = ENROLLMENT_BUDGET_FRACTION) -> float:
    """Return the standard deviation of the noise on each entry of the round's total."""
    return math.sqrt(compute_total_variance(site_count) / (1 - enrollment_fraction)) / mu


def _cross_validate(dataset: EncodedDataset, method: PrivateClosedForm, site_count: int, mu: float) -> np.ndarray:
    """Return (2, labels) each label's cross-validated F1 score: with the round's noise, and without it."""
    study, label_count = dataset.study, len(dataset.study.labels)
    rng = create_rng(study.seed, _SEED_LABEL)
    folds = assign_patient_folds(dataset.patients, dataset.strata, FOLD_COUNT, study.seed)
    true_positives, denominators = np.zeros((2, 2, label_count))
    mu /= 1 - 1 / FOLD_COUNT  # a fold trains on fewer patients, so its noise is reduced in proportion
    enrollment_noise = math.sqrt(site_count / method.enrollment_fraction) / mu
    round_noise = compute_round_noise(site_count, mu, method.enrollment_fraction)
    for fold in np.unique(folds):
        training, test = dataset.take(folds != fold), dataset.take(folds == fold)
        enrollment_total = rng.normal(compute_enrollment_vector(training, method.public_projections), enrollment_noise)
        projections = center_projections(enrollment_total, mu, method.public_projections)
        vector, widths = (
            compute_round_vector(training, projections, study.public_data),
            get_projection_widths(projections),
        )
        rows = np.vstack([concatenate_inputs(project_inputs(projections, chunk)) for _, chunk in test.iter_chunks()])
        patterns = test.get_presence_patterns()
        for index, noise in [(0, round_noise)] * NOISE_DRAW_COUNT + [(1, 0.0)]:
            statistics = unpack_round_vector(
                rng.normal(vector, noise), noise, widths, count_groups(study), study.public_data
            )
            heads = fit_private_heads(study, statistics).heads
            predicted = heads.predict_labels(
                heads.compute_probabilities(heads.compute_logits(rows, patterns, label_count))
            )
            true_positives[index] += (predicted & test.indicators).sum(axis=0)
            denominators[index] += predicted.sum(axis=0) + test.indicators.sum(axis=0)
    return 2 * true_positives / np.maximum(denominators, 1)
