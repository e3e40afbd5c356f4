"""Linear heads on projected, centred and normalized features: the classifier of `closed-form` at `private`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self, override

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.inputs import StudyInputs
from wardround.models.classifier import Classifier, Tensors
from wardround.models.heads import AnyHeads, deserialize_heads
from wardround.serialization import add_prefix, strip_prefix
from wardround.study import Study

MIN_PROJECTED_NORM = 0.02  # relative to the norm that a projection gives random features of the record's magnitude
MIN_CENTRED_NORM = 0.2
_PUBLIC_DATA_TENSOR = "public_data"  # stored: its presence marks a `PublicDataProjection`
_TOTALS_PREFIX = "noisy totals"  # stored


def l2_normalize(vectors: np.ndarray, min_norm: float | np.ndarray = 1e-9) -> np.ndarray:
    """Scale vectors along the last axis to norm 1. A vector with a norm under `min_norm` keeps a norm under 1."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), min_norm)


@dataclass(frozen=True, eq=False)
class Projection:
    """The coordinates of one input that all sites share: `projection` (features, width), `origin`, `centre` (width,).

    For any values of these, an output row has a norm of at most 1. The privacy guarantee depends on nothing else here.
    """

    projection: np.ndarray
    origin: np.ndarray
    centre: np.ndarray

    @property
    def width(self) -> int:
        return len(self.origin)

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return the centred float64 rows (records, width) of `features` (records, features)."""
        return self.remove_centre(self.compute_directions(features))

    def compute_directions(self, features: np.ndarray) -> np.ndarray:
        """Return the projected unit vectors (records, width) of `features`, before centring."""
        return l2_normalize(features.astype(np.float64) @ self.projection - self.origin)

    def remove_centre(self, directions: np.ndarray) -> np.ndarray:
        """Remove the component along `centre` from `directions` (records, width), and normalize again."""
        return l2_normalize(directions - np.outer(directions @ self.centre, self.centre))

    def to_tensors(self) -> Tensors:
        return {"projection": self.projection, "origin": self.origin, "centre": self.centre}

    @staticmethod
    def from_tensors(tensors: Tensors) -> "Projection":
        projection_class = PublicDataProjection if _PUBLIC_DATA_TENSOR in tensors else Projection
        return projection_class(tensors["projection"], tensors["origin"], tensors["centre"])


class PublicDataProjection(Projection):
    """A projection from a study's `public_data`, which the study's author may have chosen freely.

    It could map known records to almost zero. Normalizing those would amplify rounding errors, which depend on the
    other records in a batch, so one patient would change other patients' rows. Both divisors therefore have a floor.
    """

    @cached_property
    def _frobenius_norm(self) -> float:
        return float(np.linalg.norm(self.projection.astype(np.float64)))

    @override
    def compute_directions(self, features: np.ndarray) -> np.ndarray:
        features = features.astype(np.float64)
        expected_norm = self._frobenius_norm * np.sqrt(np.mean(features**2, axis=-1, keepdims=True))
        return l2_normalize(features @ self.projection - self.origin, MIN_PROJECTED_NORM * expected_norm + 1e-9)

    @override
    def remove_centre(self, directions: np.ndarray) -> np.ndarray:
        if not self.centre.any():
            return directions
        return l2_normalize(directions - np.outer(directions @ self.centre, self.centre), MIN_CENTRED_NORM)

    @override
    def to_tensors(self) -> Tensors:
        return super().to_tensors() | {_PUBLIC_DATA_TENSOR: np.ones(1, np.uint8)}


type Projections = Mapping[str, Projection]  # by input name, in the order of `StudyInputs`


def project_inputs(projections: Projections, dataset: EncodedDataset) -> dict[str, np.ndarray]:
    """Return each input's rows (records, width), with zeros where a record lacks the input."""
    rows = {name: projection.transform(dataset.get_features(name)) for name, projection in projections.items()}
    for name, input_rows in rows.items():
        input_rows[~dataset.get_presence(name)] = 0
    return rows


def concatenate_inputs(rows: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return (records, total width) from the result of `project_inputs`."""
    return np.hstack(list(rows.values()))


def serialize_projections(projections: Projections) -> Tensors:
    tensors: Tensors = {}
    for name, projection in projections.items():
        tensors |= add_prefix(name, projection.to_tensors())
    return tensors


def deserialize_projections(study: Study, tensors: Tensors) -> Projections:
    return {name: Projection.from_tensors(strip_prefix(name, tensors)) for name in StudyInputs(study).encoders}


@dataclass(frozen=True, eq=False)
class CentredClassifier(Classifier):
    """The heads read the concatenated rows of all inputs.

    `optimism` (patterns, labels) is the mean amount that a training record adds to the logit of its own label.
    `totals` are the noisy statistics that the heads were fitted to, or empty in a model of a format 1 study. They are
    the output of the Gaussian mechanism, so they cost no further budget.
    """

    kind: ClassVar[str] = "centred"

    study: Study
    projections: Projections
    heads: AnyHeads
    optimism: np.ndarray
    totals: Tensors = field(default_factory=dict)

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        return self.heads.compute_probabilities(self._compute_logits(dataset))

    @override
    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return self.heads.predict_labels(probabilities)

    def predict_leave_one_out(self, dataset: EncodedDataset) -> np.ndarray:
        """Approximate the probabilities (records, labels) of training records, each with its patient left out."""
        optimism = dataset.indicators * self.optimism[dataset.get_presence_patterns()]
        return self.heads.compute_probabilities(self._compute_logits(dataset) - optimism)

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        tensors = serialize_projections(self.projections) | self.heads.to_tensors() | {"optimism": self.optimism}
        return {}, tensors | add_prefix(_TOTALS_PREFIX, self.totals)

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        projections = deserialize_projections(study, tensors)
        totals = strip_prefix(_TOTALS_PREFIX, tensors)
        return cls(study, projections, deserialize_heads(study, tensors), tensors["optimism"], totals)

    def _compute_logits(self, dataset: EncodedDataset) -> np.ndarray:
        logits = np.empty((len(dataset), len(self.study.labels)))
        for index, chunk in dataset.iter_chunks():
            rows = concatenate_inputs(project_inputs(self.projections, chunk))
            logits[index] = self.heads.compute_logits(rows, chunk.get_presence_patterns(), logits.shape[1])
        return logits
