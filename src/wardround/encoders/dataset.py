"""Records bound to a study. Inputs are read and encoded on demand, once for a dataset and all of its subsets."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from wardround.data.records import Records
from wardround.data.values import is_placeholder
from wardround.encoders.inputs import StudyInputs
from wardround.encoders.pooling_config import PoolingConfig
from wardround.encoders.pretrained import compute_content_key
from wardround.encoders.protocol import Encoder
from wardround.errors import ConfigurationError
from wardround.study import Study

type EncodeFunction = Callable[[Encoder, np.ndarray, PoolingConfig | None], np.ndarray]

CHUNK_SIZE = 1024
MAX_IN_MEMORY_RECORDS = 25_000  # above this, a chunk reads its features from the disk cache and does not retain them


@dataclass(eq=False)
class FeatureStore:
    """Memoizes the input values and features of `records`. `encode` replaces `Encoder.encode` and its disk cache."""

    records: Records
    encode: EncodeFunction | None = None
    _values: dict[Hashable, np.ndarray] = field(default_factory=dict)
    _features: dict[Hashable, np.ndarray] = field(default_factory=dict)
    _cached_on_disk: set[Hashable] = field(default_factory=set)

    def load_values(self, encoder: Encoder) -> np.ndarray:
        """Return the values (records, ...) that `encoder` reads."""
        key = (encoder.name, encoder.identity)
        if key not in self._values:
            self._values[key] = encoder.read_values(self.records)
        return self._values[key]

    def get_features(
        self, encoder: Encoder, pooling: PoolingConfig | None, index: np.ndarray | slice, *, is_chunk: bool
    ) -> np.ndarray:
        """Return the features of the records at `index`. All records are encoded on the first call."""
        key = (encoder.name, encoder.identity, pooling)
        if key not in self._features:
            values = self.load_values(encoder)
            if is_chunk and len(values) > MAX_IN_MEMORY_RECORDS and not self.encode:
                if key not in self._cached_on_disk:
                    encoder.fill_cache(values, pooling)
                    self._cached_on_disk.add(key)
                return encoder.encode(values[index], pooling)
            features = self.encode(encoder, values, pooling) if self.encode else encoder.encode(values, pooling)
            features.flags.writeable = False
            self._features[key] = features
        return self._features[key][index]


class EncodedDataset:
    """Records, their targets under a study's labels, and the features of the study's inputs.

    No attribute runs a model. `load_values`, `prepare_records`, `compute_record_digests` and the `get_` methods may:
    they encode records and, if the study asks for it, generate reports.

    Args:
        raw_records: The records as they were read. Their notes are not masked.
        study: Defines the labels and the inputs.
        encode: Replaces the study's encoders and their disk cache.
    """

    def __init__(self, raw_records: Records, study: Study, encode: EncodeFunction | None = None) -> None:
        self.raw_records = raw_records
        self.study = study
        self._store = FeatureStore(raw_records, encode)
        self._index: np.ndarray | slice = slice(None)
        self._is_chunk = False

    def __len__(self) -> int:
        return len(self.raw_records)

    def take(self, index: np.ndarray) -> "EncodedDataset":
        """Return the subset at `index`, which holds indices or a boolean mask."""
        store_index = np.arange(len(self)) if isinstance(self._index, slice) else self._index
        return self._create_view(self.raw_records.take(index), self.study, store_index[index])

    def with_study(self, study: Study) -> "EncodedDataset":
        """Return the same records under another study. Inputs that both studies encode alike share their features."""
        return self._create_view(self.raw_records, study, self._index)

    def iter_chunks(self) -> Iterator[tuple[np.ndarray, "EncodedDataset"]]:
        """Yield the indices and the subset of each chunk of `CHUNK_SIZE` records, so that memory use is bounded."""
        for start in range(0, len(self), CHUNK_SIZE):
            index = np.arange(start, min(start + CHUNK_SIZE, len(self)))
            chunk = self.take(index)
            chunk._is_chunk = True
            yield index, chunk

    @cached_property
    def inputs(self) -> StudyInputs:
        return StudyInputs(self.study)

    @cached_property
    def indicators(self) -> np.ndarray:
        """(records, labels) whether each record has each label."""
        return self.raw_records.encode_indicators(self.study.labels, multi_label=self.study.multi_label)

    @cached_property
    def targets(self) -> np.ndarray:
        """(records,) indices into the study's labels."""
        if self.study.multi_label:
            raise ConfigurationError("This operation needs one label per record, but the study is multi-label.")
        return self.indicators.argmax(axis=1)

    @cached_property
    def strata(self) -> np.ndarray:
        """(records,) the index of each record's rarest label, by which folds are stratified."""
        return np.where(self.indicators, self.indicators.sum(axis=0), np.inf).argmin(axis=1)

    @cached_property
    def patients(self) -> np.ndarray:
        """(records,) patient indices, numbered from 0."""
        return np.unique(self.raw_records.patients, return_inverse=True)[1]

    @cached_property
    def content_digests(self) -> list[bytes]:
        """The digest of each record's image or, without images, of its patient id and note."""
        records = self.raw_records
        if records.images is not None:
            return [compute_content_key(image) for image in records.images]
        pairs = zip(records.get_source_ids(), records.notes, strict=True)
        return [compute_content_key(f"{patient_id}\n{note}") for patient_id, note in pairs]

    def count_patients_by_label(self) -> np.ndarray:
        """Return (labels,) the number of patients with at least one record of each label."""
        return np.array([len(np.unique(self.patients[has_label])) for has_label in self.indicators.T])

    def load_values(self, name: str) -> np.ndarray:
        """Return the values (records, ...) of the input `name`. For text, these are masked notes or reports."""
        return self._store.load_values(self.inputs.encoders[name])[self._index]

    def prepare_records(self) -> Records:
        """Return `raw_records` with the text that a model reads in place of the notes."""
        return replace(self.raw_records, notes=self.load_values("text")) if self.study.text else self.raw_records

    def get_presence(self, name: str) -> np.ndarray:
        """Return (records,) whether each record has the input `name`. No record has an input that the study lacks."""
        encoder = self.inputs.encoders.get(name)
        if encoder and encoder.is_optional:
            return encoder.get_presence(self.load_values(name))
        return np.full(len(self), encoder is not None)

    def get_presence_patterns(self) -> np.ndarray:
        """Return (records,) each record's presence pattern, as `StudyInputs` defines it."""
        return np.sum([bit * self.get_presence(name) for name, bit in self.inputs.bits.items()], axis=0)

    def get_features(self, name: str, pooling: PoolingConfig | None = None) -> np.ndarray:
        """Return the features of one input.

        Args:
            name: The input's name.
            pooling: The hidden states to pool. The default is the encoder's `private_pooling`.

        Returns:
            (records, width) float32, with zeros where a record lacks the input. It must not be modified.
        """
        encoder = self.inputs.encoders[name]
        pooling = pooling or encoder.private_pooling
        return self._store.get_features(encoder, pooling, self._index, is_chunk=self._is_chunk)

    def compute_record_digests(self) -> list[bytes]:
        """Return, for each record, a digest of everything that training reads of it."""
        records = self.prepare_records()
        patient_ids = records.get_hash_ids(self.study.format)
        if all(map(is_placeholder, patient_ids)):
            patient_ids = np.full(len(records), "")
        labels = map(bytes, np.packbits(self.indicators, axis=1))
        fields = [self.content_digests, map(str, records.notes), labels, map(str, patient_ids)]
        fields += [self.load_values(name).tolist() for name in sorted(self.study.extra_inputs)]
        return [compute_content_key(repr(record)) for record in zip(*fields, strict=True)]

    def compute_data_digest(self) -> str:
        """Return a digest of `compute_record_digests` that is independent of the order of the records."""
        return hashlib.sha256(b"".join(sorted(self.compute_record_digests()))).hexdigest()

    def _create_view(self, records: Records, study: Study, index: np.ndarray | slice) -> "EncodedDataset":
        view = EncodedDataset(records, study)
        view._store, view._index = self._store, index
        return view
