"""Each site's share of the Gaussian noise, and sampling it.

Variances are in units of σ², the variance that one release needs. A coordinator that colludes with one site can
subtract that site's share, so the other K - 1 shares must suffice. docs/privacy.md derives a second attempt's shares.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from wardround.privacy.keys import add_keystream

MIN_SITES = 3  # of two sites, each would learn the other's update from the total

# Spare variance in a first attempt. Without it, no second total could be released safely after a site drops out.
RESERVE_VARIANCE = 0.15


@dataclass(frozen=True)
class NoiseShare:
    """A site's noise is σ · (`reused` · z₁ + `fresh` · z₂), where z₁ is the same in both attempts at a round."""

    reused: float
    fresh: float = 0.0

    @property
    def scale(self) -> float:
        """The standard deviation, in units of σ."""
        return math.hypot(self.reused, self.fresh)


FULL_NOISE = NoiseShare(1.0)  # for what is sent unmasked


def get_min_site_count(site_count: int) -> int:
    """Return how many sites must remain. Two groups of this size share an honest site, whose ledger sees both."""
    return max(MIN_SITES, (site_count + 1) // 2 + 1)


def compute_first_share(site_count: int, min_site_count: int = MIN_SITES) -> NoiseShare:
    """Return each site's share in a first attempt among `site_count` sites. At `min_site_count`, none can follow."""
    reserve = RESERVE_VARIANCE if site_count > min_site_count else 0.0
    return NoiseShare(math.sqrt((1 + reserve) / (site_count - 1)))


def compute_retry_share(site_count: int, remaining_count: int) -> NoiseShare:
    """Return each site's share in a second attempt, which is safe even if the first aggregate is known too."""
    honest_count = remaining_count - 1
    # With several absent, the colluding site may be one of them, which leaves one more share in the second total.
    spread = 1.0 if site_count - remaining_count == 1 else remaining_count / honest_count
    covariance = (1 + RESERVE_VARIANCE) / (1 + math.sqrt(1 + (spread - 1) * (1 + RESERVE_VARIANCE)))
    variance = spread * covariance**2 / RESERVE_VARIANCE
    reused = covariance / honest_count / compute_first_share(site_count).reused
    return NoiseShare(reused, math.sqrt(variance / honest_count - reused**2))


def compute_total_variance(site_count: int) -> float:
    """Return the variance of the noise in an aggregate over all sites, in units of σ²."""
    return site_count * compute_first_share(site_count).reused ** 2


def sample_standard_normal(key: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """Return standard normal samples of this `shape` that only the holder of `key` can predict."""
    bits = np.zeros(shape, np.uint64)
    add_keystream(bits, key)
    # One bit is the sign and 63 the tail probability, so both tails reach past nine standard deviations.
    magnitude = scipy.special.ndtri(((bits >> np.uint64(1)) + 0.5) * 2.0**-64)
    return np.where(bits & np.uint64(1), magnitude, -magnitude)
