import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from wardround.evaluation.paired_differences import compute_paired_differences


def compare_label_indices(truth, predicted, baseline, patients=None, label_count=3):
    patients = np.arange(len(truth)) if patients is None else patients
    return compute_paired_differences(
        *(np.eye(label_count, dtype=bool)[indices] for indices in (truth, predicted, baseline)), patients, False
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(5))
def test_compute_paired_differences_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, predicted, baseline = (
        rng.choice(3, 60, p=[0.7, 0.2, 0.1]),
        rng.integers(4, size=60),
        rng.integers(4, size=60),
    )
    actual = compare_label_indices(truth, predicted, baseline, label_count=4)
    for name, score in (("accuracy", accuracy_score), ("balanced_accuracy", balanced_accuracy_score)):
        assert actual[name].value == pytest.approx(score(truth, predicted) - score(truth, baseline))


def test_compute_paired_differences_omits_constant_label_if_multi_label():
    truth, predicted, baseline = np.random.default_rng(0).random((3, 80, 3)) < 0.3
    truth[:, 2] = False
    actual = compute_paired_differences(truth, predicted, baseline, np.arange(80), True)
    per_label = [
        balanced_accuracy_score(truth[:, n], predicted[:, n]) - balanced_accuracy_score(truth[:, n], baseline[:, n])
        for n in (0, 1)
    ]
    assert actual["balanced_accuracy"].value == pytest.approx(np.mean(per_label))
    assert actual["accuracy"].value == pytest.approx(accuracy_score(truth, predicted) - accuracy_score(truth, baseline))


def test_compute_paired_differences_controls_type_one_error_with_repeated_patients():
    rng, patients, is_significant = np.random.default_rng(0), np.arange(60).repeat(5), []
    for _ in range(400):
        truth = rng.choice(3, 60, p=[0.75, 0.2, 0.05])
        predicted, baseline = (np.where(rng.random(60) < 0.7, truth, (truth + 1) % 3) for _ in range(2))
        actual = compare_label_indices(truth[patients], predicted[patients], baseline[patients], patients)
        is_significant.append([not metric.low <= 0 <= metric.high for metric in actual.values()])
    assert 0.01 < np.mean(is_significant, axis=0)[0] < 0.07
    assert np.mean(is_significant, axis=0)[1] < 0.07


def test_compute_paired_differences_needs_several_rare_patients_for_significance():
    for rare_count, is_significant in ((1, False), (20, True)):
        truth = np.array([0] * 200 + [1] * rare_count)
        actual = compare_label_indices(truth, truth, 0 * truth)["balanced_accuracy"]
        assert actual.value == pytest.approx(0.5)
        assert (actual.low > 0) == is_significant


def test_compute_paired_differences_leaves_balanced_accuracy_undefined_for_constant_labels():
    truth = np.array([[True, False]] * 3)
    actual = compute_paired_differences(truth, truth, ~truth, np.arange(3), multi_label=True)
    assert actual["accuracy"].value == pytest.approx(1)
    assert actual["balanced_accuracy"].value is None


def test_compute_paired_differences_is_exactly_one_for_perfect_against_inverted():
    for records in range(1, 30):
        truth = np.eye(3, dtype=bool)[np.arange(records) % 3]
        actual = compute_paired_differences(truth, truth, ~truth, np.arange(records), multi_label=False)
        assert [metric.value for metric in actual.values()] == [1, 1]
