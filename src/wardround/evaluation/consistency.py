"""Post-processing of noisy counts into non-negative integers that agree with each other. It costs no privacy."""

from dataclasses import replace

import numpy as np

from wardround.evaluation.counts import Counts
from wardround.evaluation.point_metrics import FN, FP


def make_consistent(counts: Counts) -> Counts:
    """Return `counts` with a confusion table that some set of patients could have produced.

    Clipping each negative cell at 0 would add errors that never happened and so bias accuracy downwards. Cells are
    instead projected onto their group's total, which is unbiased.

    Args:
        counts: Pooled counts. Those without noise are returned unchanged.
    """
    if not any(counts.noise.values()):
        return counts
    if counts.layout.multi_label:
        return replace(counts, sums=counts.sums | _project_multi_label(counts))
    return replace(counts, sums=counts.sums | {"confusion": _project_confusion(counts.sums["confusion"])})


def project_counts(values: np.ndarray, total: float) -> np.ndarray:
    """Return the non-negative integers nearest to `values` in L2 norm that sum to `total`.

    Args:
        values: Noisy counts of any shape.
        total: Their sum. It is rounded, and clipped at 0.

    Returns:
        A float array of the same shape as `values`.
    """
    flat, total = values.ravel(), max(round(float(total)), 0)
    # Projection onto the simplex (Duchi et al., 2008), then largest-remainder rounding.
    threshold = ((np.sort(flat)[::-1].cumsum() - total) / np.arange(1, flat.size + 1)).max()
    projected = (flat - threshold).clip(min=0)
    rounded = np.floor(projected)
    rounded[np.argsort(rounded - projected, kind="stable")[: total - round(rounded.sum())]] += 1
    return rounded.reshape(values.shape)


def _project_confusion(confusion: np.ndarray) -> np.ndarray:
    """Project (labels, labels) hierarchically: the totals of correct and incorrect, then each row, then each cell."""
    off_diagonal = ~np.eye(len(confusion), dtype=bool)
    correct, errors = np.diag(confusion), confusion[off_diagonal].reshape(len(confusion), -1)
    row_totals = project_counts(errors.sum(axis=1), errors.sum())
    projected = np.diag(project_counts(correct, correct.sum()))
    projected[off_diagonal] = np.concatenate(list(map(project_counts, errors, row_totals)))
    return projected


def _project_multi_label(counts: Counts) -> dict[str, np.ndarray]:
    """Each label's four cells, and the two `exact` cells, count the same patients."""
    confusion, exact = counts.sums["confusion"], counts.sums["exact"]
    totals = np.r_[confusion.sum(axis=1), exact.sum()]
    variances = np.r_[np.full(len(confusion), 4 * counts.noise["confusion"] ** 2), 2 * counts.noise["exact"] ** 2]
    total = max(round(float(np.average(totals, weights=1 / variances))), 0)
    confusion = np.stack([project_counts(cells, total) for cells in confusion])
    # An incorrect prediction has at least one incorrect label.
    errors = confusion[:, [FN, FP]].sum(axis=1)
    incorrect = np.clip(project_counts(exact, total)[1], errors.max(), min(errors.sum(), total))
    return {"confusion": confusion, "exact": np.array([total - incorrect, incorrect])}
