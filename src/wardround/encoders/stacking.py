"""The task of a decoding process. It has a module of its own so that the process does not import torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def load_stack(load: Callable[[Any], np.ndarray], sources: Sequence[Any]) -> np.ndarray:
    """Return the results of `load` on each of `sources`, stacked to (len(sources), size, size, 3) uint8."""
    return np.stack([load(source) for source in sources])
