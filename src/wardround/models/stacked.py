"""A site's own model: a weighted sum of the evidence of its local classifier and of the study's.

The local classifier has no noise, so the result must stay at the site.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, override

import numpy as np
from scipy.special import log_softmax, softmax

from wardround.encoders.dataset import EncodedDataset
from wardround.models.blend import MIN_PROBABILITY
from wardround.models.classifier import (
    Classifier,
    Tensors,
    deserialize_component,
    select_top_label,
    serialize_components,
)
from wardround.study import Study

MIN_EVIDENCE = float(np.log(MIN_PROBABILITY))
_STORED_COMPONENT_NAMES = ("shared", "own", "others", "combined")
_STORED_TENSOR_NAMES = ("log_prior", "reliability", "shift", "weights", "bias")


def split_tasks(probabilities: np.ndarray, multi_label: bool) -> np.ndarray:
    """Reshape (records, labels) to (records, tasks, classes): one task or, if multi-label, a binary task per label."""
    return np.stack([1 - probabilities, probabilities], axis=2) if multi_label else probabilities[:, None]


def compute_log_probabilities(probabilities: np.ndarray, multi_label: bool) -> np.ndarray:
    """Return the finite logarithm of `split_tasks`."""
    return np.log(np.maximum(split_tasks(probabilities, multi_label), np.finfo(float).tiny))


@dataclass(frozen=True, eq=False)
class Stack:
    """The logits are `log_prior` + `compute_terms` @ `weights` + `bias`. Arrays are (tasks, classes) by default.

    Attributes:
        log_prior: The site's smoothed label distribution.
        reliability: From 0 to 1, how well the site's own records cover each class.
        shift: (sources, tasks, classes) moves each federated source's log-probabilities to the site's distribution.
        weights: (sources + 2,) the non-negative weights of the terms.
    """

    multi_label: bool
    log_prior: np.ndarray
    reliability: np.ndarray
    shift: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    def compute_terms(self, local: np.ndarray, federated: Sequence[np.ndarray]) -> np.ndarray:
        """Return (records, tasks, classes, sources + 2) evidence from classifiers' probabilities (records, labels).

        Evidence is log p(class | record) − log p(class). The terms are the local and each federated source's evidence
        for the classes that the site covers, then the last source's evidence for those that it does not.
        """
        reliability = self.reliability * (split_tasks(local, self.multi_label) > 0)
        logits = [compute_log_probabilities(local, self.multi_label)] + [
            log_softmax(compute_log_probabilities(source, self.multi_label) + shift, axis=2)
            for source, shift in zip(federated, self.shift, strict=True)
        ]
        evidence = np.maximum(np.array(logits) - self.log_prior, MIN_EVIDENCE)
        return np.stack([*(reliability * evidence), (1 - reliability) * evidence[-1]], axis=3)

    def combine_probabilities(self, local: np.ndarray, federated: Sequence[np.ndarray]) -> np.ndarray:
        """Return the stacked probabilities. All arrays are (records, labels)."""
        logits = self.log_prior + self.compute_terms(local, federated) @ self.weights + self.bias
        probabilities = softmax(logits, axis=2)
        return probabilities[:, :, 1] if self.multi_label else probabilities[:, 0]


@dataclass(frozen=True, eq=False)
class StackedClassifier(Classifier):
    """The result of `adapt`.

    Attributes:
        shared: The study's classifier, unchanged.
        local: The closed form of the site's records alone.
        refits: If the study's noisy totals were used: the fit to the other sites' part of them, and the fit to that
            part and the site's exact sums. They replace `shared` as the federated sources.
        thresholds: (labels,) if multi-label, the probability above which each label is predicted.
    """

    kind: ClassVar[str] = "stacked"

    shared: Classifier
    local: Classifier
    refits: tuple[Classifier, ...]
    stack: Stack
    thresholds: np.ndarray | None = None

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        federated = [source.predict_probabilities(dataset) for source in self.refits or [self.shared]]
        return self.stack.combine_probabilities(self.local.predict_probabilities(dataset), federated)

    @override
    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return select_top_label(probabilities) if self.thresholds is None else probabilities > self.thresholds

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        stack = self.stack
        arrays = stack.log_prior, stack.reliability, stack.shift, stack.weights, stack.bias
        tensors = dict(zip(_STORED_TENSOR_NAMES, arrays, strict=True))
        if self.thresholds is not None:
            tensors["thresholds"] = self.thresholds
        return serialize_components(
            zip(_STORED_COMPONENT_NAMES, (self.shared, self.local, *self.refits), strict=False), {}, tensors
        )

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        shared, local, *refits = (
            deserialize_component(name, study, config, tensors) for name in _STORED_COMPONENT_NAMES if name in config
        )
        stack = Stack(study.multi_label, *(tensors[name] for name in _STORED_TENSOR_NAMES))
        return cls(shared, local, tuple(refits), stack, tensors.get("thresholds"))
