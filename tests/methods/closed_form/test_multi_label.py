from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score

import wardround
from tests.support.datasets import Consortium
from tests.support.noise import add_noise, capture_releases, train_privately
from tests.support.synthetic_features import SyntheticFeatures
from wardround.errors import ConfigurationError, WardroundError
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.fit import fit_heads
from wardround.methods.closed_form.private import PrivateClosedForm
from wardround.methods.closed_form.statistics import compute_statistics
from wardround.methods.closed_form.utility_forecast import forecast_utility
from wardround.methods.protocol import Aggregate, ServerState, Site
from wardround.models.linear import LinearClassifier

PREVALENCE = np.array([0.5, 0.2, 0.05])


@pytest.fixture
def synthetic(monkeypatch):
    return SyntheticFeatures(monkeypatch, "private")


def generate_findings(rng, count, width=24, distance=3.0):
    """Generate multi-label data in which each finding shifts a separate feature."""
    indicators = rng.random((count, len(PREVALENCE))) < PREVALENCE
    rows = rng.normal(size=(count, width))
    rows[:, : indicators.shape[1]] += distance * indicators
    rows[:, -1] += 30  # real features share a large mean
    return indicators, rows / 8


def train_without_noise(dataset):
    method = ClosedForm(dataset.study)
    return method, method.aggregate_updates(
        ServerState(), Aggregate(sums=compute_statistics(dataset, method.layout).to_tensors())
    )


@pytest.mark.parametrize("count", [30, 400])
def test_fit_one_vs_rest_matches_binary_studies(synthetic, rng, count):
    indicators, images = generate_findings(rng, count, width=60, distance=1.5)
    indicators[0, 2] = True
    inputs = {"images": images, "notes": generate_findings(rng, count)[1], "has_text": rng.random(count) < 0.7}
    dataset = synthetic.create_dataset(indicators, **inputs)
    method, state = train_without_noise(dataset)
    for label, actual in enumerate(method.build_classifier(state).predict_probabilities(dataset).T):
        binary_dataset = synthetic.create_dataset(indicators[:, label].astype(int), **inputs)
        layout = ClosedForm(binary_dataset.study).layout
        heads = fit_heads(compute_statistics(binary_dataset, layout), layout, temper_prior=False).heads
        np.testing.assert_allclose(
            actual, LinearClassifier(layout, heads).predict_probabilities(binary_dataset)[:, 1], atol=1e-6
        )


def test_compute_statistics_is_additive_over_sites(synthetic, rng):
    indicators, images = generate_findings(rng, 200)
    dataset = synthetic.create_dataset(indicators, images, patients=rng.integers(80, size=200))
    layout = ClosedForm(dataset.study).layout
    parts = [vars(compute_statistics(dataset.take(dataset.patients % 3 == site), layout)) for site in range(3)]
    for name, pooled in vars(compute_statistics(dataset, layout)).items():
        np.testing.assert_array_equal(sum(part[name] for part in parts), pooled)


@pytest.mark.parametrize("private", [False, True])
def test_classifier_predicts_co_occurring_labels(synthetic, rng, private):
    training, test = (synthetic.create_dataset(*generate_findings(rng, count)) for count in (4000, 2000))
    method, state = train_privately(training, rng) if private else train_without_noise(training)
    classifier = method.build_classifier(state)
    probabilities = classifier.predict_probabilities(test)
    # The best possible AUROC at this distance is 0.983.
    assert roc_auc_score(test.indicators, probabilities, average=None).min() > 0.95
    assert f1_score(test.indicators, classifier.predict_labels(probabilities), average=None).min() > 0.55
    np.testing.assert_allclose(probabilities.mean(axis=0), PREVALENCE, rtol=0.25)


def test_predict_labels_handles_constant_labels(synthetic, rng):
    indicators, images = generate_findings(rng, 60)
    indicators[:, 1], indicators[:, 2] = False, True
    dataset = synthetic.create_dataset(indicators, images)
    method, state = train_without_noise(dataset)
    classifier = method.build_classifier(state)
    assert classifier.predict_labels(classifier.predict_probabilities(dataset))[:, 1:].tolist() == [[False, True]] * 60


@given(
    seed=st.integers(0, 2**32),
    rows=st.sampled_from([1, 30]),
    labels=st.sampled_from([2, 14]),
    prevalence=st.floats(0, 1),
)
def test_compute_update_respects_sensitivity_for_any_label_set(seed, rows, labels, prevalence):
    rng, count = np.random.default_rng(seed), 10 + rows
    features = {name: rng.normal(1, 1, (count, 9)) for name in ("images", "notes")}
    with pytest.MonkeyPatch.context() as patch:
        indicators, patients = rng.random((count, labels)) < prevalence, np.minimum(np.arange(count), 10)
        dataset = SyntheticFeatures(patch, "private").create_dataset(indicators, **features, patients=patients)
        method = PrivateClosedForm(dataset.study)
        state = method.initialize_state(
            add_noise(capture_releases(method.compute_enrollment, Site("", dataset)), 3, method.mu, rng)
        )
        (before, bound, _), (after, *_) = (
            capture_releases(method.compute_update, state, Site("", part))["sums"]
            for part in (dataset.take(patients < 10), dataset)
        )
    assert np.linalg.norm(after - before) <= bound + 1e-9


def test_forecast_utility_reports_rare_label_as_drowned(synthetic, rng):
    dataset = synthetic.create_dataset(*generate_findings(rng, 800))
    forecast = forecast_utility(dataset, site_count=3, patient_count=800)
    method, state = train_privately(dataset, rng)
    assert forecast.drowned == method.get_low_snr_labels(state) == ("2",)
    assert [label.patients_here for label in forecast.labels] == dataset.indicators.sum(axis=0).tolist()


@pytest.fixture(scope="module")
def multi_label_table(clinics):
    """The clinics' table, where a note that says "pain" gives its record a second label."""
    table = pd.read_csv(clinics, keep_default_na=False)
    table["label"] += np.where(table["note"].str.contains("pain"), "| Sore ", "")
    table.to_csv(path := clinics.with_name("multi_label.csv"), index=False)
    return path


@pytest.mark.parametrize("privacy", ["open", "masked", "private"])
def test_multi_label_study_trains_through_files(tmp_path, multi_label_table, tiny_encoders, home, privacy):
    consortium = Consortium(
        tmp_path, multi_label_table, tiny_encoders, privacy, epsilon=9 if privacy == "private" else None
    )
    consortium.run_all_rounds()
    model = wardround.Model.load(consortium.directory / "model")
    assert (model.labels, model.study.multi_label) == (("Sore", "blue", "green", "red"), True)
    test = consortium.table.query("split == 'test'")
    expected = np.column_stack([test["label"].str.contains(label) for label in model.labels])
    assert roc_auc_score(expected, model.predict_proba(test), average=None)[1:].min() > 0.75


def test_init_rejects_single_label_method(tmp_path, multi_label_table, tiny_encoders):
    options = {"method": "refine", "text": "note", "yes": True, **tiny_encoders}
    with pytest.raises(ConfigurationError, match=r"refine.*closed-form"):
        wardround.init(multi_label_table, tmp_path / "study.toml", **options)


def test_encode_indicators_rejects_joined_labels(synthetic, rng):
    dataset = synthetic.create_dataset(*generate_findings(rng, 9))
    with pytest.raises(WardroundError, match="`multi_label = true`"):
        replace(dataset.raw_records, labels=np.array(["0|1"] * 9, object)).encode_indicators(
            dataset.study.labels, multi_label=False
        )
