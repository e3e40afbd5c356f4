"""The private closed form with a basis from public data, including one that a hostile coordinator wrote."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.methods.closed_form.test_private import initialize_without_noise, measure_sensitivities
from tests.support.noise import add_noise, capture_releases, fit_private_classifier
from tests.support.synthetic_features import SyntheticFeatures, compute_accuracy
from wardround.encoders.public_basis import fit_basis, load_study_bases, serialize_basis
from wardround.errors import ConfigurationError
from wardround.methods.closed_form.private import PrivateClosedForm
from wardround.methods.closed_form.private_fit import get_min_patient_count
from wardround.methods.closed_form.private_statistics import deserialize_statistics
from wardround.methods.closed_form.utility_forecast import forecast_utility
from wardround.methods.protocol import Site
from wardround.models.centred import deserialize_projections


@pytest.fixture
def synthetic(monkeypatch):
    return SyntheticFeatures(monkeypatch, "private")


def add_bases(dataset, **bases):
    public_data = {name: serialize_basis(basis, 100, None) for name, basis in bases.items()}
    return dataset.with_study(dataset.study.replace(public_data=public_data))


def create_basis(axes, mean=0.0, spread=1.0):
    vectors = {"mean": mean, "spread": spread}
    return {name: np.full(len(axes), value, np.float32) for name, value in vectors.items()} | {"axes": np.int8(axes)}


def generate_features(rng, targets):
    """Return 600 features of unequal scale. The labels differ along one of 10 shared factors."""
    factors = rng.normal(size=(len(targets), 10))
    factors[:, 0] += 3 * targets
    constants = np.random.default_rng(0)
    signal = factors @ constants.normal(size=(10, 600)) + 2 * rng.normal(size=(len(targets), 600))
    return (signal + 5) * constants.lognormal(0, 2.5, 600)


@pytest.mark.parametrize("input_name", ["image", "text"])
def test_public_basis_improves_accuracy(synthetic, input_name):
    rng = np.random.default_rng(0)
    targets, public = rng.integers(2, size=700), generate_features(rng, rng.integers(2, size=200))
    features = generate_features(rng, targets)
    plain = synthetic.create_dataset(targets, *([features] if input_name == "image" else [None, features]))
    accuracies = []
    for dataset in plain, add_bases(plain, **{input_name: fit_basis(public)}):
        classifier, test = fit_private_classifier(dataset.take(np.arange(300)), rng), dataset.take(np.arange(300, 700))
        accuracies.append(compute_accuracy(classifier.predict_probabilities(test), test))
    assert 1 - accuracies[1] < 0.75 * (1 - accuracies[0])


@pytest.mark.parametrize(("offset", "is_centred_again"), [(0, False), (3, True)])
def test_enrollments_give_centre_only_if_public_data_is_far(synthetic, offset, is_centred_again):
    public, features = np.random.default_rng(0).normal(size=(2, 200, 20))
    dataset = add_bases(synthetic.create_dataset(np.arange(200) % 2, features + offset), image=fit_basis(public))
    state = initialize_without_noise(PrivateClosedForm(dataset.study), dataset)
    assert deserialize_projections(dataset.study, state.tensors)["image"].centre.any() == is_centred_again


@pytest.mark.parametrize("public_inputs", [["image"], ["text"], ["image", "text"]])
def test_releases_attain_sensitivity_and_unpack_exactly(synthetic, public_inputs):
    rng = np.random.default_rng(0)
    dataset = synthetic.create_dataset(np.arange(6) % 2, *rng.normal(size=(2, 6, 130)))
    dataset = add_bases(dataset, **{name: fit_basis(rng.normal(size=(150, 130))) for name in public_inputs})
    method, site = PrivateClosedForm(dataset.study), Site("", dataset)
    state = initialize_without_noise(method, dataset)
    np.testing.assert_allclose(measure_sensitivities(method, state, dataset.take(np.arange(5)), dataset), 1, atol=0.01)
    update = capture_releases(method.compute_update, state, site)
    releases = capture_releases(method.compute_enrollment, site) | update
    assert sum(fraction for *_, fraction in releases.values()) == pytest.approx(1)
    gram = method.unpack_gram(add_noise(update, 0, 1, rng))
    assert np.trace(gram) == pytest.approx(6 * (0.7**0.5 + 0.3**0.5))


def test_forecast_utility_uses_noise_of_study_with_public_data(synthetic):
    rng = np.random.default_rng(0)
    public, features = rng.normal(size=(2, 100, 8))
    dataset = add_bases(synthetic.create_dataset(np.arange(100) % 2, features), image=fit_basis(public))
    classifier = fit_private_classifier(dataset.with_study(dataset.study.replace(format=2)), rng)
    min_count = get_min_patient_count(deserialize_statistics(classifier.totals, "image").sums_noise)
    assert forecast_utility(dataset, 3).fewest_per_label == np.ceil(min_count)


@given(
    seed=st.integers(0, 2**32),
    mean=st.sampled_from([0, 1, -1e12]),
    spread=st.sampled_from([2e-12, 1, 9e11]),
    axis_bound=st.sampled_from([0, 1, 127]),
    scale=st.sampled_from([0, 1e-30, 1, 1e30]),
)
def test_releases_respect_sensitivity_for_any_basis(seed, mean, spread, axis_bound, scale):
    rng = np.random.default_rng(seed)
    basis = create_basis(rng.integers(-axis_bound, axis_bound + 1, (12, rng.integers(1, 257))), mean, spread)
    features, patients = scale * rng.normal(1, 1, (2, 9, 12)), np.minimum(np.arange(9), 5)
    with pytest.MonkeyPatch.context() as patch:
        dataset = SyntheticFeatures(patch, "private").create_dataset(np.arange(9) % 2, *features, patients=patients)
        dataset = add_bases(dataset, image=basis, text=basis)
        method = PrivateClosedForm(dataset.study)
        state = initialize_without_noise(method, dataset)
        assert np.max(measure_sensitivities(method, state, dataset.take(np.arange(5)), dataset)) <= 1 + 1e-9


def test_basis_that_cancels_known_records_does_not_amplify_rounding(synthetic):
    features = np.ones((2, 50, 4)) + 2e-7 * np.random.default_rng(0).normal(size=(2, 50, 4))  # in two batch layouts
    basis = create_basis(127 * (np.eye(4, 3) - np.eye(4, 3, -1)), spread=1e-9)
    datasets = [add_bases(synthetic.create_dataset(np.arange(50) % 2, rows), image=basis) for rows in features]
    method = PrivateClosedForm(datasets[0].study)
    assert max(measure_sensitivities(method, initialize_without_noise(method, datasets[0]), *datasets)) < 1e-2


@pytest.mark.parametrize(
    "basis",
    [
        create_basis(np.ones((4, 2)), mean=np.nan),
        create_basis(np.ones((4, 2)), mean=1e30),
        create_basis(np.ones((4, 2)), spread=0),
        create_basis(np.ones((4, 2)), spread=np.inf),
        create_basis(np.ones((5, 2))),
        create_basis(np.ones((4, 0))),
        create_basis(np.ones((4, 257))),
        create_basis(np.ones(4)),
        create_basis(np.ones((4, 2))) | {"axes": np.full((4, 2), np.nan, np.float32)},
        {"axes": np.ones((4, 2), np.int8)},
    ],
)
def test_load_study_bases_rejects_malformed_basis(synthetic, basis):
    with pytest.raises(ConfigurationError, match=r"public_data\.image"):
        load_study_bases(add_bases(synthetic.create_dataset([0, 1], np.eye(2, 4)), image=basis).study)
