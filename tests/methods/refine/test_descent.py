from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from tests.support.noise import capture_releases, run_noisy_rounds
from tests.support.synthetic_features import IdentityImageEncoder, SyntheticFeatures, compute_accuracy, generate_blobs
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.public_basis import fit_basis
from wardround.errors import ProtocolError, WardroundError
from wardround.methods.protocol import Aggregate, Site
from wardround.methods.refine.descent import MAX_STATE_MAGNITUDE, DescentRefine
from wardround.methods.refine.private import PrivateRefine
from wardround.methods.registry import build_method
from wardround.models.classifier import deserialize_classifier
from wardround.privacy.release import GaussianMechanism


def create_dataset(targets, *features, **options):
    with pytest.MonkeyPatch.context() as patch:
        dataset = SyntheticFeatures(patch, "private").create_dataset(targets, *features, name="refine", **options)
    text = dataset.study.text and dataset.study.text.model_copy(update={"mask": False})  # masking removes signs
    return dataset.with_study(dataset.study.replace(format=2, text=text))


def create_blobs(rng, count, width=16, distance=3, **options):
    targets = np.arange(count) % 3
    return create_dataset(targets, generate_blobs(rng, targets, width, distance), **options)


def train_states(dataset, rng):
    method = build_method(dataset.study)
    return method, run_noisy_rounds(method, dataset, rng)[0]


def train_classifier(dataset, rng):
    method, states = train_states(dataset, rng)
    return method.build_classifier(states[-1])


def compute_log_loss(probabilities, dataset):
    return -np.log(probabilities[dataset.indicators]).mean()


@pytest.fixture(scope="module", autouse=True)
def register_identity_encoders():
    with pytest.MonkeyPatch.context() as patch:
        SyntheticFeatures(patch)
        yield


def test_build_method_selects_estimator_by_format(rng):
    study = create_blobs(rng, 3).study
    assert type(build_method(study)) is DescentRefine
    assert type(build_method(study.replace(format=1))) is PrivateRefine


@pytest.mark.parametrize("count", [30, 1500])
@pytest.mark.parametrize("settings", [{}, {"rounds": 3, "start_share": 0.1}, {"rounds": 6, "start_share": 0.99}])
def test_shares_sum_to_one(rng, count, settings):
    dataset = create_blobs(rng, count, **settings)
    releases = run_noisy_rounds(build_method(dataset.study), dataset, rng)[1]
    shares = [share for tensors in releases for *_, share in tensors.values()]
    assert min(shares) > 0
    assert sum(shares) == pytest.approx(1, abs=1e-12)


def test_round_share_is_independent_of_plan(rng):
    dataset = create_blobs(rng, 30)
    method, totals = build_method(dataset.study), []
    for count in (30.0, 1e6):
        state = method.initialize_state(Aggregate(sums={"patients": np.array([count])}))
        updates = [
            capture_releases(method.compute_update, replace(state, round=index), Site("", dataset))
            for index in range(method.rounds)
        ]
        assert any("sketch" in update for update in updates) == (count > 30)
        totals.append([sum(share for *_, share in update.values()) for update in updates])
    assert totals[0] == pytest.approx(totals[1])


@pytest.mark.parametrize(
    ("count", "options", "width", "sketch_rounds"),
    [
        (-50, {}, 256, 0),
        (600, {}, 512, 0),
        (14_000, {}, 3072, 2),
        (14_000, {"epsilon": 0.2}, 768, 1),
        (14_000, {"image_width": 1024}, 1024, 2),
    ],
)
def test_initialize_state_plans_from_count_and_epsilon(count, options, width, sketch_rounds):
    method = build_method(create_dataset([0, 1], np.zeros((2, 3072)), **options).study)
    state = method.initialize_state(Aggregate(sums={"patients": np.array([count], float)}))
    assert state.tensors["image/axes"].shape[:2] == (sketch_rounds, width)


def test_initialize_state_rejects_cards_without_count(rng):
    with pytest.raises(ProtocolError, match="no patient count"):
        build_method(create_blobs(rng, 3).study).initialize_state(Aggregate(sums={"centre": np.zeros(5)}))


@given(
    seed=st.integers(0, 2**32),
    other_count=st.sampled_from([0, 1, 20]),
    record_count=st.sampled_from([1, 2, 40]),
    label_count=st.sampled_from([2, 5]),
    width=st.sampled_from([8, 256]),
    feature_scale=st.sampled_from([0, 1, 1e30]),
    state_scale=st.sampled_from([0, 1e-300, 1, MAX_STATE_MAGNITUDE]),
    is_similar=st.booleans(),
)
def test_compute_update_respects_sensitivity_for_any_accepted_state(
    seed, other_count, record_count, label_count, width, feature_scale, state_scale, is_similar
):
    rng, count = np.random.default_rng(seed), other_count + record_count
    source = np.minimum(np.arange(count), other_count) if is_similar else np.arange(count)
    size = np.where(np.arange(count) < other_count, 1, feature_scale)[:, None]
    images, notes = ((size * rng.normal(1, 1, (count, columns)))[source] for columns in (width, 8))
    patients = np.append(rng.integers(8, size=other_count) * 2, [5] * record_count)
    options = {"has_text": (rng.random(count) < 0.7)[source], "labels": label_count, "patients": patients}
    dataset = create_dataset(rng.integers(label_count, size=count)[source], images, notes, rounds=8, **options)
    method = build_method(dataset.study)
    state = method.initialize_state(Aggregate(sums={"patients": np.array([1e6])}))
    for name, tensor in state.tensors.items():
        if name.endswith("axes"):
            tensor[:] = np.linalg.qr(rng.normal(size=tensor.shape))[0]
        elif name.endswith("scored_labels"):
            tensor[:] = rng.random(tensor.shape) < 0.7
        elif not name.endswith("amplitudes"):
            tensor[:] = state_scale * rng.uniform(-1, 1, tensor.shape)
    sites, names = [Site("", dataset.take(patients != 5)), Site("", dataset)], set()
    for round_state in (replace(state, round=index) for index in (0, 1, 3, 4)):
        before, after = (capture_releases(method.compute_update, round_state, site) for site in sites)
        assert {name: sums.shape for name, (sums, *_) in before.items()} == method.get_update_shapes(round_state)
        for name, (sums, bound, _) in before.items():
            assert np.linalg.norm(after[name][0] - sums) <= bound * (1 + 1e-6)
        names |= before.keys()
    assert names == {"counts", "radii", "deviations", "spreads", "sketch", "gradient"}


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("weights", lambda tensor: tensor * np.nan),
        ("weights", lambda tensor: tensor + np.finfo(float).max),
        ("log_prior", lambda tensor: tensor - np.inf),
        ("log_radii", lambda tensor: np.tile(tensor, (30, 1))),
        ("image/scale", lambda tensor: tensor.astype(np.float16)),
        ("image/centre", lambda tensor: None),
        ("image/axes", lambda tensor: tensor + 1),
        ("image/amplitudes", lambda tensor: tensor * 2),
    ],
)
def test_compute_update_rejects_invalid_state_whatever_the_records(rng, name, corrupt):
    dataset = create_blobs(rng, 30)
    method = build_method(dataset.study)
    state = method.initialize_state(Aggregate(sums={"patients": np.array([1e6])}))
    state = replace(state, round=5, tensors=state.tensors | {name: corrupt(state.tensors[name])})
    for records in (dataset, dataset.take(np.arange(0))):
        with pytest.raises(ProtocolError, match=name):
            method.compute_update(state, Site("elm", records), lambda *_, **__: pytest.fail("released a tensor"))


@pytest.mark.parametrize("round_index", [0, 3, 4])
def test_compute_update_rejects_non_finite_features(rng, round_index):
    dataset = create_blobs(rng, 1500, rounds=8)
    method, states = train_states(dataset, rng)
    broken = EncodedDataset(replace(dataset.raw_records, images=dataset.raw_records.images * np.nan), dataset.study)
    mechanism = GaussianMechanism(dataset.study.privacy, "elm", 3, bytes(32))
    with pytest.raises(WardroundError, match=r"site 'elm'.*NaN"):
        method.compute_update(states[round_index], Site("elm", broken), mechanism)


@pytest.mark.parametrize("record_count", [1, 2, 5, 1100])
def test_misclassified_patient_attains_sensitivity(rng, record_count):
    """The mean of several records' gradients has a norm under 1, and is scaled up."""
    method, states = train_states(create_blobs(rng, 900), rng)
    zeros = np.zeros(record_count, int)
    mislabelled = create_dataset(zeros + 1, generate_blobs(rng, zeros, 16, 9), patients=zeros, labels=3)
    gradient, bound, _ = capture_releases(method.compute_update, states[-2], Site("", mislabelled))["gradient"]
    assert np.linalg.norm(gradient) == pytest.approx(bound)


def test_setup_rounds_centre_scale_and_precondition(rng):
    targets = np.arange(6000) % 2
    spreads = np.tile([0.01, 0.03], 32)
    dataset = create_dataset(targets, 1 + spreads * (rng.normal(size=(6000, 64)) + rng.normal(size=(6000, 1))))
    method, states = train_states(dataset, rng)
    standardizer = method.build_classifier(states[method.setup_rounds]).standardizers["image"]
    directions, rows = standardizer.compute_directions(dataset, "image")[0], standardizer.transform(dataset, "image")
    assert np.linalg.norm(directions.mean(axis=0)) < 0.05
    assert directions[:, 1::2].std() / directions[:, ::2].std() < 1.3
    assert np.linalg.norm(rows, 2) ** 2 < np.linalg.norm(directions, 2) ** 2 / 3


def test_shrinkage_limits_preconditioner(rng):
    norms = [
        np.linalg.norm(train_states(create_blobs(rng, 1500, rounds=8, **settings), rng)[1][-1].tensors["image/axes"])
        for settings in ({}, {"shrinkage": 100})
    ]
    assert norms[0] > 0 == norms[1]


@pytest.mark.parametrize(("width", "rounds", "min_accuracy"), [(4, 16, 0.8), (512, 16, 0.8), (16, 3, 0.7)])
def test_classifier_learns_blobs(rng, width, rounds, min_accuracy):
    dataset = create_blobs(rng, 4000, width, rounds=rounds)
    test = dataset.take(np.arange(3000, 4000))
    probabilities = train_classifier(dataset.take(np.arange(3000)), rng).predict_probabilities(test)
    assert compute_accuracy(probabilities, test) > min_accuracy


def test_note_redistributes_probability_among_labels_with_notes(rng):
    targets = np.arange(3000) % 3
    images, notes = generate_blobs(rng, targets, 16, 1.5), generate_blobs(rng, targets, 8, 4)
    classifier = train_classifier(create_dataset(targets, images, notes, has_text=targets < 2), rng)
    dataset = create_dataset(targets, images, notes)
    with_notes = classifier.predict_probabilities(dataset)
    with_other_notes = classifier.predict_probabilities(create_dataset(targets, images, notes[::-1]))
    assert (with_notes[targets < 2, :2].argmax(axis=1) == targets[targets < 2]).mean() > 0.9
    np.testing.assert_allclose(with_notes[:, 2], with_other_notes[:, 2], atol=0.02)


def test_predict_leave_one_out_removes_optimism(rng):
    targets = np.arange(2400) % 3
    dataset = create_dataset(targets, rng.normal(size=(2400, 256)) + 1.5 * np.eye(256)[targets], epsilon=8)
    training, test = dataset.take(np.arange(900)), dataset.take(np.arange(900, 2400))
    classifier = train_classifier(training, rng)
    expected = compute_log_loss(classifier.predict_probabilities(test), test)
    optimism = expected - compute_log_loss(classifier.predict_probabilities(training), training)
    assert optimism > 0.1
    assert compute_log_loss(classifier.predict_leave_one_out(training), training) == pytest.approx(
        expected, abs=optimism / 2
    )


def test_classifier_survives_serialization(rng):
    dataset = create_blobs(rng, 1500, rounds=8)
    classifier = train_classifier(dataset, rng)
    loaded = deserialize_classifier(classifier.kind, dataset.study, *classifier.serialize())
    np.testing.assert_array_equal(loaded.predict_leave_one_out(dataset), classifier.predict_leave_one_out(dataset))


@pytest.mark.parametrize(("count", "uses_basis"), [(900, True), (3000, False)])
def test_small_study_uses_shipped_basis_without_sending_it(rng, tmp_path, monkeypatch, count, uses_basis):
    dataset = create_blobs(rng, count, rounds=8)
    basis = fit_basis(generate_blobs(rng, np.arange(300) % 3, 16, 3))
    save_file(basis | {"axes": basis["axes"][:, :12].copy()}, tmp_path / "basis.safetensors")
    monkeypatch.setattr(IdentityImageEncoder, "get_basis_path", lambda self: tmp_path / "basis.safetensors")
    method, states = train_states(dataset, rng)
    classifier = method.build_classifier(states[-1])
    assert len(classifier.weights) == (13 if uses_basis else 17)
    assert not any("basis" in name for state in states for name in state.tensors)

    sent_basis = {f"image/basis/{name}": np.full(12, np.nan) for name in ("projection", "origin", "centre")}
    gradients = [
        capture_releases(method.compute_update, state, Site("", dataset))["gradient"][0]
        for state in (states[-2], replace(states[-2], tensors=states[-2].tensors | sent_basis))
    ]
    np.testing.assert_array_equal(*gradients)

    (tmp_path / "basis.safetensors").unlink()
    loaded = deserialize_classifier(classifier.kind, dataset.study, *classifier.serialize())
    assert compute_accuracy(loaded.predict_probabilities(dataset), dataset) > 0.75


def test_get_low_snr_labels_persists_to_last_round(rng):
    method, states = train_states(create_blobs(rng, 900, labels=4), rng)
    assert method.get_low_snr_labels(states[-1]) == ("3",)
