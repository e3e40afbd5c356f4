"""Sets of records and patients, as truncated digests that stay in the site's ledger."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from wardround.data.patient_ids import iter_spellings
from wardround.data.records import Records
from wardround.data.values import is_placeholder


def truncate_digests(keys: Iterable[bytes]) -> np.ndarray:
    """Return the first 8 bytes of each digest, as a (digests,) uint64 array."""
    return np.frombuffer(b"".join(key[:8] for key in keys), "<u8")


def _hash_patient_ids(patients: Iterable[object]) -> np.ndarray:
    return truncate_digests(hashlib.sha256(str(patient).encode()).digest() for patient in patients)


@dataclass(frozen=True, eq=False)
class RecordDigestSet:
    """Sorted, truncated digests of records' content (`keys`) and of their patient ids (`patients`)."""

    keys: np.ndarray
    patients: np.ndarray

    @classmethod
    def create(cls, keys: Iterable[bytes] = (), patients: Iterable[object] = ()) -> Self:
        """Return the set of these content digests and patient ids."""
        # A row without an id has a placeholder, which in another table means another patient.
        ids = (patient for patient in map(str, patients) if not is_placeholder(patient))
        return cls(np.unique(truncate_digests(keys)), np.unique(_hash_patient_ids(ids)))

    @classmethod
    def deserialize(cls, keys: bytes, patients: bytes) -> Self:
        """Invert `serialize`."""
        return cls(np.frombuffer(keys, "<u8"), np.frombuffer(patients, "<u8"))

    def serialize(self) -> tuple[bytes, bytes]:
        """Return the two blobs that the ledger stores."""
        return self.keys.tobytes(), self.patients.tobytes()

    @property
    def has_patients(self) -> bool:
        """Whether any record had a patient id."""
        return len(self.patients) > 0

    def __or__(self, other: Self) -> Self:
        return type(self)(np.union1d(self.keys, other.keys), np.union1d(self.patients, other.patients))

    def contains_records(self, keys: Iterable[bytes]) -> np.ndarray:
        """Return (records,) whether each content digest is in the set."""
        return np.isin(truncate_digests(keys), self.keys)

    def contains_patients(self, patients: Iterable[str]) -> np.ndarray:
        """Return (patients,) whether each id is in the set, in any of its common spellings."""
        spellings = [list(iter_spellings(patient)) if self.has_patients else [patient] for patient in patients]
        owners = np.repeat(np.arange(len(spellings)), [len(group) for group in spellings])
        is_known = np.isin(_hash_patient_ids(chain.from_iterable(spellings)), self.patients)
        return np.bincount(owners[is_known], minlength=len(spellings)) > 0

    def contains_patients_of(self, records: Records) -> np.ndarray:
        """Return (records,) whether each record's patient is in the set, by canonical id or as the table spells it."""
        return self.contains_patients(records.patients) | self.contains_patients(records.get_source_ids())
