"""Score perturbed copies of one record. Their features are never written to the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wardround.data.values import to_object_array
from wardround.encoders.dataset import EncodedDataset, EncodeFunction
from wardround.encoders.pooling_config import PoolingConfig
from wardround.encoders.protocol import Encoder
from wardround.encoders.text import TextEncoder
from wardround.evaluation.modality_ablation import disable_text_preprocessing
from wardround.models.classifier import Classifier

MIN_PROBABILITY = 1e-300


def compute_log_odds(probabilities: np.ndarray, multi_label: bool) -> np.ndarray:
    """Return (records, labels) log-odds, which unlike probabilities do not saturate for a confident model."""
    complement = 1 - probabilities if multi_label else probabilities @ (1 - np.eye(probabilities.shape[1]))
    return np.log(np.maximum(probabilities, MIN_PROBABILITY)) - np.log(np.maximum(complement, MIN_PROBABILITY))


@dataclass(frozen=True, eq=False)
class PerturbationScorer:
    """`record` is a dataset of one record. Each `score_` method returns the (variants, labels) log-odds."""

    classifier: Classifier
    record: EncodedDataset

    @property
    def note(self) -> str:
        """The text that the model reads: the masked note, or the generated report."""
        return self.record.prepare_records().notes[0]

    def score_notes(self, notes: Sequence[str]) -> np.ndarray:
        """Score the record with each of `notes` in place of its own."""

        def encode(encoder: Encoder, values: np.ndarray, pooling: Any) -> np.ndarray:
            if not isinstance(encoder, TextEncoder):
                return self._repeat_features(encoder, values, pooling)
            features = np.zeros((len(values), encoder.get_feature_width(pooling)), np.float32)
            if (is_present := encoder.get_presence(values)).any():
                features[is_present] = encoder.encode_uncached(list(values[is_present]), pooling)
            return features

        return self._score_variants(len(notes), encode, notes=to_object_array(notes))

    def score_image_features(self, count: int, compute_features: Callable[[PoolingConfig], np.ndarray]) -> np.ndarray:
        """Score the record with each row of the (count, width) image features that `compute_features` returns."""

        def encode(encoder: Encoder, values: np.ndarray, pooling: Any) -> np.ndarray:
            if encoder.name == "image":
                return compute_features(pooling)
            return self._repeat_features(encoder, values, pooling)

        return self._score_variants(count, encode)

    def score_images(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Score the record with each of `images`. The classifier must read pixels, not frozen features."""
        return self._score_variants(len(images), self._repeat_features, images=to_object_array(images))

    def uses_frozen_image_features(self) -> bool:
        """Return whether the classifier reads the frozen image encoder's features, and not pixels."""
        requested = []

        def record_request(pooling: PoolingConfig) -> np.ndarray:
            requested.append(pooling)
            return self.record.get_features("image", pooling)

        self.score_image_features(1, record_request)
        return bool(requested)

    def _repeat_features(self, encoder: Encoder, values: np.ndarray, pooling: PoolingConfig | None) -> np.ndarray:
        return self.record.get_features(encoder.name, pooling).repeat(len(values), axis=0)

    def _score_variants(self, count: int, encode: EncodeFunction, **changes: Any) -> np.ndarray:
        study = disable_text_preprocessing(self.record.study)
        variants = replace(self.record.prepare_records().take(np.zeros(count, int)), **changes)
        probabilities = self.classifier.predict_probabilities(EncodedDataset(variants, study, encode))
        return compute_log_odds(probabilities, study.multi_label)
