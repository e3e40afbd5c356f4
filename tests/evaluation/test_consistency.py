"""Noisy pooled scores agree with the counts that are shown beside them."""

import re

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from tests.support.datasets import CLINICS
from tests.support.federation import export_counts
from tests.support.predictions import compute_pooled_counts, draw_predictions
from wardround.evaluation.consistency import make_consistent, project_counts
from wardround.evaluation.metrics import compute_scores


@pytest.mark.parametrize(
    ("values", "total", "expected"),
    [([5, -2, 1], 4, [4, 0, 0]), ([1.2, 2.7, 0.1], 4, [1, 3, 0]), ([-3, -1], 6, [2, 4]), ([2, -7], -5, [0, 0])],
)
def test_project_counts_matches_hand_computed_values(values, total, expected):
    assert project_counts(np.array(values, float), total).tolist() == expected


@pytest.mark.parametrize("seed", range(20))
def test_compute_scores_with_noise_matches_scikit_learn_on_reported_confusion_matrix(seed):
    rng = np.random.default_rng(seed)
    scores = compute_scores(compute_pooled_counts(draw_predictions(rng, 300, separation=3, rows=3), rng))
    confusion = np.array(scores.confusion)
    true, predicted = (np.repeat(index.ravel(), confusion.ravel()) for index in np.indices(confusion.shape))
    assert scores.patients == len(true) >= sum(point.count for point in scores.reliability)
    assert scores.accuracy.value == pytest.approx(accuracy_score(true, predicted))
    expected = precision_recall_fscore_support(true, predicted, labels=range(4), average=None, zero_division=0)
    assert scores.labels["a"].sensitivity.value is not None
    for label, precision, recall, f1, support in zip(scores.labels.values(), *expected, strict=True):
        assert label.cases == support
        for metric, value in ((label.ppv, precision), (label.sensitivity, recall), (label.f1, f1)):
            assert metric.value in (None, pytest.approx(value))
        assert label.sensitivity.value is not None or label.auroc.value is None


def test_make_consistent_gives_every_label_the_same_total():
    rng = np.random.default_rng(0)
    for _ in range(20):
        sums = make_consistent(
            compute_pooled_counts(draw_predictions(rng, 150, separation=3, multi_label=True), rng, multi_label=True)
        ).sums
        assert min(sums["confusion"].min(), sums["exact"].min()) >= 0
        assert set(sums["confusion"].sum(axis=1)) == {sums["exact"].sum()}
        errors = sums["confusion"][:, 1:3].sum(axis=1)
        assert errors.max() <= sums["exact"][1] <= errors.sum()


def test_compute_scores_keeps_accuracy_unbiased_on_sparse_confusion_matrix():
    rng = np.random.default_rng(1)
    sample = draw_predictions(rng, 2000, [1 / 12] * 12, separation=3)
    expected = (sample.truth == sample.predicted).all(axis=1).mean()
    estimates = [compute_scores(compute_pooled_counts(sample, rng)).accuracy.value for _ in range(40)]
    assert np.mean(estimates) == pytest.approx(expected, abs=0.01)


def test_combine_shows_private_counts_as_approximate_in_report_and_card(consortium):
    group = consortium("private", CLINICS[:3])
    group.run_all_rounds()
    scores = group.combine([export_counts(group, name) for name in group.names]).evaluation["scores"]
    report, card = ((group.directory / "model" / name).read_text("utf-8") for name in ("report.html", "model-card.md"))
    assert re.findall(r">≈(\d+)</td>", report) == [str(count) for row in scores["confusion"] for count in row]
    assert re.findall(r"\| about (\d+) \|", card) == [str(sum(row)) for row in scores["confusion"]]
