import numpy as np
import pytest

from tests.support.synthetic_features import generate_blobs
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.moments import compute_within_scatter
from wardround.methods.closed_form.statistics import SufficientStatistics, compute_statistics


def sum_dataset(dataset):
    return compute_statistics(dataset, ClosedForm(dataset.study).layout)


def test_compute_statistics_matches_hand_calculation(synthetic):
    # One patient with four rows of label 0, each of weight 1/4, and one with a single row of label 1.
    images = np.array([[1, 0], [1, 0], [0, 1], [1, 1], [2, 3]], float)
    sums = sum_dataset(synthetic.create_dataset([0, 0, 0, 0, 1], images, patients=np.array([7, 7, 7, 7, 8])))

    assert sums.gram.tolist() == [3 / 4 + 4, 1 / 4 + 6, 2 / 4 + 9]
    assert sums.feature_sums.tolist() == [[[3 / 4, 2 / 4], [2, 3]], [[0, 0], [0, 0]]]
    assert sums.squared_means.tolist() == [[9 / 16, 4 / 16], [4, 9]]
    assert sums.case_counts.tolist() == [[1, 1], [0, 0]]
    assert sums.record_counts.tolist() == [[4, 1], [0, 0]]


@pytest.mark.parametrize("seed", range(4))
def test_compute_statistics_is_bit_identical_for_any_partition_and_chunk_size(synthetic, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    targets, patients = rng.integers(3, size=300), rng.zipf(1.4, 300) % 90
    features = generate_blobs(rng, targets, 50, 2), generate_blobs(rng, targets, 10, 2)
    options = {"has_text": rng.random(300) < 0.7, "patients": patients, "image_width": 16, "words_width": 12}
    dataset = synthetic.create_dataset(targets, *features, **options)
    pooled = sum_dataset(dataset)

    monkeypatch.setattr("wardround.encoders.dataset.CHUNK_SIZE", 1 + 3 * seed)
    sites = rng.integers(4, size=90)[patients]
    parts = [
        sum_dataset(dataset.take(rng.permutation(np.flatnonzero(sites == site)))) for site in range(5)
    ]  # one is empty
    for name, shape in SufficientStatistics.get_shapes(16 + 10 + 12, 3, 2).items():
        steps = [part.to_tensors()[name] * 2**32 for part in parts]
        assert all(step.shape == shape and (step == np.rint(step)).all() for step in steps)
        np.testing.assert_array_equal(sum(steps) / 2**32, pooled.to_tensors()[name])


def test_compute_within_scatter_excludes_absent_notes(synthetic, rng):
    targets = rng.integers(3, size=200)
    has_text = (rng.random(200) < 0.6) & (targets != 2)
    images, notes = generate_blobs(rng, targets, 5, 3), generate_blobs(rng, targets, 4, 3)
    dataset = synthetic.create_dataset(targets, images, notes, has_text=has_text)
    scatter = compute_within_scatter(sum_dataset(dataset), ClosedForm(dataset.study).layout)

    residuals = np.zeros((200, 9))
    for label in range(3):
        members = targets == label
        residuals[members, :5] = images[members] - images[members].mean(axis=0)
        if (with_text := members & has_text).any():
            residuals[with_text, 5:] = notes[with_text] - notes[with_text].mean(axis=0)
    np.testing.assert_allclose(scatter, np.triu(residuals.T @ residuals), atol=2e-4)


@pytest.mark.parametrize(("notes", "limit"), [(None, 45e6), (np.zeros((1, 4096)), 100e6)])
def test_get_update_shapes_stays_within_upload_limit(synthetic, notes, limit):
    method = ClosedForm(synthetic.create_dataset([0], np.zeros((1, 6144)), notes, labels=50, words_width=384).study)
    assert 8 * sum(np.prod(shape) for shape in method.get_update_shapes(None).values()) < 0.99 * limit
