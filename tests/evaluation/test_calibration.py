"""Temperature and label sets, fitted on one draw of patients and evaluated on another."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from tests.support.predictions import compute_pooled_counts, draw_predictions, get_label_names, select_rows
from wardround.evaluation.conformal import fit_label_sets, score_cross_fitted_sets
from wardround.evaluation.local import score_predictions
from wardround.evaluation.temperature import compute_cross_fitted_error, fit_temperature
from wardround.models.calibration import apply_temperature


def compute_error(sample, temperature):
    probabilities = apply_temperature(sample.probabilities, temperature, False)
    return score_predictions(
        sample.truth, probabilities, sample.predicted, sample.patients, get_label_names(sample)
    ).calibration_error.value


def test_apply_temperature_divides_logits():
    logits = np.random.default_rng(0).normal(0, 5, (20, 4))
    assert apply_temperature(softmax(logits, axis=1), 2.5, False) == pytest.approx(softmax(logits / 2.5, axis=1))
    assert apply_temperature(expit(logits), 0.4, True) == pytest.approx(expit(logits / 0.4))
    assert apply_temperature(np.array([[0.0, 1.0]]), 0.01, False).tolist() == [[0, 1]]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("distortion", [0.4, 1, 1.7])
def test_fit_temperature_inverts_known_temperature(distortion, noisy, multi_label):
    rng = np.random.default_rng(1)
    sample = draw_predictions(rng, 6000, separation=1.5, temperature=distortion, multi_label=multi_label)
    counts = compute_pooled_counts(sample, rng if noisy else None, multi_label=multi_label)
    assert fit_temperature(counts) * distortion == pytest.approx(1, abs=0.12)


def test_cross_fitting_scores_each_fold_with_the_other_folds_fit():
    rng = np.random.default_rng(2)
    overconfident, underconfident = (
        draw_predictions(rng, 4000, separation=1.2, temperature=0.4),
        draw_predictions(rng, 4000, separation=1.2, temperature=2),
    )
    assert (
        compute_cross_fitted_error(compute_pooled_counts(overconfident)).value
        < 0.03
        < 0.1
        < compute_error(overconfident, 1)
    )

    # Folds that differ can each be fitted well, but not by the other's fit.
    is_even_patient = (overconfident.patients % 2 == 0)[:, None]
    arrays = ("truth", "probabilities", "predicted")
    mixed = replace(
        overconfident,
        **{
            name: np.where(is_even_patient, getattr(overconfident, name), getattr(underconfident, name))
            for name in arrays
        },
    )
    counts = compute_pooled_counts(mixed)
    assert compute_cross_fitted_error(counts).value > 0.2
    is_covered = [
        fit_label_sets(counts, 1 - fold).compute_membership(subset.probabilities, False)[subset.truth]
        for fold, subset in enumerate(select_rows(mixed, mixed.patients % 2 == fold) for fold in (0, 1))
    ]
    assert score_cross_fitted_sets(counts).coverage.value == pytest.approx(np.concatenate(is_covered).mean())


def test_fit_label_sets_returns_conformal_quantile():
    sample = draw_predictions(np.random.default_rng(3), 1000)
    sets = fit_label_sets(compute_pooled_counts(sample))
    assert sets.assured == tuple("abcd")
    for label, threshold in enumerate(sets.thresholds):
        scores = np.sort(sample.probabilities[sample.truth[:, label], label])
        assert 0 <= logit(scores[(len(scores) + 1) // 10 - 1]) - logit(threshold) < 0.03


def test_fit_label_sets_pools_rare_labels_and_needs_enough_patients():
    rng = np.random.default_rng(4)
    sets = fit_label_sets(compute_pooled_counts(draw_predictions(rng, 500, (0.7, 0.27, 0.015, 0.015))))
    assert sets.assured == ("a", "b")
    assert sets.thresholds[2] == sets.thresholds[3] > 0
    assert (
        fit_label_sets(compute_pooled_counts(select_rows(draw_predictions(rng, 8), np.repeat(np.arange(8), 50))))
        is None
    )
    assert fit_label_sets(compute_pooled_counts(draw_predictions(rng, 300), rng, epsilon=0.2)) is None


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(
    ("noisy", "patients", "max_coverage"), [(False, 300, 0.93), (True, 400, 0.98), (True, 4000, 0.93)]
)
def test_fit_label_sets_covers_new_patients_overall_and_per_assured_label(noisy, patients, max_coverage, multi_label):
    rng, options = np.random.default_rng(5), {"rows": 3, "temperature": 0.6, "multi_label": multi_label}
    new, overall, by_label = draw_predictions(rng, 10_000, **options), [], []
    for _ in range(30):
        sets = fit_label_sets(
            compute_pooled_counts(
                draw_predictions(rng, patients, **options), rng if noisy else None, multi_label=multi_label
            )
        )
        is_in_set = sets.compute_membership(new.probabilities, multi_label)
        overall.append(is_in_set[new.truth].mean())
        by_label += [
            is_in_set[new.truth[:, k], k].mean() for k, name in enumerate(get_label_names(new)) if name in sets.assured
        ]
    assert 0.895 <= np.mean(overall) <= max_coverage
    assert len(by_label) >= 10  # enough assured labels for their mean coverage to be meaningful
    assert np.mean(by_label) >= 0.895


@pytest.mark.parametrize("patients", [0, 50, 300])
def test_fit_temperature_keeps_calibrated_model_unchanged_under_noise(patients):
    rng = np.random.default_rng(6)
    temperatures = [fit_temperature(compute_pooled_counts(draw_predictions(rng, patients), rng)) for _ in range(200)]
    assert np.mean(np.equal(temperatures, 1)) >= 0.98
