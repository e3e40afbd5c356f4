"""Reading `--public-data`, checking it against a site's own records, and adding its bases to a study."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from wardround.data.images import CONSTANT_DIGESTS
from wardround.data.options import DEFAULT_OPTIONS, DataSource, Purpose
from wardround.data.problems import Problem, raise_errors
from wardround.data.reader import read_records, read_study_records
from wardround.data.records import Records
from wardround.data.values import format_row_numbers
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.public_basis import fit_basis, serialize_basis
from wardround.errors import ConfigurationError, DataError, PrivacyError
from wardround.federation.study_builder import DEFAULT_IMAGE_SIZE
from wardround.study import DEFAULT_METHOD, PublicBasis, Study, normalize_label
from wardround.validation.pixel_digests import compute_pixel_digests

MIN_RECORD_COUNT = 100  # distinct values of an input
MAX_RECORD_COUNT = 1000  # more take longer to encode, and do not improve the basis


@dataclass(frozen=True)
class PublicData:
    """Public records that share nothing with the site's own. No label is read.

    Attributes:
        dataset: The records, under the study that they were read for.
        indices: For each input that the records have, the indices of those that its basis is fitted to.
    """

    dataset: EncodedDataset
    indices: dict[str, np.ndarray]

    @classmethod
    def load(cls, data: DataSource, study: Study, own_records: Records) -> Self:
        """Read and validate public data. No model is run.

        Args:
            data: A table, an image directory or an archive. Columns have the study's names or the default ones.
            study: Selects the inputs.
            own_records: The site's records, of all splits.

        Raises:
            DataError: An image cannot be read, or an input has fewer than `MIN_RECORD_COUNT` distinct values.
            PrivacyError: `data` shares an image or, if images cannot be compared, a note with `own_records`.
        """
        records = _read_public_records(data, study)
        keys: dict[str, Sequence[object]] = {"text": [normalize_label(note) or None for note in records.notes]}
        if records.images is not None:
            size = study.image.size if study.image else DEFAULT_IMAGE_SIZE
            keys["image"] = _compute_image_keys(records, size)
            if study.reports:
                keys["text"] = keys["image"]
        if records.images is not None and own_records.images is not None:
            _check_disjoint(records, keys["image"], _compute_image_keys(own_records, size), "image")
        else:
            _check_disjoint(records, keys["text"], map(normalize_label, own_records.notes), "note")

        keys |= {name: records.rows.tolist() for name in study.extra_inputs}
        indices = {name: _select_records(keys[name], name, records) for name in study.inputs if any(keys.get(name, ()))}
        if not indices:
            raise DataError(
                f"The public data {records.source} has no {' or '.join(study.input_names)} input. Give its columns "
                "the same names as in your own table."
            )
        return cls(EncodedDataset(records, study), indices)

    def format_summary(self) -> list[str]:
        """Return the lines that the user must approve."""
        counts = ", ".join(f"{name} ({len(index):,} records)" for name, index in self.indices.items())
        return [
            f"Public data: {self.dataset.raw_records.source}, for {counts}.",
            "The study file and the model will hold the mean and the principal axes of its features, without noise. "
            "They can reveal its records, so it must hold no site's patients, and be free for anyone to see.",
        ]

    def add_to_study(self, study: Study) -> Study:
        """Encode the records, and return `study` with a basis for each of their inputs."""
        return study.replace(public_data={name: self._fit_input(study, name) for name in self.indices})

    def _fit_input(self, study: Study, name: str) -> PublicBasis:
        dataset = EncodedDataset(self.dataset.raw_records.take(self.indices[name]), study)  # encodes only these
        features = dataset.get_features(name)[dataset.get_presence(name)]
        if len(features) < MIN_RECORD_COUNT or not np.ptp(features, axis=0).any():
            raise DataError(
                f"The public data {dataset.raw_records.source} gives fewer than {MIN_RECORD_COUNT} usable, distinct "
                f"values of the input {name!r}. Give more varied records as --public-data."
            )
        return serialize_basis(fit_basis(features), len(features), getattr(study.inputs[name], "weights", None))


def check_uses_public_data(method_names: Iterable[str], *, is_private: bool) -> None:
    """Reject `--public-data` unless one of the methods will run as the private closed form, which alone reads it."""
    if DEFAULT_METHOD not in method_names or not is_private:
        raise ConfigurationError(
            f"Only {DEFAULT_METHOD} at the private level uses --public-data. Leave it out, or correct --method and "
            "--privacy."
        )


def _read_public_records(data: DataSource, study: Study) -> Records:
    problems: list[Problem] = []
    if study.extra_inputs:
        records = read_study_records(data, study, DEFAULT_OPTIONS, Purpose.PREDICTION, problems=problems)
    else:  # unlike a site's data, it may have notes and no images
        records = read_records(
            data,
            DEFAULT_OPTIONS,
            Purpose.PREDICTION,
            hints=study.columns,
            images="optional" if study.image or study.reports else "ignored",
            notes="search" if study.text and not study.reports else "ignored",
            text_fields=study.text.fields if study.text else (),
            problems=problems,
        )
    raise_errors(f"The public data {records.source}", problems)
    return records


def _compute_image_keys(records: Records, size: int) -> list[bytes | None]:
    """Return the digest of each image's pixels, or None for an image of one color, which identifies nobody."""
    assert records.images is not None
    digests = compute_pixel_digests(list(records.images), size, cache_decoded=False)
    if error := next((digest for digest in digests if isinstance(digest, str)), None):
        raise DataError(f"{records.source}: {error}")
    return [digest if isinstance(digest, bytes) and digest not in CONSTANT_DIGESTS else None for digest in digests]


def _check_disjoint(records: Records, keys: Iterable[object], own_keys: Iterable[object], noun: str) -> None:
    own_set = set(filter(None, own_keys))
    if rows := [int(row) for row, key in zip(records.rows, keys, strict=True) if key in own_set]:
        raise PrivacyError(
            f"The public data {records.source} shares {noun}s with this site's own records, in "
            f"{format_row_numbers(rows)}. It enters the study without noise, so it must hold no site's patients. "
            "Nothing was written. Give other --public-data."
        )


def _select_records(keys: Iterable[object], name: str, records: Records) -> np.ndarray:
    """Return the indices of up to `MAX_RECORD_COUNT` evenly spaced records whose keys are distinct and not None."""
    indices = np.sort(list({key: index for index, key in enumerate(keys) if key is not None}.values()))
    if len(indices) < MIN_RECORD_COUNT:
        raise DataError(
            f"The public data {records.source} has {len(indices)} distinct values of the input {name!r}, and at least "
            f"{MIN_RECORD_COUNT} are needed. Give a few hundred records as --public-data, or remove that column."
        )
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), MAX_RECORD_COUNT)).round().astype(int)]
