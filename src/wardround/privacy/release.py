"""The `release` callable that a method receives. It is the only source of an update's or an enrolment's tensors."""

import math
from dataclasses import dataclass, field

import numpy as np

from wardround.privacy.accounting import compute_mu
from wardround.privacy.keys import derive_key
from wardround.privacy.noise import FULL_NOISE, NoiseShare, sample_standard_normal
from wardround.privacy.secure_aggregation import FIXED_POINT_STEP, check_range, encode_fixed_point
from wardround.study import Privacy

# Floating-point error in a method's own clipping must not take a patient past the stated sensitivity.
SENSITIVITY_MARGIN = 1e-5

# Stored: a second attempt must derive the same noise as the first.
REUSED_NOISE_LABEL, FRESH_NOISE_LABEL = "kept", "fresh"


@dataclass
class GaussianMechanism:
    """Collects one site's tensors for one round: unchanged at `open`, else in fixed point, with noise at `private`.

    Attributes:
        site_count: The number of sites in the sum, which bounds each value.
        secret: Seeds the noise, so it must be new in each round.
        noise: The standard deviation that this site added to each tensor.
        spent: The sum of the budget fractions.
    """

    privacy: Privacy
    site: str
    site_count: int
    secret: bytes = field(repr=False)
    noise_share: NoiseShare = FULL_NOISE
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    spent: float = 0.0

    def __call__(self, name: str, sums: np.ndarray, sensitivity: float | None = None, share: float = 0.0) -> None:
        if name in self.tensors:
            raise ValueError(f"{name} was released twice")
        sums = np.asarray(sums)
        check_range(sums, self.site_count, f"The update of site {self.site!r} ({name})")
        if self.privacy.level == "open":
            self.tensors[name] = sums.copy()
            return
        values = np.asarray(encode_fixed_point(sums), order="C")
        if self.privacy.level == "private":
            # Adding in fixed point, not in floating point, leaks nothing about the data through the low bits.
            values += encode_fixed_point(self._sample_noise(name, sums.shape, sensitivity, share))
        self.tensors[name] = values

    def _sample_noise(self, name: str, shape: tuple[int, ...], sensitivity: float | None, share: float) -> np.ndarray:
        if sensitivity is None or not (sensitivity > 0 and share > 0):
            raise ValueError(
                f"{name} cannot be released privately without a sensitivity and a positive budget fraction"
            )
        rounding = FIXED_POINT_STEP * math.sqrt(math.prod(shape))
        mu = compute_mu(self.privacy.epsilon, self.privacy.delta) * math.sqrt(share)
        sigma = (sensitivity * (1 + SENSITIVITY_MARGIN) + rounding) / mu
        noise = self.noise_share.reused * sample_standard_normal(
            derive_key(self.secret, REUSED_NOISE_LABEL, name), shape
        )
        if self.noise_share.fresh:
            noise += self.noise_share.fresh * sample_standard_normal(
                derive_key(self.secret, FRESH_NOISE_LABEL, name), shape
            )
        noise *= sigma
        check_range(noise, self.site_count, f"The noise of site {self.site!r} ({name})")
        self.noise[name] = sigma * self.noise_share.scale
        self.spent += share
        return noise


def check_within_budget(budget_fraction: float) -> None:
    """Reject a site's total `budget_fraction`, over its enrolment and all rounds so far, if it exceeds 1."""
    if budget_fraction > 1 + 1e-9:
        raise ValueError(f"the method asks for {budget_fraction:.1%} of the study's privacy budget")
