import numpy as np
import pytest
from scipy import stats

from wardround.privacy.accounting import compute_mu
from wardround.privacy.noise import compute_first_share, compute_retry_share, get_min_site_count, sample_standard_normal
from wardround.privacy.release import GaussianMechanism, check_within_budget
from wardround.privacy.secure_aggregation import decode_fixed_point
from wardround.study import Privacy


def test_sample_standard_normal_is_normal_and_depends_on_key_only():
    samples = sample_standard_normal(b"a" * 32, (200_000,))
    assert stats.kstest(samples, "norm").pvalue > 0.01
    np.testing.assert_array_equal(samples, sample_standard_normal(b"a" * 32, (200_000,)))
    assert abs(np.corrcoef(samples, sample_standard_normal(b"b" * 32, (200_000,)))[0, 1]) < 0.01


@pytest.mark.parametrize("sites", range(3, 51))
def test_compute_retry_share_bounds_mu_over_both_attempts(sites):
    """A patient's μ² is vᵀ Σ⁻¹ v, for the totals v that hold them and the covariance Σ of the honest sites' noise."""
    first = compute_first_share(sites).reused
    assert (sites - 1) * first**2 >= 1 - 1e-12
    for remaining in range(get_min_site_count(sites), sites):
        second = compute_retry_share(sites, remaining)
        for honest_remaining in (remaining - 1, remaining):  # the colluding site is either present or absent
            cross_covariance = honest_remaining * first * second.reused
            precision = np.linalg.inv(
                [[(sites - 1) * first**2, cross_covariance], [cross_covariance, honest_remaining * second.scale**2]]
            )
            assert precision.sum() <= 1 + 1e-9
            if honest_remaining < sites - 1:  # some absent site is honest
                assert precision[0, 0] <= 1 + 1e-9


@pytest.mark.parametrize("enrolled", range(3, 51))
def test_get_min_site_count_makes_groups_share_an_honest_site(enrolled):
    assert 2 * get_min_site_count(enrolled) - enrolled >= 2


def release_twice(share, secret=b"s" * 32):
    release = GaussianMechanism(Privacy(), "a", 5, secret, share)
    release("x", np.full(100_000, 3.0), sensitivity=2, share=0.25)
    release("y", np.full(100_000, 3.0), sensitivity=2, share=0.25)
    return release, *(decode_fixed_point(release.tensors[name]) - 3 for name in "xy")


def test_gaussian_mechanism_adds_stated_noise():
    sigma = 2 / (compute_mu(4, 1e-5) * 0.5)
    first, x, y = release_twice(compute_first_share(5))
    second, repeated_x, _ = release_twice(compute_retry_share(5, 4))
    assert first.spent == 0.5
    assert first.noise["x"] == pytest.approx(sigma * np.sqrt(1.15 / 4), rel=1e-4)
    assert (x.std(), repeated_x.std()) == pytest.approx((first.noise["x"], second.noise["x"]), rel=0.01)
    assert np.mean(x * repeated_x) == pytest.approx(
        sigma**2 * compute_first_share(5).reused * compute_retry_share(5, 4).reused, rel=0.03
    )
    assert abs(np.corrcoef(x, y)[0, 1]) < 0.015


def test_release_requires_sensitivity_and_budget():
    with pytest.raises(ValueError, match="without a sensitivity"):
        GaussianMechanism(Privacy(), "a", 5, b"s" * 32)("x", np.ones(3))
    with pytest.raises(ValueError, match=r"101\.0%"):
        check_within_budget(1.01)
