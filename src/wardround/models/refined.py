"""A base classifier, corrected by a small residual head that is linear in its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, override

import numpy as np
from scipy.special import softmax

from wardround.encoders.dataset import EncodedDataset
from wardround.models.blend import compute_clipped_log
from wardround.models.classifier import Classifier, Tensors, deserialize_classifier
from wardround.models.heads import UNSEEN_LABEL_LOGIT
from wardround.models.linear import LinearClassifier
from wardround.models.word_attention import compute_votes
from wardround.serialization import add_prefix, strip_prefix
from wardround.study import Study

MAX_CHUNK_ENTRIES = 2**22
_BASE_PREFIX = "start"  # stored
_SEEN_LABELS_NAME = "noted"  # stored


@dataclass(frozen=True, eq=False)
class BasePredictions:
    """The inputs of the residual head.

    Attributes:
        probabilities: (records, labels) from the base classifier.
        required_probabilities: (records, labels) from the base classifier without the optional inputs.
        votes: (records, labels, attention heads) from attention over words. The last axis may be empty.
    """

    probabilities: np.ndarray
    required_probabilities: np.ndarray
    votes: np.ndarray

    @classmethod
    def compute(cls, base: Classifier, dataset: EncodedDataset, evidence: np.ndarray | None = None) -> Self:
        """Run `base` on `dataset`. With the word `evidence` (buckets, labels), also compute the attention votes."""
        probabilities = required = base.predict_probabilities(dataset)
        # Stored `private` heads were trained with both sets of probabilities equal, so only a linear base runs twice.
        if isinstance(base, LinearClassifier) and dataset.get_presence_patterns().any():
            required = base.heads.compute_probabilities(base.compute_logits(dataset, required_only=True))
        votes = np.zeros((*probabilities.shape, 0)) if evidence is None else compute_votes(evidence, dataset)
        return cls(probabilities, required, votes)

    @staticmethod
    def count_terms(label_count: int, head_count: int) -> int:
        """Return the number of terms, and so of weights, for `head_count` attention heads."""
        return 4 + head_count + head_count * (head_count + 1) // 2 + 3 * label_count

    def iter_terms(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield record ranges and their terms (records, labels, terms). The residual logits are `terms @ weights`."""
        record_count, label_count, head_count = self.votes.shape
        size = max(1, MAX_CHUNK_ENTRIES // (label_count * self.count_terms(label_count, head_count)))
        for start in range(0, record_count, size):
            rows = slice(start, start + size)
            yield rows, _compute_terms(self.probabilities[rows], self.required_probabilities[rows], self.votes[rows])


def _compute_terms(probabilities: np.ndarray, required: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """The constant factors put all terms on a similar scale, so that one ridge penalty suits them."""
    logits = _compute_centred_log(probabilities) / 4
    optional_logits = logits - _compute_centred_log(required) / 4
    first, second = np.triu_indices(votes.shape[2])
    vote_products = votes[..., first] * votes[..., second]
    # All labels share these weights, so a label that is rare, or occurs at one site, benefits from the others.
    shared = [np.stack([logits, 2 * optional_logits, probabilities, required], axis=2), 2 * votes, 3 * vote_products]
    identity = np.eye(probabilities.shape[1])
    per_label = [identity * term[..., None] for term in (np.ones_like(logits), logits / 2, optional_logits / 2)]
    return np.concatenate(shared + per_label, axis=2)


def _compute_centred_log(probabilities: np.ndarray) -> np.ndarray:
    logits = compute_clipped_log(probabilities)
    return logits - logits.mean(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class RefinedClassifier(Classifier):
    """Adds residual logits to the log-probabilities of `base`.

    Attributes:
        weights: (terms,) the weights of the head. With zeros, this classifier equals `base`.
        seen_labels: (patterns - 1, labels) whether each label had training records with each presence pattern from 1
            on. As in `base`, an optional input only redistributes probability among those labels. A row without any
            label sets no restriction.
        evidence: (buckets, labels) word evidence, if the head reads words.
    """

    kind: ClassVar[str] = "refined"

    base: Classifier
    weights: np.ndarray
    seen_labels: np.ndarray
    evidence: np.ndarray | None = None

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        if not self.weights.any():
            return self.base.predict_probabilities(dataset)
        predictions = BasePredictions.compute(self.base, dataset, self.evidence)
        base, patterns = predictions.probabilities, dataset.get_presence_patterns()
        # Probabilities are clipped as in training, but a label without training records keeps probability 0.
        logits = np.where(base > 0, compute_clipped_log(base), UNSEEN_LABEL_LOGIT)
        for rows, terms in predictions.iter_terms():
            logits[rows] += terms @ self.weights
        probabilities = softmax(logits, axis=1)
        for pattern, is_seen in enumerate(self.seen_labels, start=1):
            if is_seen.any():
                has_pattern = patterns == pattern
                cells = np.ix_(has_pattern, is_seen)
                probabilities[has_pattern] = base[has_pattern]
                probabilities[cells] = base[cells].sum(axis=1, keepdims=True) * softmax(logits[cells], axis=1)
        return probabilities

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        config, base_tensors = self.base.serialize()
        tensors = add_prefix(_BASE_PREFIX, base_tensors)
        tensors |= {"weights": self.weights, _SEEN_LABELS_NAME: self.seen_labels.ravel()}
        if self.evidence is not None:
            tensors["evidence"] = self.evidence
        return {"kind": self.base.kind, "config": config}, tensors

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        base = deserialize_classifier(config["kind"], study, config["config"], strip_prefix(_BASE_PREFIX, tensors))
        seen_labels = tensors[_SEEN_LABELS_NAME].reshape(-1, len(study.labels))
        return cls(base, tensors["weights"], seen_labels, tensors.get("evidence"))
