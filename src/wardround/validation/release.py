"""Conditions on a site's records for the per-patient guarantee of the `private` level.

A violation cannot be skipped: to leave one patient out on account of another would itself break the sensitivity bound.
"""

import numpy as np

from wardround.data.problems import Problem
from wardround.data.records import Records
from wardround.validation.images import DuplicateGroups
from wardround.validation.locations import format_location, get_row_numbers

NO_PATIENT_ID = "No patient id"
SHARED_IMAGE = "Duplicate images of different patients in training and test"


def find_unidentified_records(records: Records, *, is_private: bool, one_row_per_patient: bool) -> list[Problem]:
    """Report the records that have no patient id.

    Args:
        records: The usable records.
        is_private: Whether they are to enter a release at the `private` level, which makes this an error.
        one_row_per_patient: Whether the site has declared that each such record is a different patient.
    """
    if not (rows := records.rows[~records.get_identified_mask()].tolist()):
        return []
    if one_row_per_patient:
        return [Problem("remark", NO_PATIENT_ID, rows, "Each is a different patient, as --one-row-per-patient states.")]
    column = records.columns.patient
    if column and column == records.columns.image:
        source = f"The paths in {column!r} contain no known form of id. Add a column of ids, and name it with --patient"
    elif column and len(rows) < len(records):
        source = f"Fill in the column {column!r}"
    elif column:
        source = f"The column {column!r} does not identify patients unless you name it. Name the ids with --patient"
    else:
        source = "Give a table, and name its column of patient ids with --patient"
    remedy = (
        "A patient with several such rows is protected less, and may be in both training and test. "
        f"{source}; or, if no patient has two of these rows, pass --one-row-per-patient."
    )
    return [Problem("error" if is_private else "warning", NO_PATIENT_ID, rows, remedy, is_skippable=False)]


def find_shared_images(records: Records, groups: DuplicateGroups) -> list[Problem]:
    """Report the images that are both in training and held out, other than those of one identified patient.

    Args:
        records: The records, with their hold-out mask if they have one.
        groups: The indices of each group of records with the same pixels.
    """
    if (held_out := records.held_out) is None:
        return []
    identified = records.get_identified_mask()
    shared = [
        group
        for group in groups
        if len(np.unique(held_out[group])) > 1
        and (len(set(records.patients[group])) > 1 or not identified[group].all())
    ]
    if not shared:
        return []
    remedy = (
        "If they show one person, that person would spend ε twice. Give the copies one patient id and one split, or "
        "remove all but one of them."
    )
    details = [format_location(records, group) for group in shared]
    return [Problem("error", SHARED_IMAGE, get_row_numbers(records, shared), remedy, details, is_skippable=False)]
