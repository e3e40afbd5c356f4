import numpy as np
import pytest
from sklearn.metrics import f1_score

from tests.support.noise import train_privately
from tests.support.synthetic_features import SyntheticFeatures, generate_blobs
from wardround.errors import ConfigurationError, DataError
from wardround.methods.closed_form.utility_forecast import forecast_utility

TARGETS = np.tile(np.repeat([0, 1, 2, 3], [200, 80, 11, 3]), 8)  # the label "4" has no patients
SITE, CONSORTIUM = np.arange(294), np.arange(3 * 294)


@pytest.fixture
def population(monkeypatch):
    return SyntheticFeatures(monkeypatch, "private").create_dataset(
        TARGETS, generate_blobs(np.random.default_rng(0), TARGETS, 40, 3), labels=5
    )


def test_forecast_utility_matches_private_run(population):
    forecast, test = forecast_utility(population.take(SITE), 3), population.take(np.arange(3 * 294, len(population)))
    method, state = train_privately(population.take(CONSORTIUM), np.random.default_rng(1))
    f1 = f1_score(test.targets, method.build_classifier(state).predict_probabilities(test).argmax(axis=1), average=None)

    assert [label.patients for label in forecast.labels] == [600, 240, 33, 9, 0]
    assert forecast.drowned == ("2", "3") == method.get_low_snr_labels(state)[:2]
    np.testing.assert_allclose([label.f1 for label in forecast.labels[:2]], f1[:2], atol=0.07)


def test_forecast_utility_omits_estimates_for_rare_and_absent_labels(population):
    *_, rare, absent = forecast_utility(population.take(SITE), 3).labels
    assert (rare.drowned, rare.f1, rare.f1_without_noise) == (True, None, None)
    assert (absent.drowned, absent.epsilon_needed, absent.patients_needed, absent.f1) == (None,) * 4


def test_forecast_utility_reports_minimal_epsilon_and_patient_count(population):
    site = population.take(SITE)
    label = forecast_utility(site, 3).labels[2]
    for margin, drowned in (1.01, False), (0.97, True):
        higher_epsilon = site.with_study(site.study.replace(privacy={"epsilon": label.epsilon_needed * margin}))
        assert forecast_utility(higher_epsilon, 3).labels[2].drowned == drowned
        assert forecast_utility(site, 3, round(label.patients_needed * margin)).labels[2].drowned == drowned


def test_forecast_utility_accepts_single_patient(population):
    assert forecast_utility(population.take(np.arange(1)), 3).drowned == ("0",)


@pytest.mark.parametrize(
    ("records", "sites", "patients", "error_class", "message"),
    [
        (294, 2, None, ConfigurationError, "--sites"),
        (0, 3, None, DataError, "no training records"),
        (294, 3, 100, ConfigurationError, "--patients"),
    ],
)
def test_forecast_utility_rejects_invalid_counts(population, records, sites, patients, error_class, message):
    with pytest.raises(error_class, match=message):
        forecast_utility(population.take(np.arange(records)), sites, patients)


def test_forecast_utility_rejects_method_without_noise(population):
    with pytest.raises(ConfigurationError, match="fedavg"):
        forecast_utility(population.with_study(population.study.replace(method={"name": "fedavg"})), 3)
