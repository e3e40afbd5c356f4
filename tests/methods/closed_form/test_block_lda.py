import numpy as np
import pytest
from sklearn.linear_model import Ridge

from tests.support.synthetic_features import generate_blobs
from wardround.methods.closed_form.block_lda import fit_block_discriminant
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.moments import compute_block_moments, compute_within_scatter
from wardround.methods.closed_form.ridge import RidgePath
from wardround.methods.closed_form.statistics import compute_statistics


def fit_discriminant(dataset, shrinkage=None):
    layout = ClosedForm(dataset.study).layout
    statistics = compute_statistics(dataset, layout)
    scatter = compute_within_scatter(statistics, layout)
    return fit_block_discriminant(compute_block_moments(statistics, scatter, layout)["image"], scatter, shrinkage)


def compute_scores(discriminant, images):
    return (images - discriminant.moments.centre) @ discriminant.directions


@pytest.mark.parametrize("rank", [0, 1, 2, 7, 20, 60])
def test_ridge_path_matches_direct_solve_at_any_rank(rng, rank):
    rows, targets = rng.normal(size=(rank, 20)), rng.normal(size=(20, 3))
    scatter = rows.T @ rows
    path = RidgePath(np.triu(scatter), targets, record_count=max(rank, 1))
    for ridge in (0.01, 30):
        inverse = np.linalg.inv(scatter + ridge * np.eye(20))
        solution = inverse @ targets
        np.testing.assert_allclose(path.solve(ridge), solution, atol=1e-8)
        np.testing.assert_allclose(
            path.compute_products(ridge), [solution.T @ targets, solution.T @ scatter @ solution], 0, 1e-6
        )
        assert path.compute_degrees_of_freedom(ridge) == pytest.approx(np.trace(scatter @ inverse))


def test_fit_block_discriminant_matches_ridge_regression(synthetic, rng):
    targets = rng.integers(2, size=60)
    images = generate_blobs(rng, targets, 90, 2)
    discriminant = fit_discriminant(synthetic.create_dataset(targets, images), shrinkage=0.5)

    ridge = Ridge(alpha=0.5 * 60).fit(images / discriminant.moments.scale, targets).coef_ / discriminant.moments.scale
    assert np.corrcoef(ridge, discriminant.directions @ [-1, 1])[0, 1] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("repeats", "jitter"), [(1, 0), (3, 0), (3, 1)])
def test_held_out_scores_match_leave_one_patient_out_refits(synthetic, rng, repeats, jitter):
    patients = np.repeat(np.arange(120), repeats)
    labels = (np.arange(120) % 3 == 0).astype(int)
    targets = labels[patients]
    images = generate_blobs(rng, labels, 80, 2)[patients] + jitter * generate_blobs(rng, targets, 80, 0)
    dataset = synthetic.create_dataset(targets, images, patients=patients)
    discriminant = fit_discriminant(dataset, shrinkage=0.3)

    leave_one_out_scores = np.concatenate(
        [
            compute_scores(
                fit_discriminant(dataset.take(patients != patient_index), 0.3), images[patients == patient_index]
            )
            for patient_index in range(120)
        ]
    )

    def compute_gap(values):
        return (values[targets == 1].mean(axis=0) - values[targets == 0].mean(axis=0)) @ [-1, 1]

    deviation = np.sqrt(np.mean([(leave_one_out_scores[targets == label] @ [-1, 1]).var() for label in (0, 1)]))
    assert [-1, 1] @ discriminant.held_out.means @ [-1, 1] == pytest.approx(
        compute_gap(leave_one_out_scores), abs=0.15 * deviation
    )
    assert np.sqrt([-1, 1] @ discriminant.held_out.covariance @ [-1, 1]) == pytest.approx(deviation, rel=0.1)
    assert (
        compute_gap(compute_scores(discriminant, images)) > compute_gap(leave_one_out_scores) + 0.6 * deviation
    )  # the training scores are optimistic


@pytest.mark.parametrize("records", [60, 300, 3000])
def test_selected_shrinkage_is_near_optimal_on_new_records(synthetic, rng, records):
    targets, test_targets = rng.integers(2, size=records), rng.integers(2, size=5000)
    dataset, images = (
        synthetic.create_dataset(targets, generate_blobs(rng, targets, 200, 2)),
        generate_blobs(rng, test_targets, 200, 2),
    )

    def compute_separation(shrinkage):
        values = compute_scores(fit_discriminant(dataset, shrinkage), images) @ [-1, 1]
        return (values[test_targets == 1].mean() - values[test_targets == 0].mean()) / values[test_targets == 0].std()

    assert compute_separation(None) > 0.95 * max(map(compute_separation, np.geomspace(1e-3, 1e3, 7)))


def test_selected_shrinkage_does_not_memorize_near_duplicates(synthetic, rng):
    labels, test_targets, originals = (
        rng.integers(2, size=100),
        rng.integers(2, size=4000),
        np.repeat(np.arange(100), 3),
    )
    images = generate_blobs(rng, labels, 300, 2)[originals] + 0.3 * generate_blobs(rng, labels[originals], 300, 0)
    dataset, test = synthetic.create_dataset(labels[originals], images), generate_blobs(rng, test_targets, 300, 2)

    def compute_accuracy(shrinkage):
        values = compute_scores(fit_discriminant(dataset, shrinkage), test) @ [-1, 1]
        return ((values > np.median(values)) == test_targets).mean()

    assert compute_accuracy(None) > compute_accuracy(1e-3) + 0.05
