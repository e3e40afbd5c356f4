"""Attention over a record's words, with one query per label and one attention head per section of the text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.hashing_vectorizer import hash_words

ATTENTION_HEAD_COUNT = 8
ATTENTION_SCALE = 4.0  # inverse temperature of the softmax over words
VOTE_SCALE = 10.0  # inverse temperature of the softmax over labels

PSEUDO_COUNT = 5.0  # patients added to each word's count, to shrink its evidence towards 0
MIN_WORD_PATIENTS = 3  # a rarer word, such as a name, has no evidence and is removed from the broadcast counts


def compute_word_buckets(text: str, bucket_count: int) -> np.ndarray:
    """Return (words,) the bucket of each word of `text`, in order."""
    return np.array([int.from_bytes(word, "little") % bucket_count for word in hash_words(text)], dtype=np.int64)


def compute_attention_votes(evidence: np.ndarray) -> np.ndarray:
    """Compute the votes of the attention heads for one text.

    For label c, head h gives word t the weight softmax_t(`ATTENTION_SCALE` · e_tc − 2 d²), where d is the distance from
    the word to the head's position, in units of the spacing between heads. The vote is a softmax over labels of the
    weighted evidence.

    Args:
        evidence: (words, labels) the evidence e of each word.

    Returns:
        (labels, heads) votes, or zeros if there are no words.
    """
    word_count, label_count = evidence.shape
    if not word_count:
        return np.zeros((label_count, ATTENTION_HEAD_COUNT))
    positions = (np.arange(word_count)[:, None] + 0.5) * ATTENTION_HEAD_COUNT / word_count
    distance = positions - (np.arange(ATTENTION_HEAD_COUNT) + 0.5)
    weights = softmax(ATTENTION_SCALE * evidence[:, :, None] - 2 * distance[:, None] ** 2, axis=0)
    return softmax(VOTE_SCALE * np.einsum("tch,tc->ch", weights, evidence), axis=0)


def compute_votes(evidence: np.ndarray, dataset: EncodedDataset) -> np.ndarray:
    """Return votes (records, labels, heads) from `evidence` (buckets, labels), with zeros for a record without text."""
    votes = np.zeros((len(dataset), evidence.shape[1], ATTENTION_HEAD_COUNT))
    for row, text in enumerate(_load_texts(dataset)):
        votes[row] = compute_attention_votes(evidence[compute_word_buckets(text, len(evidence))])
    return votes


@dataclass(frozen=True, eq=False)
class WordCounts:
    """`counts` (buckets, labels): the number of patients who use each word. A patient's records share a weight of 1."""

    counts: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: EncodedDataset, bucket_count: int) -> Self:
        counts = np.zeros((bucket_count, len(dataset.study.labels)))
        for _, _, used_buckets, patient_counts in _iter_patient_counts(dataset, bucket_count):
            counts[used_buckets] += patient_counts
        return cls(counts)

    def drop_rare_words(self) -> Self:
        """Return float32 counts, with zeros for the words of fewer than `MIN_WORD_PATIENTS` patients."""
        return type(self)(_zero_rare_words(self.counts).astype(np.float32))

    def compute_evidence(self) -> np.ndarray:
        """Return (buckets, labels) each word's evidence for each label."""
        return _compute_evidence(self.counts, self._compute_prior()).astype(np.float32)

    def compute_leave_one_out_votes(self, dataset: EncodedDataset) -> np.ndarray:
        """Return `compute_votes` for records that were counted, each with its patient subtracted from the counts."""
        votes, prior = np.zeros((len(dataset), self.counts.shape[1], ATTENTION_HEAD_COUNT)), self._compute_prior()
        for rows, texts, used_buckets, patient_counts in _iter_patient_counts(dataset, len(self.counts)):
            evidence = _compute_evidence(np.maximum(self.counts[used_buckets] - patient_counts, 0), prior)
            votes[rows] = [compute_attention_votes(evidence[np.searchsorted(used_buckets, text)]) for text in texts]
        return votes

    def _compute_prior(self) -> np.ndarray:
        totals = self.counts.sum(axis=0, dtype=np.float64) + 1e-9
        return totals / totals.sum()


def _compute_evidence(counts: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return each label's shrunk excess frequency among a word's patients, divided by the square root of its prior."""
    counts = _zero_rare_words(counts)
    totals = counts.sum(axis=1, keepdims=True)
    return (counts - totals * prior) / (totals + PSEUDO_COUNT) / np.sqrt(prior)


def _zero_rare_words(counts: np.ndarray) -> np.ndarray:
    return counts * (counts.sum(axis=1, keepdims=True) > MIN_WORD_PATIENTS - 1e-3)


def _load_texts(dataset: EncodedDataset) -> np.ndarray:
    """Return (records,) the joined strings of all inputs that have hashed words."""
    columns = map(dataset.load_values, dataset.inputs.hashed_names)
    return np.array([" ".join(filter(None, texts)) for texts in zip(*columns, strict=True)], dtype=object)


def _iter_patient_counts(
    dataset: EncodedDataset, bucket_count: int
) -> Iterator[tuple[np.ndarray, list[np.ndarray], np.ndarray, np.ndarray]]:
    """Yield, for each patient with text: the rows, each row's buckets, the sorted distinct buckets and their counts."""
    texts = _load_texts(dataset)
    order = np.flatnonzero(texts != "")
    order = order[np.argsort(dataset.patients[order], kind="stable")]
    for rows in np.split(order, np.flatnonzero(np.diff(dataset.patients[order], prepend=-1)))[1:]:
        row_buckets = [compute_word_buckets(text, bucket_count) for text in texts[rows]]
        used_buckets = np.unique(np.concatenate(row_buckets))
        counts = np.zeros((len(used_buckets), len(dataset.study.labels)))
        for buckets, target in zip(row_buckets, dataset.targets[rows], strict=True):
            counts[np.searchsorted(used_buckets, np.unique(buckets)), target] += 1 / len(rows)
        yield rows, row_buckets, used_buckets, counts
