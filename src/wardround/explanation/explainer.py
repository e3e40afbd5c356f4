"""Assemble the explanation of one record, as arrays and plain values."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from wardround.data.images import load_image
from wardround.data.records import Records
from wardround.encoders.dataset import EncodedDataset
from wardround.evaluation.modality_ablation import ablate_text
from wardround.explanation.heat_maps import HeatMapGenerator
from wardround.explanation.perturbation import PerturbationScorer
from wardround.explanation.similar_cases import SimilarCaseIndex
from wardround.explanation.word_attribution import compute_word_weights
from wardround.models.model import Model

MAX_DEFAULT_LABELS = 4  # how many labels of a multi-label prediction are explained by default
DISPLAY_IMAGE_SIZE = 384


@dataclass(frozen=True, eq=False)
class DisplayRecord:
    """A record as it is displayed. `image` is (size, size, 3) uint8, after orientation and resizing."""

    row: int
    patient: str | None
    file: str | None
    label: str | None
    note: str
    image: np.ndarray | None

    @classmethod
    def from_record(cls, record: Records, size: int) -> Self:
        """Load the first of `record`, with its image at `size` pixels."""
        source = None if record.images is None else record.images[0]
        return cls(
            row=int(record.rows[0]),
            patient=record.get_display_ids()[0] if record.has_patient_ids else None,
            file=source.name if isinstance(source, Path) else None,
            label=None if record.labels is None else record.labels[0] or None,
            note=record.notes[0],
            image=None if source is None else load_image(source, size),
        )


@dataclass(frozen=True, eq=False)
class Explanation:
    """One record's prediction, and what it depends on. Weights are in log-odds, positive in favor of the label.

    Attributes:
        record: The record. Its note is the text that the model read.
        possible: The label set, if the model is calibrated.
        unfamiliar: Whether the image is out of distribution, if the model is calibrated.
        without_note: The probabilities without the text, if the record has both an image and text.
        explained: The labels that `heat` and `words` have an entry for.
        heat: (size, size) float32 heat maps at the study's image size.
        words: (word, weight) pairs, by decreasing absolute weight.
        similar: (past case, similarity) pairs, nearest first.
    """

    record: DisplayRecord
    probabilities: dict[str, float]
    predicted: tuple[str, ...]
    possible: tuple[str, ...] | None
    unfamiliar: bool | None
    without_note: dict[str, float] | None
    explained: tuple[str, ...]
    heat: dict[str, np.ndarray]
    words: dict[str, list[tuple[str, float]]]
    similar: list[tuple[DisplayRecord, float]]


class Explainer:
    """Explains a model's predictions at one site.

    Args:
        model: The trained model.
        baseline: The records whose images give the heat maps' baseline.
        past_cases: Labelled records to search for similar cases.
        similar_count: The number of similar cases per record.
    """

    def __init__(
        self, model: Model, baseline: EncodedDataset, past_cases: EncodedDataset | None, similar_count: int
    ) -> None:
        self._model, self._similar_count = model, similar_count
        images, spec = baseline.raw_records.images, model.study.image
        self._heat_maps = HeatMapGenerator(images, spec) if spec and images is not None else None
        self._index = SimilarCaseIndex(past_cases) if past_cases and similar_count else None

    def explain(self, raw_record: Records, labels: Sequence[int] = ()) -> Explanation:
        """Explain one record, for the label indices `labels` or else for its predicted labels."""
        model, record = self._model, EncodedDataset(raw_record, self._model.study)
        predictions, scorer = model.compute_predictions(record), PerturbationScorer(model.classifier, record)
        ranking = np.argsort(-predictions.probabilities[0], kind="stable")
        predicted = ranking[predictions.predicted[0][ranking]].tolist()
        labels = labels or predicted[:MAX_DEFAULT_LABELS] or [ranking[0]]
        heat = self._heat_maps.compute_maps(scorer) if self._heat_maps else None
        weights = compute_word_weights(scorer, labels) if model.study.text and scorer.note else {}
        without_note = None
        if weights and heat is not None:
            ablated_model, ablated_record = ablate_text(model, record)
            without_note = self._key_by_label(ablated_model.compute_probabilities(ablated_record)[0])
        return Explanation(
            record=DisplayRecord.from_record(record.prepare_records(), DISPLAY_IMAGE_SIZE),
            probabilities=self._key_by_label(predictions.probabilities[0]),
            predicted=tuple(model.classes_[predicted]),
            possible=None if predictions.sets is None else tuple(model.classes_[predictions.sets[0]]),
            unfamiliar=None if predictions.unfamiliar is None else bool(predictions.unfamiliar[0]),
            without_note=without_note,
            explained=tuple(model.classes_[list(labels)]),
            heat={} if heat is None else {model.labels[label]: heat[label] for label in labels},
            words={model.labels[label]: _rank_words(weights, label) for label in labels if weights},
            similar=self._find_similar_cases(record),
        )

    def _key_by_label(self, probabilities: np.ndarray) -> dict[str, float]:
        return dict(zip(self._model.labels, probabilities.tolist(), strict=True))

    def _find_similar_cases(self, record: EncodedDataset) -> list[tuple[DisplayRecord, float]]:
        if not self._index:
            return []
        cases = self._index.cases.raw_records
        return [
            (DisplayRecord.from_record(cases.take(np.array([index])), DISPLAY_IMAGE_SIZE // 2), similarity)
            for index, similarity in self._index.find_nearest(record, self._similar_count)
        ]


def _rank_words(weights: dict[str, np.ndarray], label: int) -> list[tuple[str, float]]:
    return sorted(((word, float(weights[word][label])) for word in weights), key=lambda pair: -abs(pair[1]))
