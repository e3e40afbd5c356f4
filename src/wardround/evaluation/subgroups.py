"""Group records by the values of a column. A continuous column is binned by quantile."""

import math
from itertools import pairwise

import numpy as np

from wardround.errors import ConfigurationError
from wardround.study import normalize_label

MISSING_GROUP = "(missing)"
MAX_GROUPS = 50
MAX_CATEGORICAL_NUMBERS = 8  # a numeric column with at most this many distinct values is categorical
BIN_COUNT = 4
MISSING_VALUES = {"", "na", "n/a", "nan", "null", "none", "unknown", "?", "-"}


def compute_subgroup_masks(column: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Group records by value, ignoring letter case and extra whitespace.

    Args:
        column: The column's name, for error messages.
        values: (records,) strings.

    Returns:
        A (records,) bool mask for each group name.
    """
    keys = np.array([normalize_label(value) for value in values])
    distinct, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    numbers = np.array([_parse_number(key) for key in distinct])
    is_number = np.isfinite(numbers)
    if is_number.sum() > MAX_CATEGORICAL_NUMBERS and MISSING_VALUES.issuperset(distinct[~is_number]):
        masks, is_missing = _compute_bin_masks(numbers[inverse]), ~is_number[inverse]
    elif len(distinct) > MAX_GROUPS:
        raise ConfigurationError(
            f"The column {column!r} has {len(distinct):,} different values, and --by takes a numeric column or at most "
            f"{MAX_GROUPS} groups. Name another column, or add one with coarser groups."
        )
    else:
        order = [index for index in np.argsort(numbers, kind="stable") if distinct[index]]
        masks, is_missing = {values[first_rows[index]].strip(): inverse == index for index in order}, keys == ""
    return masks | ({MISSING_GROUP: is_missing} if is_missing.any() else {})


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _compute_bin_masks(numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Return quantile bins, with edges rounded to two significant digits of the numbers' range."""
    is_finite = np.isfinite(numbers)
    finite = numbers[is_finite]
    digits = 1 - math.floor(math.log10(np.ptp(np.quantile(finite, [0.05, 0.95])) or np.ptp(finite)))
    edges = np.unique(np.round(np.quantile(finite, np.arange(1, BIN_COUNT) / BIN_COUNT), digits))
    masks = {f"under {edges[0]:.12g}": is_finite & (numbers < edges[0])}
    masks |= {f"{low:.12g} to under {high:.12g}": (low <= numbers) & (numbers < high) for low, high in pairwise(edges)}
    masks[f"{edges[-1]:.12g} and over"] = is_finite & (numbers >= edges[-1])
    return {name: mask for name, mask in masks.items() if mask.any()}
