"""Run every check on a site's records, and hold the results."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from wardround.data.label_masking import LabelMasker
from wardround.data.labels import infer_multi_label
from wardround.data.options import DEFAULT_OPTIONS, DataOptions, Purpose
from wardround.data.problems import Problem
from wardround.data.records import Records
from wardround.data.splits import compute_test_mask
from wardround.study import ImageSpec, Study
from wardround.validation.images import (
    DuplicateGroups,
    find_duplicate_images,
    find_unusable_images,
    group_identical_images,
)
from wardround.validation.labels import find_small_classes, find_unknown_labels, group_by_label
from wardround.validation.notes import LABEL_IN_NOTE, find_labels_in_notes, find_leaking_words, find_missing_notes
from wardround.validation.pixel_digests import compute_pixel_digests
from wardround.validation.release import find_shared_images, find_unidentified_records
from wardround.validation.text_score import TextScore, compute_text_score

SEVERITIES = ("error", "warning", "remark")
MAX_MASKED_LABELS = 1000  # more are a column of ids or free text, and are not searched for in notes


@dataclass(frozen=True, eq=False)
class Findings:
    """The results of the checks. `rows`, `skipped` and `notes` are named like their keys in `summary()`.

    Attributes:
        records: The usable records.
        input_records: All records that were read.
        problems: Sorted by decreasing severity.
        rows: The number of input rows.
        kept: (input_records,) whether each is in `records`. In prediction there is one per input row.
        skipped: The number of invalid rows that are not in `records`.
        copies: The row numbers of each group of identical images.
        notes: The accuracy of a classifier on the notes alone, if it was computed.
    """

    records: Records
    input_records: Records
    problems: list[Problem]
    rows: int
    kept: np.ndarray
    skipped: int
    copies: DuplicateGroups
    notes: TextScore | None

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def warnings(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "warning"]

    def __str__(self) -> str:
        columns, error_count, warning_count = self.records.columns, len(self.errors), len(self.warnings)
        names = [f"{role} {name!r}" for role, name in columns if name and isinstance(name, str)]
        names += [f"label {name!r}" for name in columns.label_columns if isinstance(columns.label, tuple)]
        names += [f"text {name!r}" for name in columns.text]
        counts = f"{error_count} error{'s' * (error_count != 1)}, {warning_count} warning{'s' * (warning_count != 1)}"
        paragraphs = [
            f"{self.records.source}: {self.rows:,} rows." + f" Columns: {', '.join(names)}." * bool(names),
            *(f"{problem.severity.capitalize()}: {problem}" for problem in self.problems),
            str(self.notes or ""),
            f"{counts if error_count or warning_count else 'No problems found'}. "
            f"{len(self.records):,} records can be used."
            + " Fix the others, or omit them with --skip-bad-rows."
            * any(error.refused and error.is_skippable for error in self.errors),
        ]
        return "\n\n".join(filter(None, paragraphs))

    def compute_test_mask(self, seed: int) -> np.ndarray:
        """Return the (records,) test mask that the data marks, or draw one that separates no identical images."""
        return compute_test_mask(replace(self.records, patients=self._merge_linked_patients()), seed)

    def summary(self) -> dict[str, Any]:
        """Return JSON that may be published: counts and fixed phrases, with no note, path, id or row number."""
        stating_count = sum(len(problem.rows) for problem in self.problems if problem.kind == LABEL_IN_NOTE)
        note_count = int((self.records.notes != "").sum())
        has_ids = self.records.has_patient_ids
        unit = ("patient" if has_ids else "record") + " or duplicate image" * (self.records.images is not None)
        caveat = "" if has_ids else " The data has no patient ids, so a patient may be."
        return {
            "rows": self.rows,
            "records": len(self.records),
            "skipped": self.skipped,
            "problems": [
                {
                    "severity": problem.severity,
                    "kind": problem.kind,
                    "count": len(problem.rows),
                    "summary": _summarize_problem(problem),
                }
                for problem in self.problems
            ],
            "notes": self.notes and asdict(self.notes) | {"stating_label": stating_count, "with_note": note_count},
            "split": f"No {unit} is in both training and test.{caveat}",
        }

    def _merge_linked_patients(self) -> np.ndarray:
        """Return (records,) patient ids in which patients who share an image have one id (union-find)."""
        patient_by_row = dict(zip(self.records.rows.tolist(), self.records.patients, strict=True))
        parents: dict[str, str] = {}

        def find_root(patient: str) -> str:
            while patient in parents:
                parents[patient] = parents.get(parents[patient], parents[patient])  # path halving
                patient = parents[patient]
            return patient

        for rows in self.copies:
            group = sorted({find_root(patient_by_row[row]) for row in rows if row in patient_by_row})
            parents |= dict.fromkeys(group[1:], group[0])
        return np.array([find_root(patient) for patient in self.records.patients], dtype=object)


def check_records(
    records: Records,
    study: Study | None,
    read_problems: list[Problem],
    options: DataOptions = DEFAULT_OPTIONS,
    purpose: Purpose = Purpose.TRAINING,
    *,
    multi_label: bool | None = None,
    will_encode: bool = False,
) -> Findings:
    """Run the checks that `purpose` calls for.

    Args:
        records: The records as they were read.
        study: The study that they must fit, if any.
        read_problems: The problems found while reading them.
        options: Provides `skip_bad_rows` and `one_row_per_patient`.
        purpose: Selects the checks.
        multi_label: Without a study, whether a record may have several labels; None infers it from the data.
        will_encode: Whether encoding follows. Large images then stay decoded, and notes are scored only if they leak.
    """
    checks_content = purpose is not Purpose.DRAFTING or options.skip_bad_rows
    labels = records.labels if checks_content and purpose.requires_labels else None
    problems, duplicates, text_score = list(read_problems), [], None
    if checks_content and records.images is not None:
        size = study.image.size if study and study.image else ImageSpec.model_fields["size"].default
        digests = compute_pixel_digests(list(records.images), size, cache_decoded=will_encode)
        problems += find_unusable_images(replace(records, labels=labels), digests)
        if labels is not None:
            duplicates = group_identical_images(digests)
            is_private = purpose.is_release or bool(study and study.privacy.level == "private")
            problems += find_duplicate_images(
                records, duplicates, is_private=is_private, drop_across_splits=not purpose.is_release
            )
            problems += find_shared_images(records, duplicates) if purpose.is_release else []
    if labels is not None and study:
        problems += find_unknown_labels(records, study)

    blocking = [problem for problem in problems if options.skip_bad_rows or problem.severity == "error"]
    rejected_rows = {row for problem in blocking for row in problem.refused}
    excluded_rows = {row for problem in problems for row in problem.left_out}
    kept = ~np.isin(records.rows, list(rejected_rows | excluded_rows))
    usable_records = records if kept.all() else records.take(kept)
    if labels is not None:
        problems += find_unidentified_records(
            usable_records, is_private=purpose.is_release, one_row_per_patient=options.columns.one_row_per_patient
        )
        # The remaining checks cover every row, so that fixing the errors reveals no new problem.
        multi_label = study.multi_label if study else infer_multi_label(labels, multi_label)
        classes = group_by_label(records, study, multi_label=multi_label)
        classes = {label: indices for label, indices in classes.items() if not study or label in study.labels}
        problems += find_small_classes(records, classes, study) if purpose.is_training else []
        problems += find_missing_notes(records)
        if records.columns.text and len(classes) <= MAX_MASKED_LABELS:
            masker = LabelMasker.from_study(study) if study else LabelMasker(classes, fields=records.columns.text)
            is_masked = study.text.mask if study and study.text else True
            leaks = find_labels_in_notes(records, classes, masker, is_masked=is_masked)
            leaks += find_leaking_words(records, classes, masker) if purpose.is_training else []
            problems += leaks
            if purpose.is_training and (leaks or not will_encode):
                # Before encoding, only the hashed words are scored, so that no note is encoded twice.
                text_score = compute_text_score(records.take(labels != ""), masker, None if will_encode else study)
    return Findings(
        records=usable_records,
        input_records=records,
        problems=sorted(problems, key=lambda problem: SEVERITIES.index(problem.severity)),
        rows=len(excluded_rows.union(records.rows.tolist())),
        kept=kept,
        skipped=len(rejected_rows),
        copies=[records.rows[group].tolist() for group in duplicates],
        notes=text_score,
    )


def _summarize_problem(problem: Problem) -> str:
    return f"{problem.headline}." + f" {len(problem.left_out):,} left out." * bool(problem.left_out)
