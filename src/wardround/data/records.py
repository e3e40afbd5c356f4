"""One site's records in memory. Image files are not opened until they are validated or encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np

from wardround.data.values import is_placeholder
from wardround.errors import DataError, format_list
from wardround.study import LABEL_SEPARATOR, Columns, normalize_label

# A file, or pixels (height, width[, channels]) from an archive.
ImageSource = Path | np.ndarray


@dataclass(frozen=True, eq=False)
class Records:
    """Parallel (records,) arrays in input order. Strings and images are in object arrays.

    Attributes:
        source: The input's name, for messages.
        columns: The columns that were read.
        rows: The row numbers that a spreadsheet shows, else 1, 2, ...
        patients: Canonical ids, or placeholders for rows without one.
        notes: "" where a row has none.
        images: Each record's `ImageSource`.
        labels: Cells such as "a" or "a|b".
        held_out: True for test rows; None without a split.
        sites: Site names, if the caller named that column.
        source_patients: The ids as the input spells them.
        identified: True where the id is known to identify a patient, as the `private` level requires.
        has_patient_column: Whether those ids come from `columns.patient`.
        extra_cells: Each row's {column: text} for the columns of the study's `extra_inputs`.
    """

    source: str
    columns: Columns
    rows: np.ndarray
    patients: np.ndarray
    notes: np.ndarray
    images: np.ndarray | None = None
    labels: np.ndarray | None = None
    held_out: np.ndarray | None = None
    sites: np.ndarray | None = None
    source_patients: np.ndarray | None = None
    identified: np.ndarray | None = None
    has_patient_column: bool = False
    extra_cells: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_patient_ids(self) -> bool:
        return not all(map(is_placeholder, self.patients))

    def get_identified_mask(self) -> np.ndarray:
        return np.zeros(len(self), bool) if self.identified is None else self.identified

    def get_source_ids(self) -> np.ndarray:
        return self.patients if self.source_patients is None else self.source_patients

    def get_display_ids(self) -> np.ndarray:
        """Return (records,) each id as the table spells it, or as the image states it."""
        return np.where(
            [is_placeholder(patient) for patient in self.get_source_ids()], self.patients, self.get_source_ids()
        )

    def get_hash_ids(self, study_format: int) -> np.ndarray:
        """Return (records,) the ids that a study hashes for its hold-out and folds. Format 1 hashes their spelling."""
        return self.get_source_ids() if study_format == 1 else self.patients

    def get_all_patient_ids(self) -> set[str]:
        """Return every id under which a ledger may know these patients."""
        return {*self.patients, *self.get_source_ids()}

    def take(self, index: np.ndarray) -> Self:
        """Return the records selected by an integer index or a boolean mask."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        subsets: dict = {name: value[index] for name, value in values.items() if isinstance(value, np.ndarray)}
        return replace(self, **subsets)

    def encode_indicators(self, labels: Sequence[str], *, multi_label: bool) -> np.ndarray:
        """Return (records, labels) booleans. A label that is not in `labels` raises `DataError`."""
        if self.labels is None:
            raise DataError(f"{self.source} has no labels. Name their column with --label.")
        label_indices = {normalize_label(label): index for index, label in enumerate(labels)}
        cells, first_indices, cell_indices = np.unique(self.labels, return_index=True, return_inverse=True)
        indicators = np.zeros((len(cells), len(labels)), dtype=bool)
        unknown: dict[str, int] = {}
        for cell_index in np.argsort(first_indices):
            for name in split_labels(cells[cell_index]) if multi_label else [cells[cell_index]]:
                if normalize_label(name) in label_indices:
                    indicators[cell_index, label_indices[normalize_label(name)]] = True
                else:
                    unknown.setdefault(name, self.rows[first_indices[cell_index]])
        if unknown:
            has_separator = any(LABEL_SEPARATOR in name for name in unknown)
            raise DataError(
                f"{self.source} has labels that are not in the study: {format_list(sorted(unknown))} (first in row "
                f"{min(unknown.values())}). The study's labels are {format_list(labels, 50)}. "
                "Correct the data, name your spellings with --label-map, or agree a study that lists them."
                + (" For several labels in one record, the study needs `multi_label = true`." if has_separator else "")
            )
        return indicators[cell_indices]


def split_labels(cell: str) -> list[str]:
    """Split a multi-label cell, such as "Effusion|Mass", into its labels."""
    return [name for part in cell.split(LABEL_SEPARATOR) if (name := part.strip())]


def compute_patient_weights(patients: np.ndarray) -> np.ndarray:
    """Return (records,) weights that sum to 1 per patient, from (records,) patient indices."""
    return 1 / np.bincount(patients)[patients]
