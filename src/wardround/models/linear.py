"""Linear heads on blocks of frozen features: the classifier of `closed-form` without noise."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self, override

import numpy as np

from wardround.encoders.blocks import BlockLayout, BlockWidths
from wardround.encoders.dataset import EncodedDataset
from wardround.models.classifier import Classifier, Tensors
from wardround.models.heads import AnyHeads, SoftmaxHeads, deserialize_heads
from wardround.models.leave_one_out import LeaveOneOutTransform
from wardround.study import Study, validate_config


@dataclass(frozen=True, eq=False)
class LinearClassifier(Classifier):
    """`leave_one_out` is None in a model of a format 1 study."""

    kind: ClassVar[str] = "linear"

    layout: BlockLayout
    heads: AnyHeads
    leave_one_out: LeaveOneOutTransform | None = None

    def compute_logits(self, dataset: EncodedDataset, *, required_only: bool = False) -> np.ndarray:
        """Score every record.

        Args:
            dataset: The records to score.
            required_only: Treat every optional input as absent.

        Returns:
            (records, labels) log-probabilities or, if multi-label, log-odds. They are float64 and finite.
        """
        logits = np.empty((len(dataset), len(self.layout.study.labels)))
        patterns = np.zeros(len(dataset), int) if required_only else dataset.get_presence_patterns()
        for index, rows in self.layout.iter_chunks(dataset):
            logits[index] = self.heads.compute_logits(rows, patterns[index], logits.shape[1])
        return logits

    @override
    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        return self.heads.compute_probabilities(self.compute_logits(dataset))

    @override
    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return self.heads.predict_labels(probabilities)

    def predict_leave_one_out(self, dataset: EncodedDataset, *, required_only: bool = False) -> np.ndarray | None:
        """Approximate the probabilities (records, labels) of training records, each with its patient left out.

        `required_only` is as in `compute_logits`. The result is None without `leave_one_out`.
        """
        if not (transform := self.leave_one_out):
            return None
        logits = np.empty(dataset.indicators.shape)
        patterns = np.zeros(len(dataset), int) if required_only else dataset.get_presence_patterns()
        for index, rows in self.layout.iter_chunks(dataset):
            if isinstance(self.heads, SoftmaxHeads):
                mapped = transform.map_rows(rows, dataset.targets[index])
                logits[index] = self.heads.compute_logits(mapped, patterns[index], len(dataset.study.labels))
                continue
            for label, heads in enumerate(self.heads.label_heads):
                mapped = transform.select_label(label).map_rows(rows, dataset.indicators[index, label].astype(int))
                logits[index, label] = np.diff(heads.compute_logits(mapped, patterns[index], 2))[:, 0]
        return self.heads.compute_probabilities(logits)

    @override
    def serialize(self) -> tuple[dict[str, Any], Tensors]:
        transform_tensors = self.leave_one_out.to_tensors() if self.leave_one_out else {}
        return self.layout.widths.model_dump(), self.heads.to_tensors() | transform_tensors

    @classmethod
    @override
    def deserialize(cls, study: Study, config: dict[str, Any], tensors: Tensors) -> Self:
        widths = validate_config(BlockWidths, config, "The model")
        transform = LeaveOneOutTransform.from_tensors(tensors)
        return cls(BlockLayout(study, widths), deserialize_heads(study, tensors), transform)
