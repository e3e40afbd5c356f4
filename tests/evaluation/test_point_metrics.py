import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from wardround.evaluation.point_metrics import compute_point_metrics


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=1, max_size=40))
def test_compute_point_metrics_matches_scikit_learn(pairs):
    targets, predicted = np.array(pairs).T
    with warnings.catch_warnings(action="ignore"):
        expected = {
            "accuracy": metrics.accuracy_score(targets, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(targets, predicted),
            "macro_f1": metrics.f1_score(targets, predicted, average="macro"),
        }
    assert compute_point_metrics(targets, predicted) == pytest.approx(expected)
