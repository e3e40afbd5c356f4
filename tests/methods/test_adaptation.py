from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tests.support.noise import fit_private_classifier
from tests.support.synthetic_features import SyntheticFeatures, compute_accuracy, fit_exact_classifier
from wardround.errors import DataError
from wardround.methods import adaptation
from wardround.methods.adaptation import TrainingOverlap, adapt_classifier
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.private_fit import fit_site_discriminant
from wardround.methods.closed_form.private_statistics import NoisyStatistics
from wardround.methods.closed_form.statistics import compute_statistics
from wardround.methods.protocol import Aggregate, ServerState
from wardround.models.blend import Blend
from wardround.models.classifier import deserialize_classifier, select_top_label

TARGETS = np.arange(5000) % 3
TRAINING, TEST = np.arange(3000), np.arange(3000, 5000)


@pytest.fixture
def population(monkeypatch):
    images = np.random.default_rng(0).normal(size=(len(TARGETS), 100)) + 2 * np.eye(3, 100)[TARGETS]
    return SyntheticFeatures(monkeypatch, "private").create_dataset(TARGETS, images)


def train_exactly(dataset, study_format=2):
    method = ClosedForm(dataset.study.replace(privacy={"level": "open"}, format=study_format))
    aggregate = Aggregate(sums=compute_statistics(dataset, method.layout).to_tensors())
    return method.build_classifier(method.aggregate_updates(ServerState(), aggregate))


def train_shared(dataset, level, study_format=2):
    if level != "private":
        return train_exactly(dataset, study_format)
    dataset = dataset.with_study(dataset.study.replace(format=study_format))
    return fit_private_classifier(dataset, np.random.default_rng(0))


def adapt_site(shared, site, trained=True, is_exact=True):
    return adapt_classifier(shared, site, TrainingOverlap(np.broadcast_to(trained, len(site)), is_exact))


def compute_accuracies(dataset, *classifiers):
    return [compute_accuracy(classifier.predict_probabilities(dataset), dataset) for classifier in classifiers]


class MemorizingClassifier:
    """Confident on every record, but correct only on its training records."""

    predict_labels = staticmethod(select_top_label)

    def __init__(self, training):
        self.training = training

    def predict_probabilities(self, dataset):
        rows = dataset.raw_records.rows
        is_known = np.isin(rows, self.training.raw_records.rows)
        return 0.1 + 0.7 * np.eye(3)[np.where(is_known, dataset.targets, rows // 3 % 3)]


def test_mix_probabilities_matches_hand_calculation():
    # Shifted, the shared model says (3/4, 1/4); mixed, that is (1/2, 1/2); tilted, (1/5, 4/5).
    blend = Blend(0.5, shift=np.log([3, 1]), tilt=np.log([1, 4]))
    np.testing.assert_allclose(blend.mix_probabilities(np.array([[0.5, 0.5]]), np.array([[0.25, 0.75]])), [[0.2, 0.8]])


@pytest.mark.parametrize("level", ["private", "open"])
@pytest.mark.parametrize(("trained", "is_exact"), [(True, True), (True, False), (False, True)])
def test_adapt_classifier_improves_small_site(population, level, trained, is_exact):
    site, test = population.take(np.arange(90)), population.take(TEST)
    fit = adapt_site(train_shared(population.take(TRAINING[0 if trained else 90 :]), level), site, trained, is_exact)
    adapted, alone = compute_accuracies(test, fit.classifier, fit.classifier.local)
    assert adapted > alone + 0.05
    assert not fit.adaptation.optimistic
    assert fit.adaptation.uses_totals == (level == "private" and is_exact)
    assert fit.adaptation.blended["log_loss"] < fit.adaptation.alone["log_loss"]


def test_adapt_classifier_subtracts_only_contributed_sums_and_keeps_noise(population, monkeypatch):
    shared = train_shared(population.take(np.arange(300)), "private")
    calls, fit_heads = [], adaptation.fit_private_heads
    monkeypatch.setattr(
        adaptation,
        "fit_private_heads",
        lambda study, others, local: calls.append((others, local)) or fit_heads(study, others, local=local),
    )
    adapt_site(shared, population.take(np.arange(210, 360)), trained=np.arange(150) < 90)
    others, local = (statistics["image"] for statistics in calls[-1])
    np.testing.assert_allclose(shared.totals["image/counts"] - others.counts, 30)
    np.testing.assert_allclose(local.counts, 50)
    assert others.sums_noise == shared.totals["image/noise"][1] > 1


@pytest.mark.parametrize("level", ["private", "open"])
def test_adapt_classifier_finds_no_signal_in_random_labels(monkeypatch, level):
    images = np.random.default_rng(0).normal(size=(450, 400))
    training = SyntheticFeatures(monkeypatch, "private").create_dataset(TARGETS[:450], images, epsilon=20)
    shared, site = train_shared(training, level), training.take(np.arange(300))
    assert compute_accuracies(site, shared)[0] > 0.55
    fit = adapt_site(shared, site)
    assert compute_accuracy(fit.held_out, site) < 0.43
    assert fit.adaptation.shared["accuracy"] < 0.43


def test_adapt_classifier_ignores_pure_noise_model(population):
    site = population.take(np.arange(300))
    fit = adapt_site(train_shared(site.take(np.arange(0)), "private"), site, trained=False, is_exact=False)
    adapted, alone = compute_accuracies(population.take(TEST), fit.classifier, fit.classifier.local)
    assert fit.adaptation.weight < 0.2
    assert adapted == pytest.approx(alone, abs=0.015)


def test_adapt_classifier_limits_weight_of_memorizing_model(population):
    site = population.take(np.arange(600))
    fit = adapt_site(MemorizingClassifier(site), site)
    adapted, alone = compute_accuracies(population.take(TEST), fit.classifier, fit.classifier.local)
    assert fit.adaptation.shared["accuracy"] == 1
    assert fit.adaptation.optimistic
    assert adapted > alone - 0.02
    assert compute_accuracy(fit.held_out, site) == pytest.approx(adapted, abs=0.05)


@pytest.mark.parametrize("level", ["private", "open"])
def test_adapt_classifier_improves_on_format_1_model(population, level):
    shared = train_shared(population.take(TRAINING), level, study_format=1)
    assert not any("totals" in name or "unseen" in name for name in shared.serialize()[1])
    fit = adapt_site(shared, population.take(np.arange(90)))
    adapted, alone = compute_accuracies(population.take(TEST), fit.classifier, fit.classifier.local)
    assert adapted > alone + 0.03
    assert fit.adaptation.optimistic == (level == "open")


def test_exact_model_holds_no_sums(population):
    names = train_exactly(population.take(TRAINING)).serialize()[1]
    assert set(names) == {"plain.labels", "plain.weights", "plain.bias", "unseen/stretch", "unseen/shift"}
    weights, shift = names["plain.weights"], names["unseen/shift"]
    assert np.linalg.matrix_rank(np.vstack([weights.T, shift]), tol=1e-6) == np.linalg.matrix_rank(weights, tol=1e-6)


def test_adapt_classifier_cross_validates_by_patient(monkeypatch):
    rng, patients = np.random.default_rng(0), np.arange(360) // 4
    site = SyntheticFeatures(monkeypatch, "open").create_dataset(
        patients % 3, rng.normal(size=(90, 100))[patients], patients=patients
    )
    assert adapt_site(fit_exact_classifier(site), site).adaptation.alone["accuracy"] < 0.5


@pytest.mark.parametrize("level", ["private", "open"])
def test_adapt_classifier_predicts_label_that_site_lacks(monkeypatch, level):
    images = np.random.default_rng(0).normal(size=(len(TARGETS), 30)) + 5 * np.eye(3, 30)[TARGETS]
    population = SyntheticFeatures(monkeypatch, "private").create_dataset(TARGETS, images)
    site, test = population.take(np.flatnonzero(TARGETS < 2)[:100]), population.take(TEST)
    fit = adapt_site(train_shared(population.take(TRAINING), level), site)
    is_predicted = fit.classifier.predict_probabilities(test).argmax(axis=1) == 2
    assert fit.adaptation.missing == ("2",)
    assert is_predicted[test.targets == 2].mean() > 0.3
    assert is_predicted[test.targets != 2].mean() < 0.01


@pytest.mark.parametrize("level", ["private", "open"])
def test_adapt_classifier_improves_multi_label_site(monkeypatch, level):
    rng = np.random.default_rng(0)
    truth = rng.random((5000, 3)) < [0.5, 0.3, 0.1]
    truth[:80, 2], truth[:, 0] = False, truth[:, 0] | ~truth[:, 1]
    images = rng.normal(size=(5000, 60)) + 2 * truth @ np.eye(3, 60)
    population = SyntheticFeatures(monkeypatch, "private").create_dataset(truth, images)
    fit = adapt_site(train_shared(population.take(TRAINING), level), population.take(np.arange(80)))
    restored = deserialize_classifier(fit.classifier.kind, population.study, *fit.classifier.serialize())
    adapted, alone = (each.predict_probabilities(population.take(TEST)) for each in (restored, restored.local))
    assert log_loss(truth[TEST, 1], adapted[:, 1]) < log_loss(truth[TEST, 1], alone[:, 1]) - 0.03
    assert roc_auc_score(truth[TEST, 2], adapted[:, 2]) > 0.8
    assert restored.predict_labels(adapted).sum(axis=1).max() > 1


def test_stacked_classifier_round_trips_and_adapts_again(population):
    site, test = population.take(np.arange(60)), population.take(TEST)
    fit = adapt_site(train_shared(population.take(TRAINING), "private"), site)
    restored = deserialize_classifier(fit.classifier.kind, site.study, *fit.classifier.serialize())
    np.testing.assert_array_equal(restored.predict_probabilities(test), fit.classifier.predict_probabilities(test))
    assert adapt_site(restored, site).adaptation == fit.adaptation


def test_fit_site_discriminant_weights_totals_by_precision():
    # The site separates the labels along axis 0, and the larger totals along axis 1.
    local = NoisyStatistics(np.eye(2) * 50, np.array([[15.0, 0], [-15, 0]]), np.full(2, 50.0), 0, 0, 0)
    others = NoisyStatistics(np.eye(2) * 500, np.array([[0, 150.0], [0, -150]]), np.full(2, 500.0), 0, 0, 0)
    exact, noisy = (fit_site_discriminant(replace(others, sums_noise=noise), local).weights for noise in (0, 1000))
    assert exact[1, 0] > 0.5 * exact[0, 0] > 0
    assert noisy[0, 0] > 100 * noisy[1, 0] > 0


def test_adapt_classifier_rejects_too_few_patients(population):
    with pytest.raises(DataError, match="has 4 training patients"):
        adapt_site(train_exactly(population), population.take(np.arange(4)))
