import numpy as np
import pytest

from wardround.simulation.partitioning import assign_proportionally


def test_assign_proportionally_follows_label_counts_or_else_site_totals():
    labels, counts = np.repeat([0, 1, 2], 10), np.array([[8, 0, 0], [2, 10, 0]])
    sites = assign_proportionally(labels, counts, np.random.default_rng(0))
    assert [np.bincount(labels[sites == site]).tolist() for site in (0, 1)] == [[8, 0, 4], [2, 10, 6]]


@pytest.mark.parametrize(("stochastic_rounding", "expected"), [(True, 0.7), (False, 1.0)])
def test_assign_proportionally_is_unbiased_only_with_stochastic_rounding(stochastic_rounding, expected):
    rng, labels, counts = np.random.default_rng(0), np.zeros(1, int), np.array([[3], [7]])
    sites = [assign_proportionally(labels, counts, rng, stochastic_rounding=stochastic_rounding) for _ in range(2000)]
    assert np.mean(sites) == pytest.approx(expected, abs=0.04)
