"""Simulated predictions with known true scores, and their counts after an evaluation exchange."""

import numpy as np
from scipy.special import expit, softmax

from wardround.evaluation.counts import CountLayout, Counts, LabeledPredictions, compute_counts
from wardround.federation.evaluation import BUDGET_FRACTIONS
from wardround.models.calibration import apply_temperature
from wardround.models.classifier import select_top_label
from wardround.privacy.accounting import compute_mu
from wardround.privacy.noise import compute_total_variance

PRIOR = (0.5, 0.3, 0.15, 0.05)


def draw_predictions(
    rng, patients, prior=PRIOR, *, separation=2.0, rows=1, correlation=0.8, temperature=1.0, multi_label=False
):
    """Return predictions that are calibrated at `temperature` 1, with 1 to `rows` records per patient."""
    prior, patient_indices = np.array(prior), np.repeat(np.arange(patients), rng.integers(1, rows + 1, patients))
    if multi_label:
        truth = (rng.random((patients, len(prior))) < prior)[patient_indices]
    else:
        truth = np.eye(len(prior), dtype=bool)[rng.choice(len(prior), patients, p=prior)][patient_indices]
    patient_noise, record_noise = rng.normal(size=(patients, len(prior)))[patient_indices], rng.normal(size=truth.shape)
    evidence = separation * (
        separation * truth + np.sqrt(correlation) * patient_noise + np.sqrt(1 - correlation) * record_noise
    )
    if multi_label:
        posterior = expit(evidence - separation**2 / 2 + np.log(prior / (1 - prior)))
    else:
        posterior = softmax(evidence + np.log(prior), axis=1)
    probabilities = apply_temperature(posterior, temperature, multi_label)
    return LabeledPredictions(
        truth, probabilities, probabilities > 0.5 if multi_label else select_top_label(probabilities), patient_indices
    )


def get_label_names(sample):
    return tuple("abcdefghijklmnop"[: sample.truth.shape[1]])


def select_rows(sample, rows):
    patients = np.unique(sample.patients[rows], return_inverse=True)[1]
    return LabeledPredictions(sample.truth[rows], sample.probabilities[rows], sample.predicted[rows], patients)


def compute_pooled_counts(sample, rng=None, *, multi_label=False, epsilon=4):
    """Return the pooled counts, with the noise of five sites if `rng` is given."""
    layout = CountLayout.create_mergeable(get_label_names(sample), multi_label, noisy=rng is not None)
    sums = compute_counts(layout, sample, sample.patients % 2)
    if rng is None:
        return Counts(layout, sums)
    unit = np.sqrt(compute_total_variance(5)) / compute_mu(epsilon, 1e-5)
    noise = {name: unit * bound / np.sqrt(BUDGET_FRACTIONS[name]) for name, bound in layout.sensitivities.items()}
    return Counts(layout, {name: rng.normal(sums[name], noise[name]) for name in sums}, noise)
