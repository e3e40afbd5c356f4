"""Linear heads on frozen features: one for every record, and one for each presence pattern that adds an input."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import scipy

from wardround.encoders.inputs import StudyInputs
from wardround.models.classifier import Tensors, select_top_label
from wardround.study import Study

# The logit of a label without training records. Its probability is exactly 0, and arithmetic on it stays finite.
UNSEEN_LABEL_LOGIT = -1e4

_STORED_HEAD_NAMES = {0: "plain", 1: "noted"}  # by presence pattern


@dataclass(frozen=True, eq=False)
class Head:
    """A softmax over the study's labels at the indices `labels` (seen,). `weights`: (width, seen). `bias`: (seen,)."""

    labels: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    def compute_log_probabilities(self, rows: np.ndarray) -> np.ndarray:
        """Return (records, seen) log-probabilities for `rows` (records, width)."""
        return scipy.special.log_softmax(rows @ self.weights + self.bias, axis=1)


def plan_heads(
    labels: np.ndarray, source_labels: Mapping[str, np.ndarray], bits: Mapping[str, int], pattern_count: int
) -> Iterator[tuple[int, list[str], np.ndarray]]:
    """Choose the heads of a `SoftmaxHeads`.

    Args:
        labels: The sorted indices of the labels that the model scores.
        source_labels: For each block or input, the sorted indices of the labels that it can score.
        bits: Each source's bit in a presence pattern.
        pattern_count: The number of presence patterns.

    Yields:
        Each pattern that gets a head, the sources that the head reads, and the labels that all of them can score.
    """
    for pattern in range(pattern_count):
        names = [name for name, known in source_labels.items() if len(known) and not bits[name] & ~pattern]
        head_labels = reduce(np.intersect1d, (source_labels[name] for name in names), labels)
        reads_last_input = max((bits[name] for name in names), default=0).bit_length() == pattern.bit_length()
        if reads_last_input and len(head_labels):
            yield pattern, names, head_labels


@dataclass(frozen=True, eq=False)
class SoftmaxHeads:
    """The heads of a single-label study, by presence pattern.

    The head of pattern 0 reads the required inputs and scores every record. A record's optional inputs are then added
    one at a time. The head of each resulting pattern only redistributes probability among the labels that were trained
    with those inputs, so the presence of an input is not evidence by itself.
    """

    by_pattern: Mapping[int, Head]

    def compute_logits(self, rows: np.ndarray, patterns: np.ndarray, label_count: int) -> np.ndarray:
        """Return (records, labels) log-probabilities for `rows` (records, width) with `patterns` (records,)."""
        logits, base = np.full((len(rows), label_count), UNSEEN_LABEL_LOGIT), self.by_pattern[0]
        logits[:, base.labels] = np.maximum(base.compute_log_probabilities(rows), UNSEEN_LABEL_LOGIT / 2)
        for pattern in sorted(self.by_pattern)[1:]:
            head, applies = self.by_pattern[pattern], patterns % (1 << pattern.bit_length()) == pattern
            cells = np.ix_(applies, head.labels)
            log_mass = scipy.special.logsumexp(logits[cells], axis=1, keepdims=True)
            logits[cells] = np.maximum(log_mass + head.compute_log_probabilities(rows[applies]), UNSEEN_LABEL_LOGIT / 2)
        return logits

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(logits, axis=1)

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return select_top_label(probabilities)

    def to_tensors(self, prefix: str = "") -> Tensors:
        tensors: Tensors = {}
        for pattern, head in self.by_pattern.items():
            tensors.update(zip(_get_tensor_names(prefix, pattern), (head.labels, head.weights, head.bias), strict=True))
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Tensors, prefix: str, pattern_count: int) -> Self:
        names = {pattern: _get_tensor_names(prefix, pattern) for pattern in range(pattern_count)}
        return cls({key: Head(*(tensors[name] for name in names[key])) for key in names if names[key][0] in tensors})


def _get_tensor_names(prefix: str, pattern: int) -> list[str]:
    head_name = _STORED_HEAD_NAMES.get(pattern, f"pattern{pattern}")
    return [f"{prefix}{head_name}.{suffix}" for suffix in ("labels", "weights", "bias")]


@dataclass(frozen=True, eq=False)
class OneVsRestHeads:
    """The heads of a multi-label study: (absent, present) for each label, which is predicted above its threshold."""

    label_heads: tuple[SoftmaxHeads, ...]
    thresholds: np.ndarray

    def compute_logits(self, rows: np.ndarray, patterns: np.ndarray, label_count: int) -> np.ndarray:
        """Return (records, labels) log-odds for `rows` (records, width) with `patterns` (records,)."""
        return np.hstack([np.diff(heads.compute_logits(rows, patterns, 2)) for heads in self.label_heads])

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.expit(logits)

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities > self.thresholds

    def to_tensors(self, prefix: str = "") -> Tensors:
        tensors = {f"{prefix}thresholds": self.thresholds}
        for label, heads in enumerate(self.label_heads):
            tensors |= heads.to_tensors(f"{prefix}{label}.")
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Tensors, prefix: str, pattern_count: int) -> Self:
        thresholds = tensors[f"{prefix}thresholds"]
        prefixes = (f"{prefix}{label}." for label in range(len(thresholds)))
        return cls(tuple(SoftmaxHeads.from_tensors(tensors, name, pattern_count) for name in prefixes), thresholds)


type AnyHeads = SoftmaxHeads | OneVsRestHeads


def compute_thresholds(prevalence: np.ndarray, exponent: float) -> np.ndarray:
    """Return thresholds whose log-odds are `exponent` times those of `prevalence`: 0.5 would miss every rare label."""
    present, absent = prevalence**exponent, (1 - prevalence) ** exponent
    return np.minimum(present / (present + absent), 0.99)


def deserialize_heads(study: Study, tensors: Tensors, prefix: str = "") -> AnyHeads:
    """Read the heads that `to_tensors(prefix)` wrote."""
    heads_class = OneVsRestHeads if study.multi_label else SoftmaxHeads
    return heads_class.from_tensors(tensors, prefix, StudyInputs(study).pattern_count)
