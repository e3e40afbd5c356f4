"""Secure aggregation: fixed-point sums modulo 2^64, which are exact in any order, and pairwise masks.

Of each pair of sites, one adds a keystream and the other subtracts it, so only the sum over all sites is readable.
"""

from collections.abc import Iterable

import numpy as np

from wardround.errors import WardroundError
from wardround.privacy.keys import SiteKeys, add_keystream, derive_key
from wardround.study import Enrollment

FIXED_POINT_STEP = 2.0**-32
MAX_SUM_MAGNITUDE = 2.0**30  # half the ring's range; the other half is room for noise


def check_range(values: np.ndarray, site_count: int, source: str) -> None:
    """Reject `values` that could overflow a sum over `site_count` sites; never clip. `source` names them in errors."""
    magnitude = float(max(values.max(initial=0), -values.min(initial=0)))
    if not np.isfinite(magnitude):
        raise WardroundError(
            f"{source} contains NaN or infinity, so it is refused. If training diverged, lower the learning rate."
        )
    if magnitude >= MAX_SUM_MAGNITUDE / site_count:
        raise WardroundError(
            f"{source} contains a value of {magnitude:.3g}, and the sum over the sites overflows past "
            f"{MAX_SUM_MAGNITUDE / site_count:.3g}, so it is refused. If training diverged, lower the learning rate."
        )


def encode_fixed_point(values: np.ndarray) -> np.ndarray:
    """Return `values`, which must be in range, as uint64 in two's complement."""
    return np.asarray(np.rint(np.divide(values, FIXED_POINT_STEP, dtype=np.float64))).astype(np.int64).view(np.uint64)


def decode_fixed_point(values: np.ndarray) -> np.ndarray:
    """Invert `encode_fixed_point`, to float64."""
    return np.asarray(values.view(np.int64) * FIXED_POINT_STEP)


def add_masks(
    tensors: dict[str, np.ndarray], name: str, keys: SiteKeys, peers: Iterable[Enrollment], round_config: object
) -> None:
    """Mask a site's fixed-point tensors in place.

    Args:
        tensors: Contiguous uint64 arrays. Their names are inputs of the keys, so that no keystream is reused.
        name: The site's name.
        keys: The site's keys.
        peers: The other sites in the round.
        round_config: JSON that is an input of every key, so that masks cancel only among sites with equal configs.
    """
    for peer in peers:
        shared_secret = keys.derive_shared_secret(peer)
        for tensor_name, values in tensors.items():
            key = derive_key(shared_secret, "mask", round_config, sorted([name, peer.name]), tensor_name)
            add_keystream(values, key, subtract=name > peer.name)
