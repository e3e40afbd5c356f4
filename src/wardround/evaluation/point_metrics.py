"""The definitions of the confusion-based metrics, and their values without confidence intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TP, FN, FP, TN = range(4)
MAIN_METRICS = ("accuracy", "balanced_accuracy", "macro_f1")
NO_CASE_REASON = "no case of this label"


class Proportion(NamedTuple):
    """The ratio hits / (hits + misses) of one label's cells, and what a zero denominator means."""

    hits: list[int]
    misses: list[int]
    undefined_reason: str


PROPORTIONS = {
    "sensitivity": Proportion([TP], [FN], NO_CASE_REASON),
    "specificity": Proportion([TN], [FP], "every record has this label"),
    "ppv": Proportion([TP], [FP], "this label is never predicted"),
    "npv": Proportion([TN], [FN], "this label is always predicted"),
    # The Jaccard index, which is a binomial proportion. `convert_jaccard_to_f1` maps it to F1.
    "f1": Proportion([TP], [FN, FP], "this label neither occurs nor is predicted"),
}


def convert_jaccard_to_f1[T: (float, np.ndarray)](jaccard: T) -> T:
    """Return F1, given the Jaccard index TP / (TP + FN + FP)."""
    return 2 * jaccard / (1 + jaccard)


def get_balanced_accuracy_terms(multi_label: bool) -> tuple[str, ...]:
    """Return the keys of `PROPORTIONS` whose macro average is balanced accuracy."""
    return ("sensitivity", "specificity") if multi_label else ("sensitivity",)


def compute_macro_denominators(label_cells: np.ndarray, terms: Sequence[str]) -> np.ndarray:
    """Return what a macro average divides each cell by. As in scikit-learn, it omits a label with an undefined term.

    Args:
        label_cells: (labels, 4) counts of TP, FN, FP and TN.
        terms: Keys of `PROPORTIONS` with distinct hit cells.

    Returns:
        (labels, 4) denominators: infinite for a cell that is no numerator, and for an omitted label.
    """
    denominators = np.full(label_cells.shape, np.inf)
    for hits, misses, _ in map(PROPORTIONS.__getitem__, terms):
        denominators[:, hits] = label_cells[:, hits + misses].sum(axis=1, keepdims=True)
    denominators[(denominators == 0).any(axis=1)] = np.inf
    return denominators


def compute_point_metrics(targets: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Compute `MAIN_METRICS` for single-label predictions, fast enough for a resampling loop.

    Args:
        targets: (records,) true label indices. There must be at least one record.
        predicted: (records,) predicted label indices. For an abstention, pass an index that is no label's.
    """
    label_count = max(targets.max(), predicted.max()) + 1
    correct, actual, called = (
        np.bincount(labels, minlength=label_count) for labels in (targets[targets == predicted], targets, predicted)
    )
    cells = np.column_stack([correct, actual - correct, called - correct, len(targets) - actual - called + correct])

    def compute_terms(terms: Sequence[str]) -> np.ndarray:
        denominators = compute_macro_denominators(cells, terms)
        return (cells / denominators)[np.isfinite(denominators)]

    return {
        "accuracy": float(correct.sum() / len(targets)),
        "balanced_accuracy": float(compute_terms(get_balanced_accuracy_terms(multi_label=False)).mean()),
        "macro_f1": float(convert_jaccard_to_f1(compute_terms(["f1"])).mean()),
    }
