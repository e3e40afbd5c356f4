"""Assign records to patients, merge repeated rows, and detect patients in both training and test."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from wardround.data.columns import normalize_column_name
from wardround.data.labels import join_labels
from wardround.data.patient_ids import (
    canonicalize_patient_id,
    is_rounded_id,
    parse_eyepacs_id,
    read_dicom_patient_id,
    split_directory_id,
)
from wardround.data.problems import Problem, reject_rows
from wardround.data.records import Records, split_labels
from wardround.data.table import Table
from wardround.data.values import create_content_ids, create_placeholder_id, format_row_numbers, to_object_array
from wardround.errors import format_list

UNKNOWN_SPLIT = "An unknown split"
SPLIT_PATIENT = "One patient under several ids"
LESION_COLUMN = "lesionid"
MAX_RECORDS_OF_SOLE_PATIENT = 20  # more DICOM files than this under one PatientID mean an anonymiser's constant


def assign_patients(records: Records, table: Table | None, problems: list[Problem], *, is_named: bool) -> Records:
    """Give each record its canonical patient id. A record's id depends on no other patient's rows.

    The id comes from the patient column. Without one it is the DICOM PatientID or an EyePACS file name's number.
    A lesion id or a `patient00001/` directory keeps its rows in one split, but identifies a patient only if `is_named`.
    The remaining rows are one patient for each image file.

    Args:
        records: Records whose `patients` are placeholders.
        table: The table that they were read from; None for a directory.
        problems: Receives the problems found.
        is_named: Whether the site itself named the patient column.
    """
    columns, blanks = records.columns, [""] * len(records)
    if table is None:
        names, cells, placeholders = [patient[1:-1] for patient in records.patients], blanks, records.patients
    else:
        names = [name.replace("\\", "/") for name in table[columns.image]] if columns.image else blanks
        cells = table[columns.patient].tolist() if columns.patient else blanks
        placeholders = _create_placeholders(records, table, names, problems)
    if columns.patient and columns.patient == columns.image:
        source_ids = [parse_eyepacs_id(name) or cell for name, cell in zip(names, cells, strict=True)]
        cells = [split_directory_id(name)[1] or cell for name, cell in zip(names, source_ids, strict=True)]
    elif table is not None and not columns.patient:
        source_ids = [parse_eyepacs_id(name) if "/" not in name else "" for name in names]
    else:
        source_ids = cells

    has_patient_column = bool(columns.patient) and (
        is_named or normalize_column_name(str(columns.patient)) != LESION_COLUMN
    )
    ids = to_object_array(map(canonicalize_patient_id, cells))
    if has_patient_column:
        identified = ids != ""
        if columns.patient == columns.image:  # a path that matches no pattern identifies a file, not a patient
            identified &= np.array(["/" not in cell.replace("\\", "/") for cell in cells], bool)
    else:
        stated_ids = _read_stated_ids(records, names, problems)
        identified = stated_ids != ""
        # With its parent, since each class or split directory may number its patients from 1.
        directory_ids = to_object_array(canonicalize_patient_id("".join(split_directory_id(name))) for name in names)
        ids = np.where(identified, stated_ids, np.where(ids != "", ids, directory_ids))

    rounded = np.array([is_rounded_id(patient) for patient in ids], bool)
    examples = format_list(sorted({patient.upper() for patient in ids[rounded]}), 2)
    remedy = (
        f"A spreadsheet has rounded ids such as {examples}, "
        "so different patients have become one. Export the table again with the ids formatted as text."
    )
    problems += reject_rows("A rounded patient id", records.rows[rounded].tolist(), remedy)
    records = replace(
        records,
        patients=np.where(ids == "", placeholders, ids),
        source_patients=np.where(to_object_array(source_ids) == "", placeholders, to_object_array(source_ids)),
        identified=identified,
        has_patient_column=has_patient_column,
    )
    problems += _find_split_overlap(records, np.where(rounded, "", ids), "patient", problems)
    return records


def find_split_patients(records: Records) -> list[Problem]:
    """Report the rows whose image files state one patient id, but which the patient column assigns to several."""
    if records.images is None:
        return []
    stated_ids = _read_stated_ids(records, [image.name if image else "" for image in records.images], [])
    groups = [group for group in group_duplicates(stated_ids).values() if len(set(records.patients[group])) > 1]
    if not groups:
        return []
    remedy = (
        f"The study suggests {records.columns.patient!r} as the patient column, but it divides rows with one DICOM "
        "PatientID or EyePACS number among several patients. Name the column of patient ids with --patient."
    )
    details = [f"{stated_ids[group[0]]!r}, in {format_row_numbers(records.rows[group])}" for group in groups]
    rows = np.sort(records.rows[np.concatenate(groups)]).tolist()
    return [Problem("error", SPLIT_PATIENT, rows, remedy, details, is_skippable=False)]


def _create_placeholders(records: Records, table: Table, names: list[str], problems: list[Problem]) -> np.ndarray:
    """Return (records,) ids for rows without one: from the image file's name or, without images, from the content."""
    columns = records.columns
    if records.images is None:
        cells = [table[name] for name in (*columns.label_columns, columns.patient) if name]
        return create_content_ids(repr(row).encode() for row in zip(records.notes, *cells, strict=True))
    has_id: np.ndarray = table[columns.patient] != "" if columns.patient else np.zeros(len(records), bool)
    first_names: dict[tuple[Path, bool], str] = {}
    placeholders = to_object_array(
        create_placeholder_id(first_names.setdefault((image, row_has_id), name)) if image else patient
        for image, row_has_id, name, patient in zip(records.images, has_id, names, records.patients, strict=True)
    )
    problems += _find_split_overlap(records, np.where(has_id, "", placeholders), "image file", problems)
    # Rows with ids may be different patients', so which of them to skip is left to the check of duplicate images.
    shared = _find_split_overlap(records, np.where(has_id, placeholders, ""), "image file", problems)
    problems += [replace(problem, refused=()) for problem in shared]
    return placeholders


def _read_stated_ids(records: Records, names: list[str], problems: list[Problem]) -> np.ndarray:
    """Return (records,) the canonical id that each image file states, or ""."""
    if records.images is None:
        return to_object_array([""] * len(records))
    dicom_ids = to_object_array(canonicalize_patient_id(read_dicom_patient_id(image)) for image in records.images)
    rows, distinct_ids = records.rows[dicom_ids != ""].tolist(), set(dicom_ids) - {""}
    if len(distinct_ids) == 1 and len(rows) > MAX_RECORDS_OF_SOLE_PATIENT:
        remedy = (
            f"Every DICOM file has the PatientID {distinct_ids.pop()!r}, so they would count as one patient. Give a "
            "table with a column of patient ids, and name it with --patient."
        )
        problems.append(Problem("error", "A constant PatientID", rows, remedy, is_skippable=False))
    return np.where(
        dicom_ids != "", dicom_ids, to_object_array(canonicalize_patient_id(parse_eyepacs_id(name)) for name in names)
    )


def merge_repeated_rows(records: Records, problems: list[Problem], *, multi_label: bool) -> Records:
    """Merge the rows that differ in no column that is read, as in a table with one row per bounding box.

    Args:
        records: Labeled records with images; others are returned unchanged.
        problems: Receives a remark on the dropped rows.
        multi_label: Whether rows with different labels are merged too, into a record with all their labels.
    """
    if records.images is None or records.labels is None:
        return records
    key_arrays = [records.images, records.patients, records.notes, records.held_out, records.sites]
    columns = [column for column in (*key_arrays, None if multi_label else records.labels) if column is not None]
    keys = (
        key if key[0] and label else None for key, label in zip(zip(*columns, strict=True), records.labels, strict=True)
    )
    labels, is_first = records.labels.copy(), np.ones(len(records), dtype=bool)
    for group in group_duplicates(keys).values():
        is_first[group[1:]] = False
        if multi_label:
            labels[group[0]] = join_labels([name for cell in labels[group] for name in split_labels(cell)])
    if repeated_rows := records.rows[~is_first].tolist():
        problems.append(
            Problem(
                "remark", "A repeat of an earlier row", repeated_rows, "Each image counts once.", left_out=repeated_rows
            )
        )
    return replace(records, labels=labels).take(is_first)


def group_duplicates(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """Return the indices of each key that occurs more than once. Empty keys and None are ignored."""
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        if key:
            indices[key].append(index)
    return {key: group for key, group in indices.items() if len(group) > 1}


def _find_split_overlap(
    records: Records, ids: np.ndarray, subject: str, previous_problems: list[Problem]
) -> list[Problem]:
    if (is_test := records.held_out) is None:
        return []
    has_valid_split = ~np.isin(
        records.rows, [row for problem in previous_problems if problem.kind == UNKNOWN_SPLIT for row in problem.rows]
    )
    overlap = set(ids[is_test]) & set(ids[~is_test & has_valid_split])
    if not (groups := group_duplicates(name if name in overlap else None for name in ids)):
        return []
    names = records.get_display_ids() if subject == "patient" else ids
    affected = np.sort(np.concatenate(list(groups.values())))
    return [
        Problem(
            "error",
            f"The same {subject} in training and test",
            records.rows[affected].tolist(),
            f"That would inflate the scores. Move each to one side, or remove the column {records.columns.split!r}.",
            [f"{names[group[0]]!r}, in {format_row_numbers(records.rows[group])}" for group in groups.values()],
            refused=records.rows[affected[~is_test[affected]]].tolist(),
        )
    ]
