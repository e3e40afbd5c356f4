"""Forecasts what one site gains on its own patients from a study, by extrapolating the site's own learning curve.

Error falls as a power of the number of patients. The site measures the exponent on its own records, and the other
sites' patients count as extra ones: in full without noise, and for less with it.
"""

import math
from dataclasses import dataclass

import numpy as np

from wardround.data.records import compute_patient_weights
from wardround.encoders.dataset import EncodedDataset
from wardround.evaluation.site_comparison import compute_log_losses, compute_site_metrics
from wardround.methods.adaptation import LocalFit, fit_local_classifier, fit_stack
from wardround.methods.closed_form.private_statistics import CLASS_SUMS_FRACTION, MIN_PROJECTION_WIDTH, WIDTH_SCALE
from wardround.methods.closed_form.projection import MAX_PROJECTION_WIDTH
from wardround.methods.closed_form.utility_forecast import compute_round_noise
from wardround.privacy.accounting import compute_mu

MIN_FORECAST_PATIENTS = 20
PRIOR_EXPONENT, PRIOR_EXPONENT_PATIENTS = 0.2, 150  # a small site's measured exponent is shrunk towards this one
EXTRAPOLATION_FACTOR = 0.65  # of the exponent: a learning curve flattens, and other sites differ from this one
PRIVATE_EFFICIENCY = 0.3  # the private fit reads a projection of the features, so it realizes part of the exponent
TRANSFER_RANGE = (0.2, 1.8)  # multiples of the expected exponent, for the ends of a range

# For each metric: its error's exponent relative to that of log loss, and the scale of the gain's sampling error.
METRIC_SCALES = {"accuracy": (1.0, 0.75), "auroc": (1.5, 0.6), "log_loss": (1.0, 0.8)}

MIN_LOG_LOSS_REDUCTION = 0.03  # a study is worthwhile if it is expected to remove this fraction
CANDIDATE_SIZE_FACTORS, CANDIDATE_EPSILONS = (1.5, 2, 3, 5, 10, 20, 50), (2.0, 3.0, 4.0, 6.0, 8.0, 10.0)


@dataclass(frozen=True)
class GainRange:
    """The expected value of adapted less alone, and a range that should hold it 8 times in 10."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class LevelForecast:
    """The `gains` at one privacy level by metric, and whether they are `worthwhile`."""

    gains: dict[str, GainRange]
    worthwhile: bool


@dataclass(frozen=True)
class GainForecast:
    """What a site can expect on its own patients. The field names are public JSON keys.

    Attributes:
        alone: The cross-validated metrics of the site's own model. An undefined metric is omitted.
        patients_needed: If a `private` study is not worthwhile, a total that would make it so. None if none does.
        epsilon_needed: Likewise, an ε.
    """

    alone: dict[str, float]
    private: LevelForecast
    masked: LevelForecast
    patients_needed: int | None
    epsilon_needed: float | None


def forecast_gain(
    dataset: EncodedDataset, site_count: int, patient_count: int, local: LocalFit | None = None
) -> GainForecast | None:
    """Forecast the gain of `adapt` after a `closed-form` study. Return None under `MIN_FORECAST_PATIENTS`.

    Args:
        dataset: One site's training records.
        site_count: The number of sites in the consortium.
        patient_count: The number of patients in the consortium, who are assumed to have this site's label mix.
        local: `fit_local_classifier(dataset, learning_curve=True)`, if the caller has it already.
    """
    if (local_count := len(np.unique(dataset.patients))) < MIN_FORECAST_PATIENTS:
        return None
    local = local or fit_local_classifier(dataset, learning_curve=True)
    assert local.held_out_at_half is not None
    metrics = compute_site_metrics(dataset, (local.held_out, local.classifier.predict_labels(local.held_out)))
    alone = {name: value for name in METRIC_SCALES if (value := metrics[name]) is not None}
    loss, loss_at_half = (_compute_recalibrated_loss(dataset, x) for x in (local.held_out, local.held_out_at_half))
    weight = local_count / (local_count + PRIOR_EXPONENT_PATIENTS)
    exponent = max(weight * math.log2(loss_at_half / loss) + (1 - weight) * PRIOR_EXPONENT, 0)
    counts = compute_patient_weights(dataset.patients) @ dataset.indicators
    privacy = dataset.study.privacy

    def compute_decay(total_count: float, epsilon: float | None) -> float:
        """Return −log of the factor by which the study multiplies the log loss. Without `epsilon`, it has no noise."""
        other_counts, efficiency = counts * (total_count / local_count - 1), 1.0
        if epsilon:
            mu, efficiency = compute_mu(epsilon, privacy.delta), PRIVATE_EFFICIENCY
            width = np.clip(WIDTH_SCALE * math.sqrt(total_count * mu), MIN_PROJECTION_WIDTH, MAX_PROJECTION_WIDTH)
            noise_energy = width * compute_round_noise(site_count, mu) ** 2 / CLASS_SUMS_FRACTION
            other_counts = other_counts**2 / (other_counts + noise_energy)
        growth = np.log1p(other_counts / np.maximum(counts, 1e-9))
        return EXTRAPOLATION_FACTOR * efficiency * exponent * float(np.average(growth, weights=counts + 1e-9))

    def is_worthwhile(decay: float) -> bool:
        return -math.expm1(-decay) >= MIN_LOG_LOSS_REDUCTION

    def forecast_level(decay: float) -> LevelForecast:
        gains = {name: _forecast_metric(name, value, loss, decay, local_count) for name, value in alone.items()}
        return LevelForecast(gains, is_worthwhile(decay))

    private = forecast_level(compute_decay(patient_count, privacy.epsilon))
    sizes = (round(factor * patient_count) for factor in CANDIDATE_SIZE_FACTORS if not private.worthwhile)
    epsilons = (epsilon for epsilon in CANDIDATE_EPSILONS if epsilon > privacy.epsilon and not private.worthwhile)
    return GainForecast(
        alone=alone,
        private=private,
        masked=forecast_level(compute_decay(patient_count, None)),
        patients_needed=next((size for size in sizes if is_worthwhile(compute_decay(size, privacy.epsilon))), None),
        epsilon_needed=next((each for each in epsilons if is_worthwhile(compute_decay(patient_count, each))), None),
    )


def _compute_recalibrated_loss(dataset: EncodedDataset, held_out: np.ndarray) -> float:
    """Return the log loss of the site's `held_out` probabilities after stacking without any study."""
    probabilities = fit_stack(dataset, held_out, [held_out]).combine_probabilities(held_out, [held_out])
    return max(float(compute_log_losses(dataset, probabilities).mean()), 1e-3)


def _forecast_metric(name: str, alone: float, recalibrated_loss: float, decay: float, local_count: int) -> GainRange:
    relative_exponent, sampling_scale = METRIC_SCALES[name]
    is_loss = name == "log_loss"
    error = alone if is_loss else 1 - alone
    start = min(recalibrated_loss, error) if is_loss else error
    value, low, high = (
        error - start * math.exp(-transfer * relative_exponent * decay) for transfer in (1.0, *TRANSFER_RANGE)
    )
    margin = sampling_scale * math.sqrt((error + 1 / local_count) / local_count)
    low, high = value - math.hypot(value - low, margin), min(value + math.hypot(high - value, margin), error)
    return GainRange(-value, -high, -low) if is_loss else GainRange(value, low, high)
