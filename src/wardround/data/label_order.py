"""The order of a new study's labels, which is also the order of a model's probability columns."""

import re
from collections.abc import Iterable

from wardround.data.medmnist import NO_FINDING

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def sort_labels(labels: Iterable[str], *, multi_label: bool) -> tuple[str, ...]:
    """Sort labels as scikit-learn orders `classes_`, so that its metrics pair each column with the right label.

    Text is sorted by code point, like `numpy.unique`. If every label is a number, pandas and NumPy load them as numbers
    and scikit-learn sorts them by value, so 2 precedes 10.

    Args:
        labels: Label names in any order.
        multi_label: If True, `NO_FINDING` may follow numeric labels, which are the columns of an indicator matrix.
    """
    labels = sorted(labels)
    trailing = [label for label in labels if multi_label and label == NO_FINDING]
    others = [label for label in labels if label not in trailing]
    return (*sorted(others, key=float), *trailing) if all(map(_NUMBER.fullmatch, others)) else tuple(labels)
