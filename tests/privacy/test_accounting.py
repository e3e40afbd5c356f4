import math

import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st

from wardround.privacy.accounting import compute_epsilon, compute_mu


@pytest.mark.parametrize(("epsilon", "delta"), [(4, 1e-5), (1, 1e-5), (0.3, 1e-7), (8, 1e-3)])
def test_compute_mu_matches_independent_accountant(epsilon, delta):
    accountant = PLDAccountant(value_discretization_interval=5e-4)
    for share in (0.15, 0.45, 0.38, 0.02):
        accountant.compose(GaussianDpEvent(1 / (compute_mu(epsilon, delta) * math.sqrt(share))))
    assert accountant.get_epsilon(delta) == pytest.approx(epsilon, rel=1e-3)


@given(st.floats(0.01, 100), st.floats(1e-12, 1e-3))
def test_compute_epsilon_inverts_compute_mu(epsilon, delta):
    assert compute_epsilon(compute_mu(epsilon, delta), delta) == pytest.approx(epsilon, rel=1e-7)


def test_compute_epsilon_is_zero_without_release():
    assert compute_epsilon(0, 1e-5) == 0
