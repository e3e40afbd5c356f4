"""Deterministic randomness derived from the study's seed. Keys and privacy noise never use it.

A `purpose`, such as `("batches", round, site)`, is hashed with the seed, so its strings are part of the stored format.
"""

import hashlib
import json
import math

import numpy as np


def _derive_bytes(seed: int, purpose: tuple[str | int, ...], length: int) -> bytes:
    return hashlib.shake_256(json.dumps([seed, *purpose]).encode()).digest(length)


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed that is independent for each `purpose`."""
    return int.from_bytes(_derive_bytes(seed, purpose, 8), "little") >> 1


def create_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a NumPy generator seeded with `derive_seed(seed, *purpose)`."""
    return np.random.default_rng(derive_seed(seed, *purpose))


def generate_shared_signs(shape: tuple[int, ...], seed: int, *purpose: str | int) -> np.ndarray:
    """Return an int8 array of random ±1 that is equal at all sites, unlike NumPy's version-dependent streams."""
    count = math.prod(shape)
    bits = np.unpackbits(np.frombuffer(_derive_bytes(seed, purpose, -(-count // 8)), np.uint8), count=count)
    return (2 * bits.astype(np.int8) - 1).reshape(shape)
