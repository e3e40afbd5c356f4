import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from wardround.methods.refine.newton import MAX_STEP_NORM, NewtonState
from wardround.methods.refine.objective import Objective
from wardround.models.refined import BasePredictions

RECORDS, WIDTH = 30, BasePredictions.count_terms(3, 2)


@pytest.fixture
def objective(rng, monkeypatch):
    monkeypatch.setattr("wardround.models.refined.MAX_CHUNK_ENTRIES", 7 * 3 * WIDTH)
    predictions = BasePredictions(*rng.dirichlet(np.ones(3), (2, RECORDS)), rng.random((RECORDS, 3, 2)))
    return Objective(
        predictions, np.log([[1, 2, 4]] * RECORDS), rng.integers(3, size=RECORDS), np.arange(RECORDS) ** 2 // 58
    )


def test_compute_derivatives_at_zero_gives_patient_weighted_base_loss(objective):
    adjusted = objective.base_predictions.probabilities * [1, 2, 4]
    record_weights = [1 / list(objective.patients).count(patient) for patient in objective.patients]
    expected = log_loss(
        objective.targets, adjusted / adjusted.sum(axis=1)[:, None], sample_weight=record_weights, normalize=False
    )
    assert objective.compute_derivatives(np.zeros(WIDTH), np.ones(RECORDS, bool))[0] == pytest.approx(expected)


def test_compute_derivatives_matches_finite_differences(objective, rng):
    weights, mask = rng.normal(0, 0.3, WIDTH), objective.patients % 3 > 0
    _, gradient, hessian = objective.compute_derivatives(weights, mask)
    for order, actual in enumerate([gradient, hessian]):
        expected = approx_fprime(
            weights, lambda point, order=order: objective.compute_derivatives(point, mask)[order], 1e-7
        )
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_patient_losses_and_gradients_match_masked_derivatives(objective, rng):
    weights = rng.normal(0, 0.3, WIDTH)
    losses, gradients = objective.compute_patient_losses(weights[None]), objective.compute_patient_gradients(weights)
    for patient in set(objective.patients):
        loss, gradient, _ = objective.compute_derivatives(weights, objective.patients == patient)
        np.testing.assert_allclose([losses[patient, 0], *gradients[patient]], [loss, *gradient], atol=1e-12)


def run_newton(rows, targets, offset, ridge, steps):
    newton = NewtonState.from_zero(1, rows.shape[1])
    for _ in range(steps):
        logits = rows @ newton.trial_weights[0] + offset
        loss, probability = (np.logaddexp(0, logits) - targets * logits).sum(), expit(logits)
        derivatives = loss, rows.T @ (probability - targets), rows.T * (probability * (1 - probability)) @ rows
        before, newton = newton, newton.take_step(*(np.array([part]) for part in derivatives), ridge)
        assert np.linalg.norm(newton.trial_weights - before.trial_weights) <= MAX_STEP_NORM + 1e-9
    return newton.best_weights[0]


def test_take_step_converges_to_logistic_regression(rng):
    rows = rng.normal(size=(200, 5))
    targets = rng.random(200) < expit(rows.sum(axis=1))
    expected = LogisticRegression(alpha=2, fit_intercept=False, tol=1e-10).fit(rows, targets).coef_[0]
    np.testing.assert_allclose(run_newton(rows, targets, 0, ridge=2, steps=7), expected, atol=1e-5)


def test_take_step_converges_from_confidently_wrong_offset():
    """Half of the records are positive, so the weight must cancel the offset. Plain Newton steps diverge here."""
    actual = run_newton(np.full((100, 1), 5.0), np.arange(100) % 2, offset=9, ridge=1e-3, steps=12)
    assert actual == pytest.approx([-9 / 5], abs=1e-3)
