"""The base class of the back ends that run a pinned, pretrained model: their feature cache, probe and validation.

Torch is imported only on a cache miss.
"""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, override

import numpy as np

from wardround.data.digests import prefetch_digests
from wardround.data.images import compute_content_digest
from wardround.encoders.cache import get_or_compute, open_feature_cache
from wardround.encoders.pooling_config import PoolingConfig
from wardround.encoders.protocol import Encoder
from wardround.encoders.registry import build_encoder, build_encoders
from wardround.encoders.weights import compute_weights_digest
from wardround.errors import EncoderError
from wardround.progress import track_progress
from wardround.study import EncoderSpec, Privacy, Study

if TYPE_CHECKING:
    from wardround.encoders.device import DeviceConfig

PROBE_TOLERANCE = 0.04  # relative L2 distance; allows for bfloat16 against float32
PROBE_KEY = b"probe"  # stored: the probe's key in the feature cache
BATCHED_PREFIX = b"batched:"  # stored: marks features whose rounding may depend on the rest of their batch
CACHE_DTYPE = "<f4"  # stored

# Batches of (indices into the values, their features (batch, width)), in any order.
type FeatureBatches = Iterator[tuple[Sequence[int], np.ndarray]]


class PretrainedEncoder(Encoder):
    """An encoder whose features are pooled hidden states. A `pooling` of None means `private_pooling`.

    Attributes:
        spec: The model's name and pinned digest.
        default_weights: The digest of the default model for this kind of input.
        progress_label: The description of the progress bar.
        input_size: The side length that values are resized to, if any. Stored: part of the cache key.
        is_private: Whether the study's level is `private`. Its bound requires features that depend on one record alone.
    """

    spec: EncoderSpec
    exact_pooling: PoolingConfig
    private_pooling: PoolingConfig
    default_weights: str
    progress_label: str
    is_private: bool
    input_size: int | None = None

    @abstractmethod
    def run_model(
        self, values: Sequence[Any], pooling: PoolingConfig, device_config: "DeviceConfig | None" = None
    ) -> FeatureBatches:
        """Encode `values`, none of which is absent, on `device_config` or else on the default device."""

    @abstractmethod
    def create_probe(self) -> Any:
        """Return the fixed value whose features the sites compare. Stored: it never changes."""

    @abstractmethod
    def create_validation_values(self) -> Sequence[Any]:
        """Return two different values that cover the model's edge cases."""

    @abstractmethod
    def create_samples(self, count: int) -> list[Any]:
        """Return `count` realistic synthetic values, for timing."""

    def read_native_settings(self) -> dict[str, Any]:
        """Return the spec fields that a new study takes from the model's files. By default, none."""
        return {}

    def has_default_weights(self) -> bool:
        """Return whether the model's files are exactly those of the default model, under any name."""
        return compute_weights_digest(self.spec) == self.default_weights

    @override
    def get_feature_width(self, pooling: PoolingConfig | None) -> int:
        return len(self.encode_probe(pooling))

    @override
    def encode(self, values: np.ndarray, pooling: PoolingConfig | None) -> np.ndarray:
        rows_by_key = self._group_rows(values)
        features = np.zeros((len(values), self.get_feature_width(pooling)), np.float32)
        for key, vector in self._iter_features({key: values[rows[0]] for key, rows in rows_by_key.items()}, pooling):
            features[rows_by_key[key]] = vector
        return features

    @override
    def fill_cache(self, values: np.ndarray, pooling: PoolingConfig | None) -> None:
        for _ in self._iter_features({key: values[rows[0]] for key, rows in self._group_rows(values).items()}, pooling):
            pass

    def encode_uncached(
        self, values: Sequence[Any], pooling: PoolingConfig, device_config: "DeviceConfig | None" = None
    ) -> np.ndarray:
        """Compute features without reading or writing the cache.

        Args:
            values: At least one value, none of which is absent.
            pooling: The hidden states to pool.
            device_config: The device and precision. By default, those of `get_device_config`.

        Returns:
            (len(values), width) float32.
        """
        indices, vectors = zip(*self.run_model(values, pooling, device_config), strict=True)
        return np.concatenate(vectors)[np.argsort(np.concatenate(indices))]

    def encode_probe(self, pooling: PoolingConfig | None = None) -> np.ndarray:
        """Return the probe's features, (width,).

        They leave the site, so the probe is never batched with records: rounding could leak the rest of its batch.
        """
        [(_, vector)] = self._iter_features({PROBE_KEY: self.create_probe()}, pooling)
        return vector

    def validate(self) -> None:
        """Run the model once with transformers, or raise `EncoderError`. A success is cached.

        The default models are skipped: the test suite validates exactly those files, and importing torch takes seconds.
        """
        if not self.has_default_weights():
            get_or_compute("validations", self._build_cache_key(version("transformers")), self._run_validation)

    def _run_validation(self) -> str:
        from wardround.encoders.device import get_device_config

        device_config = replace(get_device_config(), force_transformers=True)
        first, second = self.encode_uncached(self.create_validation_values(), self.private_pooling, device_config)
        if not np.isfinite([first, second]).all() or np.array_equal(first, second):
            raise EncoderError(
                f"The encoder {self.spec.encoder!r} gives non-finite or identical features for two different inputs. "
                "Download its files again, set WARDROUND_PRECISION=float32, or choose another encoder."
            )
        return "passed"

    def _build_cache_key(self, suffix: object) -> list[object]:
        """Return the settings that features depend on, followed by `suffix`. The order is stored."""
        return [compute_weights_digest(self.spec), self.spec.feature_version, self.input_size, suffix]

    def _group_rows(self, values: np.ndarray) -> dict[bytes, list[int]]:
        """Map the content key of each distinct present value to its row indices."""
        prefetch_digests(value for value in values if isinstance(value, Path))
        rows_by_key: dict[bytes, list[int]] = {}
        for row in np.flatnonzero(self.get_presence(values)).tolist():
            rows_by_key.setdefault(compute_content_key(values[row]), []).append(row)
        return rows_by_key

    def _iter_features(
        self, values_by_key: dict[bytes, Any], pooling: PoolingConfig | None
    ) -> Iterator[tuple[bytes, np.ndarray]]:
        """Yield (key, features), cache hits first. Each batch is committed, so an interrupted run loses at most one."""
        pooling = pooling or self.private_pooling
        with open_feature_cache(self._build_cache_key(pooling.serialize())) as cache:
            missing_keys = []
            for key in values_by_key:
                if (data := cache.get(key) or (None if self.is_private else cache.get(BATCHED_PREFIX + key))) is None:
                    missing_keys.append(key)
                else:
                    yield key, np.frombuffer(data, CACHE_DTYPE)
            if not missing_keys:
                return
            from wardround.encoders.device import get_device_config

            values = [values_by_key[key] for key in missing_keys]
            device_config = replace(get_device_config(), unbatched=self.is_private)
            is_optimized = device_config.device.type == "cpu" and self.has_default_weights()
            prefix = b"" if self.is_private or is_optimized or len(values) == 1 else BATCHED_PREFIX
            with track_progress(self.progress_label, len(values)) as advance:
                for indices, vectors in self.run_model(values, pooling, device_config):
                    if not np.isfinite(vectors).all():
                        raise EncoderError(
                            f"The encoder {self.spec.encoder!r} gives non-finite features. "
                            "Set WARDROUND_PRECISION=float32, or choose another encoder."
                        )
                    batch = list(zip((missing_keys[index] for index in indices), vectors, strict=True))
                    cache.put((prefix + key, vector.astype(CACHE_DTYPE).tobytes()) for key, vector in batch)
                    yield from batch
                    advance(len(batch))


def build_standalone_encoder(spec: EncoderSpec) -> PretrainedEncoder:
    """Return the back end of `spec` outside any study. It encodes values, but has no labels to mask in notes."""
    sections: dict[str, Any] = {spec.kind: spec, "privacy": Privacy(level="open")}
    return cast(PretrainedEncoder, build_encoder(Study.model_construct(labels=(), **sections), spec.kind))


def build_pretrained_encoders(study: Study) -> dict[str, PretrainedEncoder]:
    """Return the study's pretrained encoders by input name."""
    return {name: encoder for name, encoder in build_encoders(study).items() if isinstance(encoder, PretrainedEncoder)}


def encode_probes(study: Study) -> dict[str, np.ndarray]:
    """Return the probe features, (width,), of each pretrained encoder by input name."""
    return {name: encoder.encode_probe() for name, encoder in build_pretrained_encoders(study).items()}


def check_probes(probes: dict[str, np.ndarray], study: Study, source: str) -> None:
    """Raise `EncoderError` if another machine computes different features than this one.

    Args:
        probes: The result of `encode_probes` on the other machine.
        study: The study that both machines use.
        source: The subject of the error message, such as "The model".
    """
    for name, expected in encode_probes(study).items():
        actual, max_distance = probes.get(name, np.zeros(0)), PROBE_TOLERANCE * np.linalg.norm(expected)
        if actual.shape != expected.shape or not np.linalg.norm(actual - expected) <= max_distance:
            raise EncoderError(
                f"{source} was made on a machine whose {name} encoder gives other features for the built-in probe "
                "than this one's. Install the same versions of wardround, Pillow and transformers on both machines."
            )


def compute_content_key(value: Any) -> bytes:
    """Return the SHA-256 of a string, or the content digest of an image file or array."""
    return hashlib.sha256(value.encode()).digest() if isinstance(value, str) else compute_content_digest(value)
