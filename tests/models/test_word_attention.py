import numpy as np
import pytest

from wardround.data.records import Records
from wardround.encoders.dataset import EncodedDataset
from wardround.models.word_attention import (
    ATTENTION_HEAD_COUNT,
    WordCounts,
    compute_attention_votes,
    compute_votes,
    compute_word_buckets,
)
from wardround.study import Columns, Study

BUCKETS = 4096


def create_dataset(notes, targets, patients=None):
    index = np.arange(len(notes))
    patients, labels = index if patients is None else np.array(patients), np.array(targets).astype(str)
    records = Records("notes", Columns(), index + 1, patients, np.array(notes, dtype=object), labels=labels)
    return EncodedDataset(records, Study(labels=("0", "1"), text={}))


def get_bucket(word):
    return compute_word_buckets(word, BUCKETS).item()


def test_compute_word_buckets_keeps_order_in_any_case_and_script():
    assert list(compute_word_buckets("Dry COUGH, 咳嗽", BUCKETS)) == [
        get_bucket(word) for word in ("dry", "cough", ",", "咳", "嗽")
    ]


def test_word_counts_weight_each_patient_once():
    dataset = create_dataset(["cough cough fever", "cough", "", "cough"], [0, 0, 0, 1], patients=[7, 7, 7, 8])
    counts = WordCounts.from_dataset(dataset, BUCKETS).counts
    assert counts[[get_bucket("cough"), get_bucket("fever")]].tolist() == [[1, 1], [0.5, 0]]
    assert counts.sum() == 2.5


def test_compute_evidence_matches_hand_calculation():
    evidence = WordCounts(np.array([[5.0, 0], [0, 15]])).compute_evidence()
    assert evidence[0] == pytest.approx([(5 - 5 / 4) / 10 / 0.25**0.5, -15 / 4 / 10 / 0.75**0.5])


def test_drop_rare_words_removes_words_of_under_three_patients():
    notes = ["Okonkwo cough"] * 10 + ["cough"] * 4
    words = WordCounts.from_dataset(create_dataset(notes, [0] * 12 + [1] * 2, [0] * 9 + [1, 2, 3, 4, 5]), BUCKETS)
    assert np.flatnonzero(words.drop_rare_words().counts.any(axis=1)).tolist() == [get_bucket("cough")]
    assert not words.compute_evidence()[get_bucket("Okonkwo")].any()


def test_compute_attention_votes_is_local_to_each_head():
    evidence = np.zeros((80, 2))
    evidence[3], evidence[75] = (1, -1), (-1, 1)
    actual = compute_attention_votes(evidence)
    assert min(actual[0, 0], actual[1, -1]) > 0.99
    np.testing.assert_allclose(actual[:, ATTENTION_HEAD_COUNT // 2], 0.5, atol=0.01)
    np.testing.assert_allclose(compute_attention_votes(evidence[::-1]), actual[:, ::-1], atol=1e-12)


def test_leave_one_out_votes_match_recounting_without_patient(monkeypatch):
    monkeypatch.setattr(
        WordCounts, "_compute_prior", lambda self: np.array([0.4, 0.6])
    )  # it is not recounted per patient
    rng = np.random.default_rng(0)
    notes = [" ".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), rng.integers(6))) for _ in range(60)]
    dataset = create_dataset(notes, rng.integers(2, size=60), rng.integers(30, size=60))
    actual = WordCounts.from_dataset(dataset, BUCKETS).drop_rare_words().compute_leave_one_out_votes(dataset)
    for patient in set(dataset.patients):
        patient_mask = dataset.patients == patient
        expected = compute_votes(
            WordCounts.from_dataset(dataset.take(~patient_mask), BUCKETS).compute_evidence(), dataset.take(patient_mask)
        )
        np.testing.assert_allclose(actual[patient_mask], expected, atol=1e-5)
    assert not actual[~dataset.get_presence("text")].any()
    assert actual[dataset.get_presence("text")].std() > 0.1


@pytest.mark.parametrize("notes", [[], [""], [" "], ["x " * 20_000]])
def test_votes_are_finite_for_empty_and_long_notes(notes):
    dataset = create_dataset(notes, [0] * len(notes))
    words = WordCounts.from_dataset(dataset, BUCKETS)
    for actual in (words.compute_leave_one_out_votes(dataset), compute_votes(words.compute_evidence(), dataset)):
        assert actual.shape == (len(notes), 2, ATTENTION_HEAD_COUNT)
        assert np.isfinite(actual).all()
