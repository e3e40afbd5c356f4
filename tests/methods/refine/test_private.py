from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.noise import add_noise, capture_releases
from tests.support.synthetic_features import SyntheticFeatures, compute_accuracy, generate_blobs
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import WardroundError
from wardround.methods.protocol import Aggregate, ServerState, Site
from wardround.methods.registry import build_method
from wardround.privacy.release import GaussianMechanism


@pytest.fixture
def synthetic(monkeypatch):
    return SyntheticFeatures(monkeypatch, "private")


def run_private_refine(dataset, rng):
    """The method, its first state and that after each round, and the fractions of the budget that it spent."""
    method, site = build_method(dataset.study), Site("all", dataset)
    tensors = capture_releases(method.compute_enrollment, site)
    states, fractions = [method.initialize_state(add_noise(tensors, 3, method.base_method.mu, rng))], []
    for _ in range(method.rounds):
        fractions += [fraction for *_, fraction in tensors.values()]
        tensors = capture_releases(method.compute_update, states[-1], site)
        states.append(method.aggregate_updates(states[-1], add_noise(tensors, 1.5, method.base_method.mu, rng)))
    return method, states, fractions + [fraction for *_, fraction in tensors.values()]


def create_dataset(synthetic, rng, count, **settings):
    targets = np.arange(count) % 3
    return synthetic.create_dataset(
        targets, generate_blobs(rng, targets, 16, 3), generate_blobs(rng, targets, 8, 2), name="refine", **settings
    )


@pytest.mark.parametrize("settings", [{}, {"rounds": 3, "start_share": 0.5}, {"rounds": 20, "start_share": 0.99}])
def test_budget_fractions_sum_to_one(synthetic, rng, settings):
    fractions = run_private_refine(create_dataset(synthetic, rng, 30, **settings), rng)[2]
    assert min(fractions) > 0
    assert sum(fractions) == pytest.approx(1, abs=1e-12)


@given(
    seed=st.integers(0, 2**32),
    other_count=st.sampled_from([0, 1, 20]),
    rows=st.sampled_from([1, 2, 40]),
    labels=st.sampled_from([2, 5, 30]),
    scale=st.sampled_from([0, 1, 1e30]),
    weight=st.sampled_from([0, 1, 1e6]),
    is_similar=st.booleans(),
)
def test_compute_update_respects_sensitivity(seed, other_count, rows, labels, scale, weight, is_similar):
    """The bound must hold for any state that the coordinator sends."""
    rng, count = np.random.default_rng(seed), other_count + rows
    source = np.minimum(np.arange(count), other_count) if is_similar else np.arange(count)
    size = np.where(np.arange(count) < other_count, 1, scale)[:, None]
    images, notes = ((size * rng.normal(1, 1, (count, 8)))[source] for _ in range(2))
    options = {"has_text": (rng.random(count) < 0.7)[source], "labels": labels, "name": "refine", "rounds": 3}
    patients = np.append(rng.integers(8, size=other_count) * 2, [5] * rows)
    with pytest.MonkeyPatch.context() as patch:
        targets = rng.integers(labels, size=count)[source]
        larger = SyntheticFeatures(patch, "private").create_dataset(
            targets, images, notes, patients=patients, **options
        )
        method, states, _ = run_private_refine(larger, rng)
        weights = weight * rng.normal(size=states[1].tensors["weights"].shape)
        for state in (states[0], replace(states[1], tensors=states[1].tensors | {"weights": weights})):
            datasets = (larger.take(patients != 5), larger)
            before, after = (capture_releases(method.compute_update, state, Site("", dataset)) for dataset in datasets)
            for name, (sums, bound, _) in before.items():
                assert sums.shape == method.get_update_shapes(state)[name]
                assert np.linalg.norm(after[name][0] - sums) <= bound * (1 + 1e-6)


def test_misclassified_patient_attains_sensitivity(synthetic, rng):
    method, states, _ = run_private_refine(create_dataset(synthetic, rng, 900), rng)
    zeros = np.zeros(5, int)
    wrong = synthetic.create_dataset(
        zeros + 1, generate_blobs(rng, zeros, 16, 9), generate_blobs(rng, zeros, 8, 9), patients=zeros, labels=3
    )
    gradient, bound, _ = capture_releases(method.compute_update, states[1], Site("", wrong))["gradient"]
    assert np.linalg.norm(gradient) == pytest.approx(bound)


def test_refine_corrects_double_counted_input(synthetic, rng):
    targets = np.arange(6000) % 3
    features = generate_blobs(rng, targets, 16, 1.5)
    whole = synthetic.create_dataset(targets, features, features, name="refine")
    method, states, _ = run_private_refine(whole.take(np.arange(3000)), rng)
    test = whole.take(np.arange(3000, 6000))
    start, last = (method.build_classifier(states[round_]).predict_probabilities(test) for round_ in (1, -1))
    losses = [-np.log(probabilities[np.arange(3000), test.targets]).mean() for probabilities in (start, last)]
    assert losses[1] < losses[0] - 0.01
    assert compute_accuracy(last, test) > compute_accuracy(start, test) - 0.01


def test_aggregate_updates_damps_noisy_step(synthetic, rng):
    method, states, _ = run_private_refine(create_dataset(synthetic, rng, 300), rng)
    gradient = rng.normal(size=states[1].tensors["weights"].shape)
    clear, noisy = (
        method.aggregate_updates(states[1], Aggregate(sums={"gradient": gradient}, noise={"gradient": noise})).tensors[
            "weights"
        ]
        for noise in (0.0, 300.0)
    )
    assert clear @ gradient < 0
    assert np.linalg.norm(noisy) < np.linalg.norm(clear) / 100


def test_get_low_snr_labels_persists_to_last_round(synthetic, rng):
    method, states, _ = run_private_refine(create_dataset(synthetic, rng, 900, labels=4), rng)
    assert method.get_low_snr_labels(states[-1]) == ("3",)
    assert method.get_low_snr_labels(ServerState()) == ()


def test_compute_update_rejects_non_finite_features(synthetic, rng):
    dataset = create_dataset(synthetic, rng, 30)
    method, states, _ = run_private_refine(dataset, rng)
    broken = EncodedDataset(replace(dataset.raw_records, images=dataset.raw_records.images * np.nan), dataset.study)
    with pytest.raises(WardroundError, match=r"site 'elm'.*NaN"):
        method.compute_update(
            states[1], Site("elm", broken), GaussianMechanism(dataset.study.privacy, "elm", 3, bytes(32))
        )


def test_compute_update_tolerates_overflowing_state(synthetic, rng):
    dataset = create_dataset(synthetic, rng, 30)
    method, states, _ = run_private_refine(dataset, rng)
    weights = np.finfo(float).max * rng.choice([-1, 1], len(states[1].tensors["weights"]))
    overflowing = replace(states[1], tensors=states[1].tensors | {"weights": weights})
    with np.errstate(all="ignore"):
        sums, bound, _ = capture_releases(method.compute_update, overflowing, Site("all", dataset))["gradient"]
    assert np.linalg.norm(sums) <= 30 * bound
