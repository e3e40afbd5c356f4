"""Outlier-resistant estimate of the pixel values to display as black and white, for files that do not declare them.

A rule that depends on the minimum or maximum lets one pixel rescale the image. Here the most extreme pixels are
ignored, and the rule is averaged over the next order statistics, so a switch between two scales is spread over many
pixels. An image that is not near such a switch gets exactly the rule's range.
"""

from collections.abc import Callable

import numpy as np

Range = tuple[float, float]

OUTLIER_FRACTION = 1 / 2000
MIN_OUTLIER_COUNT = 8
MAX_TRANSITION_COUNT = 128
# Bounds both counts in small images.
MAX_TAIL_FRACTION = 1 / 64
# Burnt-in text and defective detector rows have the largest 16-bit value, whatever the depth of the image.
SATURATED_VALUE, MAX_SATURATED_FRACTION = 2**16 - 1, 1 / 50
# Bounds on the relative gap between consecutive sorted values above which the outer values are outliers.
MIN_OUTLIER_GAP, MAX_OUTLIER_GAP = 0.005, 0.05
# The number of following gaps that the gap of the most extreme pixel is compared with.
LOCAL_GAP_COUNT = 8


def estimate_display_range(
    pixels: np.ndarray, select_range: Callable[[float, float], Range | None] = lambda _low, _high: None
) -> Range:
    """Estimate the values to display as black and white.

    Args:
        pixels: Finite values of any shape, at least one.
        select_range: Maps a low and a high order statistic to a fixed range, or to None for a min-max stretch.

    Returns:
        `(black, white)`. They are equal only if the image is constant.
    """
    outlier_count, transition_count = _get_tail_counts(pixels.size)
    lows, highs = _extract_tails(pixels, outlier_count + transition_count)
    stretch = (
        -_estimate_maximum(-lows, -highs[-1], outlier_count),
        _estimate_maximum(highs, lows[-1], outlier_count),
    )
    order_statistics = zip(lows[outlier_count:].tolist(), highs[outlier_count:].tolist(), strict=True)
    ranges = [select_range(low, high) or stretch for low, high in order_statistics]
    if len(set(ranges)) == 1:
        return ranges[0]
    blacks, whites = np.array(ranges, float).T
    black = float(blacks.mean())
    return black, black + float(np.exp(np.log(whites - blacks).mean()))


def compute_outlier_weight(count: int, pixel_count: int) -> float:
    """Return 1 if `count` of `pixel_count` pixels are few enough to be outliers, falling linearly to 0 for more."""
    outlier_count, transition_count = _get_tail_counts(pixel_count)
    return 1 - min(max((count - outlier_count) / transition_count, 0), 1)


def _get_tail_counts(pixel_count: int) -> tuple[int, int]:
    """Return the number of pixels to ignore at each end, and the number over which a change of scale is spread."""
    max_count = int(pixel_count * MAX_TAIL_FRACTION)
    outlier_count = min(max(int(pixel_count * OUTLIER_FRACTION), MIN_OUTLIER_COUNT), max_count)
    return outlier_count, max(min(MAX_TRANSITION_COUNT, max_count), 1)


def _extract_tails(pixels: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `length` lowest and highest values, most extreme first, less the tolerated saturated pixels."""
    values = np.sort(pixels, axis=None, kind="stable" if pixels.itemsize <= 2 else None)  # radix sort
    if values[-1] == SATURATED_VALUE:
        saturated_count = int(np.count_nonzero(values == values[-1]))
        values = values[: values.size - min(saturated_count, int(values.size * MAX_SATURATED_FRACTION))]
    return values[:length].astype(float), values[::-1][:length].astype(float)


def _estimate_maximum(highs: np.ndarray, origin: float, outlier_count: int) -> float:
    """Return `highs[0]`, reduced by each unusually large gap in `highs` that few pixels lie beyond.

    Args:
        highs: The largest values, in descending order.
        origin: A robust minimum. Gaps are relative to the distance from it.
        outlier_count: A gap with at most this many pixels beyond it is removed entirely.
    """
    log_distances = np.log(highs[highs > origin] - origin)
    if len(log_distances) < 2:
        return float(highs[0])
    gaps = -np.diff(log_distances)
    # In an exponential tail, the expected largest gap is about the width of the tail's inner two thirds.
    max_gaps = np.full(len(gaps), 8 * gaps[len(gaps) // 3 :].sum())
    if len(gaps) > LOCAL_GAP_COUNT:
        # In that tail, gap k times k has the mean of gap 1. This bound is tighter where the values end abruptly.
        expected_gap = (gaps * np.arange(1, len(gaps) + 1))[1 : LOCAL_GAP_COUNT + 1].mean()
        max_gaps[0] = min(max_gaps[0], 12 * expected_gap)
    weights = np.interp(np.arange(1, len(gaps) + 1), [outlier_count, len(highs)], [1, 0])
    excess = (gaps * weights)[gaps > max_gaps.clip(MIN_OUTLIER_GAP, MAX_OUTLIER_GAP)].sum()
    return float(origin + np.exp(log_distances[0] - excess) if excess else highs[0])
