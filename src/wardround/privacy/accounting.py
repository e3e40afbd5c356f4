"""Gaussian differential privacy (Dong, Roth and Su): releases compose exactly, by adding their μ²."""

import math
from collections.abc import Callable

import scipy


def compute_delta(mu: float, epsilon: float) -> float:
    """Return the exact δ of a μ-GDP mechanism at `epsilon`."""
    return math.exp(scipy.special.log_ndtr(mu / 2 - epsilon / mu)) - math.exp(
        epsilon + scipy.special.log_ndtr(-mu / 2 - epsilon / mu)
    )


def compute_mu(epsilon: float, delta: float) -> float:
    """Return the largest μ that satisfies (`epsilon`, `delta`)-DP."""
    return _bisect_threshold(lambda mu: compute_delta(mu, epsilon) > delta)[0]


def compute_epsilon(mu: float, delta: float) -> float:
    """Return the smallest ε that a μ-GDP mechanism satisfies at `delta`."""
    if mu == 0 or compute_delta(mu, 0) <= delta:
        return 0.0
    return _bisect_threshold(lambda epsilon: compute_delta(mu, epsilon) <= delta)[1]


def _bisect_threshold(predicate: Callable[[float], bool]) -> tuple[float, float]:
    """Return the bounds of where the monotone `predicate` becomes true, so that callers can round conservatively."""
    low, high = 0.0, 1.0
    while not predicate(high):
        low, high = high, 2 * high
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return low, high
