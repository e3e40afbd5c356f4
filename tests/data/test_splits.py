from collections import Counter

import numpy as np
import pandas as pd
import pytest

from wardround.data.reader import read_study_records
from wardround.data.splits import assign_patient_folds, compute_test_mask
from wardround.study import Study


def test_compute_test_mask_follows_a_split_column_with_test_rows(create_records):
    assert compute_test_mask(create_records(["a"] * 3, split=["test", "val", "test"]), 0).tolist() == [
        True,
        False,
        True,
    ]
    assert compute_test_mask(create_records(["a"] * 10, split="train"), 0).sum() == 2


def test_compute_test_mask_stratifies_and_keeps_a_sole_patient_in_training(create_records):
    records = create_records(["a"] * 100 + ["b"] * 20 + ["c"] * 2 + ["d"])
    assert sorted(records.labels[compute_test_mask(records, 0)]) == ["a"] * 20 + ["b"] * 4 + ["c"]
    assert (compute_test_mask(records, 0) != compute_test_mask(records, 1)).any()


@pytest.mark.parametrize("seed", range(30))
def test_compute_test_mask_keeps_patients_whole_and_ignores_row_order(create_records, seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 40)
    records = create_records(rng.integers(8, size=count), patient=rng.integers(15, size=count))
    test, order = compute_test_mask(records, seed, 0.5), rng.permutation(count)
    assert not set(records.patients[test]) & set(records.patients[~test])
    assert set(records.labels[~test]) == set(records.labels)
    np.testing.assert_array_equal(compute_test_mask(records.take(order), seed, 0.5), test[order])
    folds = assign_patient_folds(records.patients, records.labels, 3, seed)
    assert len(set(zip(records.patients, folds, strict=True))) == len(set(records.patients))


def test_assign_patient_folds_balances_classes():
    targets = np.repeat([0, 1, 2], [50, 7, 3])
    folds = assign_patient_folds(np.arange(60), targets, 5, 0)
    assert np.bincount(folds).tolist() == [12] * 5
    assert all(np.ptp(np.bincount(folds[targets == target], minlength=5)) <= 1 for target in range(3))


@pytest.mark.parametrize("form", ["notes", "archive"])
def test_read_study_records_holds_out_rows_without_ids_independently(tmp_path, form):
    study = Study(labels=("0", "1"), hold_out=0.5, **{"text" if form == "notes" else "image": {}})

    def count_assignments(numbers):
        contents, labels = numbers % 15, numbers % 2  # includes duplicate rows and rows that differ only in label
        data = pd.DataFrame({"note": contents, "label": labels})
        if form == "archive":
            data = tmp_path / "a.npz"
            np.savez(data, train_images=contents.astype(np.uint8).reshape(-1, 1, 1), train_labels=labels)
        return Counter(zip(contents, labels, read_study_records(data, study).held_out, strict=True))

    with_first, without_first = count_assignments(np.arange(60)), count_assignments(np.arange(59, 0, -1))
    assert {held_out for *_, held_out in with_first} == {False, True}
    assert ((with_first - without_first).total(), (without_first - with_first).total()) == (1, 0)
