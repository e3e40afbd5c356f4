"""Patient identifiers: their canonical form, and their sources other than an id column."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from wardround.data.images import is_dicom
from wardround.study import normalize_label

MAX_PADDED_DIGITS = 20

_MISSING_VALUES = frozenset(
    ("-", "--", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "unknown", "anon", "anonymous", "anonymized")
)
_INTEGER = re.compile(r"0*([0-9]+)(?:\.00?)?")
_EXPONENT_FORM = re.compile(r"[0-9](?:[.,][0-9]+)?e\+[0-9]+")
_EYEPACS_NAME = re.compile(r"(\d+)_(?:left|right)(?:\.\w+)?")
_CHEXPERT_DIRECTORY = re.compile(r"((?:.*/)?)(patient[_-]?\d+)/", re.IGNORECASE)


def canonicalize_patient_id(patient_id: str) -> str:
    """Remove the differences that typing or a spreadsheet introduces: case, spacing, leading zeros and `.0`.

    Args:
        patient_id: The identifier as a table or a DICOM file spells it.

    Returns:
        The identifier used for grouping, hold-out and the ledger; "" for a blank or a missing-value marker.
    """
    key = normalize_label(unicodedata.normalize("NFKC", patient_id))
    if key in _MISSING_VALUES:
        return ""
    return integer[1] if (integer := _INTEGER.fullmatch(key)) else key


def iter_spellings(canonical_id: str) -> Iterator[str]:
    """Yield `canonical_id` and the common spellings of it, which version 1 ledgers stored as they were typed."""
    yield canonical_id
    if _INTEGER.fullmatch(canonical_id):
        yield f"{canonical_id}.0"
        yield from (canonical_id.zfill(width) for width in range(len(canonical_id) + 1, MAX_PADDED_DIGITS + 1))
    else:
        yield from (canonical_id.upper(), canonical_id.capitalize(), canonical_id.title())


def is_rounded_id(canonical_id: str) -> bool:
    """Return whether a spreadsheet has rounded the identifier to exponent form, such as 7.31001E+11."""
    return bool(_EXPONENT_FORM.fullmatch(canonical_id))


def parse_eyepacs_id(image_name: str) -> str:
    """Return the patient number of an EyePACS file name such as `10_left.jpeg`, or ""."""
    match = _EYEPACS_NAME.fullmatch(image_name.rpartition("/")[2])
    return match[1] if match else ""


def split_directory_id(image_name: str) -> tuple[str, str]:
    """Return ("train/", "patient00001") for a CheXpert path such as `train/patient00001/view1.jpg`, else ("", "")."""
    match = _CHEXPERT_DIRECTORY.match(image_name)
    return (match[1], match[2]) if match else ("", "")


def read_dicom_patient_id(image: object) -> str:
    """Return the PatientID of a DICOM file; "" for any other image, and for a file that the image check refuses."""
    try:
        if not (isinstance(image, Path) and is_dicom(image)):
            return ""
        import pydicom

        header = pydicom.dcmread(image, stop_before_pixels=True, force=True, specific_tags=["PatientID"])
        return str(header.get("PatientID") or "")
    except Exception:  # pydicom raises many exception types for a damaged header
        return ""
