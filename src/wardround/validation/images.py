"""Find unreadable, blank and duplicate images."""

from collections.abc import Sequence

import numpy as np

from wardround.data.images import BLANK_DIGEST, CONSTANT_DIGESTS
from wardround.data.patients import group_duplicates
from wardround.data.problems import Problem, Severity, reject_rows
from wardround.data.records import Records, split_labels
from wardround.errors import format_list
from wardround.validation.locations import format_location, get_row_numbers, is_from_directory
from wardround.validation.pixel_digests import DigestOrError

# Real collections have a few blank or inconsistently labeled images. More than this indicates a broken export.
MAX_TOLERATED_ROWS, MAX_TOLERATED_FRACTION = 4, 0.01

# Groups of indices of records with identical pixels.
type DuplicateGroups = list[list[int]]


def find_unusable_images(records: Records, digests: Sequence[DigestOrError | None]) -> list[Problem]:
    """Report the unreadable and the constant images, given the result of `compute_pixel_digests`."""
    unreadable = {index: digest for index, digest in enumerate(digests) if isinstance(digest, str)}
    reasons = [
        reason if is_from_directory(records) else f"row {records.rows[index]}: {reason}"
        for index, reason in unreadable.items()
    ]
    problems = reject_rows(
        "An unreadable image", get_row_numbers(records, [list(unreadable)]), "Replace or remove each.", reasons
    )
    if blank := [index for index, digest in enumerate(digests) if digest in CONSTANT_DIGESTS]:
        rows = get_row_numbers(records, [blank])
        remedy = "A constant image shows nothing, and often means a failed export. Export each again, or remove it."
        details = [_describe_image(records, index) for index in blank]
        severity = _select_severity(records, digests.count(BLANK_DIGEST))
        problems.append(Problem(severity, "A blank image", rows, remedy, details, refused=rows))
    return problems


def group_identical_images(digests: Sequence[DigestOrError | None]) -> DuplicateGroups:
    """Group the indices of equal digests, ignoring errors and constant images."""
    keys = (digest if isinstance(digest, bytes) and digest not in CONSTANT_DIGESTS else None for digest in digests)
    return list(group_duplicates(keys).values())


def find_duplicate_images(
    records: Records, groups: DuplicateGroups, *, is_private: bool, drop_across_splits: bool = True
) -> list[Problem]:
    """Report groups of identical images as conflicting in label, as spanning the split, or else as duplicates.

    Args:
        records: Labeled records.
        groups: From `group_identical_images`.
        is_private: If True, no row is excluded from training because of another patient's, which the noise would
            not cover.
        drop_across_splits: If False, groups that span the split are left for the caller to reject.
    """
    assert records.labels is not None
    labels, is_test = records.labels, records.held_out
    conflicting, spanning, benign = [], [], []
    for group in groups:
        has_conflict = _has_conflicting_labels(labels[group])
        spans_splits = is_test is not None and is_test[group].any() and not is_test[group].all()
        if has_conflict:
            conflicting.append(group)
        if spans_splits:
            spanning.append(group)
        if not (has_conflict or spans_splits or _is_same_case(records, group)):
            benign.append(group)
    problems = []
    if rows := get_row_numbers(records, conflicting):
        details = [
            f"{format_location(records, group)}: {format_list(dict.fromkeys(labels[group]))}" for group in conflicting
        ]
        remedy = "Correct the labels. If an image may have several, write them as a|b, in a multi-label study."
        rejected_rows = _find_within_patient_conflicts(records, conflicting) if is_private else rows
        if len(rejected_rows) < len(rows):
            remedy += " In a private study, skipping leaves in the copies of different patients."
        kind = "Duplicate images with conflicting labels"
        problems.append(
            Problem(_select_severity(records, len(rows)), kind, rows, remedy, details, refused=rejected_rows)
        )
    if drop_across_splits and (rows := get_row_numbers(records, spanning)):
        assert is_test is not None
        indices = np.concatenate(spanning)
        if is_private:
            test_patients = set(records.patients[indices[is_test[indices]]])
            excluded_rows = records.rows[is_test & [patient in test_patients for patient in records.patients]].tolist()
        else:
            excluded_rows = get_row_numbers(records, [indices[~is_test[indices]]])
        description = "test rows of those patients" if is_private else "copies in training"
        remedy = f"That would inflate the scores, so the {description} ({len(excluded_rows):,}) are left out."
        details = [format_location(records, group) for group in spanning]
        kind = "Duplicate images in training and test"
        problems.append(Problem("warning", kind, rows, remedy, details, left_out=excluded_rows))
    if rows := get_row_numbers(records, benign):
        remedy = "All are used, and stay in one split. Remove any unintended copies."
        problems.append(
            Problem("warning", "Duplicate images", rows, remedy, [format_location(records, group) for group in benign])
        )
    return problems


def _find_within_patient_conflicts(records: Records, conflicting: DuplicateGroups) -> list[int]:
    """Return the rows in which one patient has one image under different labels."""
    assert records.labels is not None
    patient_groups = [
        np.array(group)[indices]
        for group in conflicting
        for indices in group_duplicates(records.patients[group]).values()
    ]
    return get_row_numbers(
        records, [group for group in patient_groups if _has_conflicting_labels(records.labels[group])]
    )


def _has_conflicting_labels(cells: np.ndarray) -> bool:
    return len({frozenset(split_labels(cell)) for cell in cells if cell}) > 1


def _is_same_case(records: Records, group: list[int]) -> bool:
    """Return whether the rows name one file of one patient, and so differ only in their notes."""
    assert records.images is not None
    return (
        bool(records.columns.image) and len(set(zip(records.images[group], records.patients[group], strict=True))) == 1
    )


def _select_severity(records: Records, row_count: int) -> Severity:
    """Return "warning" for a few rows, for an archive, which cannot be corrected, and for prediction."""
    assert records.images is not None
    is_archive = isinstance(records.images[0], np.ndarray)
    is_tolerated = row_count <= max(MAX_TOLERATED_ROWS, MAX_TOLERATED_FRACTION * len(records))
    return "warning" if is_archive or records.labels is None or is_tolerated else "error"


def _describe_image(records: Records, index: int) -> str:
    assert records.images is not None
    location = format_location(records, [index])
    return f"{location}: {records.images[index]}" if records.columns.image else location
