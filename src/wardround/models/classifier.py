"""The interface of a trained classifier, and the registry by which a stored one is loaded."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.errors import FileFormatError
from wardround.serialization import add_prefix, strip_prefix
from wardround.study import Study

type Tensors = dict[str, np.ndarray]

# A stored model names a kind, never a class. Modules are imported on demand, because only some need torch.
CLASSIFIER_KINDS = {
    "linear": "wardround.models.linear:LinearClassifier",
    "centred": "wardround.models.centred:CentredClassifier",
    "refined": "wardround.models.refined:RefinedClassifier",
    "standardized": "wardround.models.standardized:StandardizedClassifier",
    "blend": "wardround.models.blend:BlendedClassifier",
    "stacked": "wardround.models.stacked:StackedClassifier",
    "network": "wardround.models.neural.classifiers:NetworkClassifier",
    "vote": "wardround.models.neural.classifiers:VotingClassifier",
    "class-aware vote": "wardround.models.neural.classifiers:ClassAwareVotingClassifier",
}


class Classifier(ABC):
    """Maps records to probabilities, and serializes to JSON and tensors."""

    kind: ClassVar[str]

    @abstractmethod
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        """Return (records, labels) float64 probabilities. Each row sums to 1, unless the study is multi-label."""

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Return (records, labels) whether each label is predicted."""
        return select_top_label(probabilities)

    @abstractmethod
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        """Return the `config` and `tensors` for `deserialize`."""

    @classmethod
    @abstractmethod
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        """Rebuild a classifier from the result of `serialize`."""


def select_top_label(probabilities: np.ndarray) -> np.ndarray:
    """Return (records, labels) a mask that is True at each record's most probable label."""
    return np.eye(probabilities.shape[1], dtype=bool)[probabilities.argmax(axis=1)]


def deserialize_classifier(kind: str, study: Study, config: dict[str, Any], tensors: Tensors) -> Classifier:
    """Rebuild a classifier of `kind`, a key of `CLASSIFIER_KINDS`, from the result of its `serialize`."""
    if kind not in CLASSIFIER_KINDS:
        raise FileFormatError(f"The model's classifier kind {kind!r} needs a newer wardround. Upgrade wardround.")
    classifier_class: type[Classifier] = resolve_name(CLASSIFIER_KINDS[kind])
    return classifier_class.deserialize(study, config, tensors)


def serialize_components(
    components: Iterable[tuple[str, Classifier]], config: dict[str, Any], tensors: Tensors
) -> tuple[dict[str, Any], Tensors]:
    """Return a composite classifier's `config` and `tensors`, extended by each of its (name, classifier) components."""
    for name, component in components:
        component_config, component_tensors = component.serialize()
        config = config | {name: {"kind": component.kind, "config": component_config}}
        tensors = tensors | add_prefix(name, component_tensors)
    return config, tensors


def deserialize_component(name: str, study: Study, config: dict[str, Any], tensors: Tensors) -> Classifier:
    """Rebuild the component `name` from the result of `serialize_components`."""
    return deserialize_classifier(config[name]["kind"], study, config[name]["config"], strip_prefix(name, tensors))
