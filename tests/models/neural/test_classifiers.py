import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wardround.models.neural.classifiers import compute_plurality_vote, pack_members, unpack_members


def test_compute_plurality_vote_prefers_majority_to_confidence():
    probabilities = np.array([[[0.51, 0.49]], [[0.51, 0.49]], [[0.0, 1.0]]])
    np.testing.assert_allclose(compute_plurality_vote(probabilities), [[2.34 / 4, 1.66 / 4]])


def test_compute_plurality_vote_breaks_tie_by_mean_probability():
    probabilities = np.array([[[0.51, 0.0, 0.49]], [[0.0, 0.55, 0.45]]])
    assert probabilities.mean(axis=0).argmax() == 2
    assert compute_plurality_vote(probabilities).argmax() == 1


@given(st.integers(0, 10**6), st.integers(1, 8), st.integers(2, 5))
def test_compute_plurality_vote_ranks_by_votes_then_probability(seed, members, labels):
    probabilities = np.random.default_rng(seed).dirichlet(np.full(labels, 0.3), size=(members, 20))
    for record, shares in enumerate(compute_plurality_vote(probabilities)):
        votes, mean = probabilities[:, record].argmax(axis=1).tolist(), probabilities[:, record].mean(axis=0)
        assert shares.argmax() == max((votes.count(label), mean[label], label) for label in range(labels))[2]
        assert abs(shares.sum() - 1) < 1e-12


def test_unpack_members_preserves_order_above_ten():
    members = [{"w": number, "b": -number} for number in range(12)]
    assert unpack_members(dict(sorted(pack_members(members).items()))) == members
