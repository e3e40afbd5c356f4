import numpy as np
import pytest

from tests.methods.test_adaptation import adapt_site, train_exactly
from tests.support.synthetic_features import SyntheticFeatures
from wardround.evaluation.site_comparison import classify_records, compute_site_metrics
from wardround.methods.gain_forecast import MIN_FORECAST_PATIENTS, forecast_gain

TARGETS = np.arange(4000) % 3


def create_population(monkeypatch, width):
    images = np.random.default_rng(0).normal(size=(len(TARGETS), width)) + 2.5 * np.eye(3, width)[TARGETS]
    return SyntheticFeatures(monkeypatch, "private").create_dataset(TARGETS, images)


def test_forecast_gain_approximates_gain_of_small_site(monkeypatch):
    population = create_population(monkeypatch, 200)
    site, test = population.take(np.arange(150)), population.take(np.arange(2000, 4000))
    adapted = adapt_site(train_exactly(population.take(np.arange(750))), site).classifier
    after, before = (compute_site_metrics(test, classify_records(each, test)) for each in (adapted, adapted.local))
    forecast = forecast_gain(site, 5, 750)
    gain = forecast.masked.gains["log_loss"]
    # The forecast is discounted for differences between sites, which this population lacks.
    assert 0.4 < gain.value / (after["log_loss"] - before["log_loss"]) < 1
    assert gain.low < gain.value < gain.high < 0
    assert forecast.masked.worthwhile
    assert 0 < forecast.private.gains["accuracy"].value < forecast.masked.gains["accuracy"].value


def test_forecast_gain_finds_study_not_worthwhile_if_learning_curve_is_flat(monkeypatch):
    forecast = forecast_gain(create_population(monkeypatch, 8).take(np.arange(2000)), 3, 6000)
    assert not forecast.private.worthwhile
    assert not forecast.masked.worthwhile
    assert forecast.masked.gains["accuracy"].value == pytest.approx(0, abs=0.005)


def test_forecast_gain_names_size_and_epsilon_that_make_study_worthwhile(monkeypatch):
    site = create_population(monkeypatch, 200).take(np.arange(150))
    site = site.with_study(site.study.replace(privacy={"epsilon": 0.5}))
    forecast = forecast_gain(site, 5, 750)
    assert not forecast.private.worthwhile
    assert forecast_gain(site, 5, forecast.patients_needed).private.worthwhile
    higher_epsilon = site.with_study(site.study.replace(privacy={"epsilon": forecast.epsilon_needed}))
    assert forecast_gain(higher_epsilon, 5, 750).private.worthwhile


def test_forecast_gain_returns_none_for_too_few_patients(monkeypatch):
    assert forecast_gain(create_population(monkeypatch, 8).take(np.arange(MIN_FORECAST_PATIENTS - 1)), 3, 100) is None
