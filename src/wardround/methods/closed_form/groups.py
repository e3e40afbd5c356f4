"""The groups of records that a site sums over: one per label and, if multi-label, a final group of all records.

The sums over the records without a label are then those of the final group minus those of the label's group.
"""

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.study import Study

TOTAL_GROUP_WEIGHT = 0.2  # at `private`, the squared weight of a multi-label record in the final group


def count_groups(study: Study) -> int:
    return len(study.labels) + study.multi_label


def compute_membership(dataset: EncodedDataset) -> np.ndarray:
    """Return (records, groups) whether each record is in each group."""
    total_group = np.ones((len(dataset), int(dataset.study.multi_label)), dtype=bool)
    return np.hstack([dataset.indicators, total_group])


def compute_bounded_membership(dataset: EncodedDataset) -> np.ndarray:
    """Return (records, groups) weights. Each row has a norm of at most 1, for any number of labels."""
    weights = dataset.indicators / np.sqrt(np.maximum(dataset.indicators.sum(axis=1, keepdims=True), 1))
    if not dataset.study.multi_label:
        return weights
    return np.hstack([(1 - TOTAL_GROUP_WEIGHT) ** 0.5 * weights, np.full((len(dataset), 1), TOTAL_GROUP_WEIGHT**0.5)])
