from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.noise import add_noise, capture_releases, fit_private_classifier, train_privately
from tests.support.synthetic_features import SyntheticFeatures, compute_accuracy, generate_blobs
from wardround.encoders.registry import build_encoder
from wardround.errors import EncoderError, ProtocolError
from wardround.methods.closed_form.private import PrivateClosedForm
from wardround.methods.closed_form.private_fit import denoise_eigenvalues
from wardround.methods.closed_form.private_statistics import get_segment_sizes, unpack_round_vector
from wardround.methods.closed_form.projection import build_public_projection
from wardround.methods.protocol import Aggregate, Site
from wardround.models.classifier import deserialize_classifier
from wardround.study import ImageSpec, Study

INPUT_COMBINATIONS = [("images",), ("notes",), ("images", "notes")]


@pytest.fixture
def synthetic(monkeypatch):
    return SyntheticFeatures(monkeypatch, "private")


def initialize_without_noise(method, dataset):
    return method.initialize_state(
        Aggregate(sums={"centre": capture_releases(method.compute_enrollment, Site("", dataset))["centre"][0]})
    )


def measure_sensitivities(method, state, dataset_without_patient, dataset_with_patient):
    """Return the change in the enrollment and round releases, in units of their declared sensitivity."""
    actual = []
    for step in [(method.compute_enrollment,), (method.compute_update, state)]:
        before, after = (
            capture_releases(*step, Site("", dataset)) for dataset in (dataset_without_patient, dataset_with_patient)
        )
        assert {name: sums.shape for name, (sums, *_) in before.items()} == {n: s[0].shape for n, s in after.items()}
        actual += [np.linalg.norm(after[name][0] - sums) / bound for name, (sums, bound, _) in before.items()]
    return actual


@pytest.mark.parametrize("input_names", INPUT_COMBINATIONS)
@given(
    seed=st.integers(0, 2**32),
    other_count=st.sampled_from([0, 1, 20]),
    rows=st.sampled_from([1, 2, 40]),
    labels=st.sampled_from([2, 5, 50]),
    width=st.sampled_from([1, 8, 100]),
    scale=st.sampled_from([0, 1e-30, 1e-9, 1, 1e30]),
    is_similar=st.booleans(),
)
def test_releases_respect_sensitivity(input_names, seed, other_count, rows, labels, width, scale, is_similar):
    rng, count = np.random.default_rng(seed), other_count + rows
    source = np.minimum(np.arange(count), other_count) if is_similar else np.arange(count)
    size = np.where(np.arange(count) < other_count, 1, scale)[:, None]
    features = {name: (size * rng.normal(1, 1, (count, width)))[source] for name in input_names}
    has_text = (rng.random(count) < 0.7)[source] & ("notes" in input_names)
    patients = np.append(rng.integers(8, size=other_count) * 2, [5] * rows)
    with pytest.MonkeyPatch.context() as patch:
        targets = rng.integers(labels, size=count)[source]
        dataset = SyntheticFeatures(patch, "private").create_dataset(
            targets, **features, has_text=has_text, patients=patients, labels=labels
        )
        method = PrivateClosedForm(dataset.study)
        state = method.initialize_state(
            add_noise(capture_releases(method.compute_enrollment, Site("", dataset)), 3, method.mu, rng)
        )
        assert max(measure_sensitivities(method, state, dataset.take(np.arange(other_count)), dataset)) <= 1 + 1e-9


@pytest.mark.parametrize("input_names", INPUT_COMBINATIONS)
def test_releases_attain_sensitivity_and_spend_whole_budget(synthetic, input_names):
    rng = np.random.default_rng(0)
    dataset = synthetic.create_dataset(np.arange(6) % 2, **{name: rng.normal(size=(6, 9)) for name in input_names})
    method, site = PrivateClosedForm(dataset.study), Site("", dataset)
    state = initialize_without_noise(method, dataset)
    np.testing.assert_allclose(measure_sensitivities(method, state, dataset.take(np.arange(5)), dataset), 1, atol=0.01)
    releases = capture_releases(method.compute_enrollment, site) | capture_releases(method.compute_update, state, site)
    assert sum(fraction for *_, fraction in releases.values()) == pytest.approx(1)


@pytest.mark.parametrize("offset", [0, 1e-7, 1e-3])
def test_releases_respect_sensitivity_at_centre(synthetic, offset):
    images = 1 + offset * np.eye(2, 8)[::-1] * [[0], [1]]
    dataset = synthetic.create_dataset([0, 1], images)
    method, first_record = PrivateClosedForm(dataset.study), dataset.take(np.arange(1))
    assert (
        max(measure_sensitivities(method, initialize_without_noise(method, first_record), first_record, dataset))
        <= 1 + 1e-9
    )


def test_unpack_gram_weights_each_patient_once(synthetic):
    dataset = synthetic.create_dataset(
        [0, 1, 1, 0], np.random.default_rng(0).normal(size=(4, 90)), patients=np.array([0, 1, 1, 2])
    )
    method = PrivateClosedForm(dataset.study)
    state = initialize_without_noise(method, dataset)
    total = add_noise(capture_releases(method.compute_update, state, Site("", dataset)), 0, 1, np.random.default_rng(0))
    rows = method.compute_rows(state, dataset)
    assert rows.shape == (4, 64)
    assert total.sums["sums"].shape == method.get_update_shapes(state)["sums"]
    np.testing.assert_allclose(method.unpack_gram(total), rows.T @ np.diag([1, 0.5, 0.5, 1]) @ rows, atol=1e-12)


def test_unpack_round_vector_reports_actual_noise():
    widths, labels = {"image": 100}, 2000
    vector = np.random.default_rng(0).normal(0, 3, sum(get_segment_sizes(widths, labels)))
    noisy = unpack_round_vector(vector, 3, widths, labels)["image"]
    actual = [noisy.gram[np.triu_indices(100, 1)].std(), noisy.sums.std(), noisy.counts.std()]
    np.testing.assert_allclose(actual, [noisy.gram_noise, noisy.sums_noise, noisy.counts_noise], rtol=0.05)


def test_denoise_eigenvalues_recovers_variance_along_noisy_axes():
    true_covariance, noise = np.diag(0.2 / np.arange(1, 201)), 0.003
    draw = np.random.default_rng(0).normal(0, noise / np.sqrt(2), true_covariance.shape)
    values, axes = np.linalg.eigh(true_covariance + draw + draw.T)
    axis_variances = np.diag(axes.T @ true_covariance @ axes)
    errors = [
        np.linalg.norm(estimate - axis_variances)
        for estimate in (denoise_eigenvalues(values, noise), np.maximum(values, 0))
    ]
    assert errors[0] < errors[1] / 4


def test_projection_width_grows_with_patients_and_epsilon(synthetic):
    images = np.random.default_rng(0).normal(size=(2000, 600))

    def get_width(patients, **options):
        dataset = synthetic.create_dataset(np.arange(patients) % 2, images[:patients], **options)
        method = PrivateClosedForm(dataset.study)
        return method.compute_rows(initialize_without_noise(method, dataset), dataset).shape[1]

    assert 64 == get_width(20) < get_width(2000, epsilon=1) < get_width(2000) < get_width(2000, epsilon=100) == 512
    assert get_width(2000, image_width=40) == 40


def test_classifier_approaches_bayes_rate_and_is_calibrated(synthetic):
    rng, targets = np.random.default_rng(0), np.arange(9000) % 2
    dataset = synthetic.create_dataset(targets, generate_blobs(rng, targets, 40, distance=2))
    test = dataset.take(np.arange(5000, 9000))
    probabilities = fit_private_classifier(dataset.take(np.arange(5000)), rng).predict_probabilities(test)
    assert compute_accuracy(probabilities, test) == pytest.approx(0.841, abs=0.02)  # Φ(distance / 2)
    assert probabilities.max(axis=1).mean() == pytest.approx(0.841, abs=0.05)


def test_get_low_snr_labels_lists_rare_and_absent_labels(synthetic):
    rng, targets = np.random.default_rng(0), np.repeat([0, 1, 2], [600, 300, 12])
    method, state = train_privately(
        synthetic.create_dataset(targets, generate_blobs(rng, targets, 40, 3), labels=4), rng
    )
    assert method.get_low_snr_labels(state) == ("2", "3")


@pytest.mark.parametrize(("distance", "has_text", "min_gain"), [(3, True, 0.1), (0, True, -0.025), (3, False, -0.01)])
def test_classifier_gains_from_informative_notes_only(synthetic, distance, has_text, min_gain):
    rng, targets = np.random.default_rng(0), np.arange(3000) % 3
    images, notes = generate_blobs(rng, targets, 40, 2), generate_blobs(rng, targets, 20, distance)
    training, scores = np.arange(3000) < 1200, []
    for dataset in (
        synthetic.create_dataset(targets, images),
        synthetic.create_dataset(targets, images, notes, has_text=has_text | ~training),
    ):
        classifiers = [fit_private_classifier(dataset.take(training), rng) for _ in range(5)]
        test = dataset.take(~training)
        scores.append(
            np.mean([compute_accuracy(classifier.predict_probabilities(test), test) for classifier in classifiers])
        )
    assert scores[1] - scores[0] > min_gain


def test_predict_leave_one_out_removes_optimism(synthetic):
    rng, targets = np.random.default_rng(0), np.arange(600) % 3
    dataset = synthetic.create_dataset(targets, rng.normal(size=(600, 300)), epsilon=20)  # nothing to learn
    classifier = fit_private_classifier(dataset, rng)
    assert compute_accuracy(classifier.predict_probabilities(dataset), dataset) > 0.55
    assert compute_accuracy(classifier.predict_leave_one_out(dataset), dataset) == pytest.approx(1 / 3, abs=0.07)


@pytest.mark.parametrize("input_names", INPUT_COMBINATIONS)
@pytest.mark.parametrize(("patients", "epsilon"), [(0, 4), (1, 0.01), (30, 100)])
def test_classifier_of_pure_noise_round_trips(synthetic, input_names, patients, epsilon):
    rng = np.random.default_rng(0)
    features = {name: rng.normal(size=(30, 8)) for name in input_names}
    dataset = synthetic.create_dataset(
        np.arange(30), **features, labels=50, has_text=np.arange(30) % 3 > 0, epsilon=epsilon
    )
    classifier = fit_private_classifier(dataset.take(np.arange(patients)), rng)
    probabilities = deserialize_classifier(
        classifier.kind, dataset.study, *classifier.serialize()
    ).predict_probabilities(dataset)
    np.testing.assert_array_equal(probabilities, classifier.predict_probabilities(dataset))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_initialize_state_is_stable_under_float32_rounding(synthetic):
    rng = np.random.default_rng(0)
    dataset = synthetic.create_dataset(np.arange(300) % 2, rng.normal(1, 1, (300, 200)))
    method = PrivateClosedForm(dataset.study)
    enrollment = add_noise(capture_releases(method.compute_enrollment, Site("", dataset)), 3, method.mu, rng)
    rounded = replace(enrollment, sums={"centre": enrollment.sums["centre"].astype(np.float32).astype(float)})
    rows = [
        method.compute_rows(PrivateClosedForm(dataset.study).initialize_state(total), dataset)
        for total in (enrollment, rounded)
    ]
    np.testing.assert_allclose(*rows, atol=1e-6)


@pytest.mark.parametrize("sums", [{}, {"centre": np.ones(5)}])
def test_initialize_state_rejects_wrong_enrollment_length(synthetic, sums):
    with pytest.raises(ProtocolError):
        PrivateClosedForm(synthetic.create_dataset([0, 1], np.ones((2, 8))).study).initialize_state(
            Aggregate(sums=sums)
        )


@pytest.mark.network
def test_default_image_encoder_has_public_basis():
    study = Study(labels=("a", "b"), image=ImageSpec())
    try:
        path = build_encoder(study, "image").get_basis_path()
    except EncoderError:
        pytest.skip("the default image encoder cannot be downloaded")
    assert path.is_file()
    assert build_public_projection(study, "image", 100).projection.shape == (
        3072,
        100,
    )
