"""Find labels that are not in the study, and classes that are too small to learn."""

import difflib
from collections import defaultdict

import numpy as np

from wardround.data.problems import Problem, reject_rows
from wardround.data.records import Records, split_labels
from wardround.errors import format_list
from wardround.study import LABEL_SEPARATOR, Study, normalize_label
from wardround.validation.locations import format_location, get_row_numbers

MIN_PATIENTS_PER_CLASS = 10

# The indices of the records that have each label.
type ClassIndices = dict[str, list[int]]


def group_by_label(records: Records, study: Study | None, *, multi_label: bool) -> ClassIndices:
    """Return the record indices of each label, sorted by label, in the study's spelling where it has one."""
    assert records.labels is not None
    study_spellings = {normalize_label(label): label for label in study.labels} if study else {}
    names = {
        cell: [
            study_spellings.get(normalize_label(name), name)
            for name in (split_labels(cell) if multi_label else [cell])
            if name
        ]
        for cell in set(records.labels)
    }
    classes = defaultdict(list)
    for index, cell in enumerate(records.labels):
        for name in names[cell]:
            classes[name].append(index)
    return dict(sorted(classes.items()))


def find_unknown_labels(records: Records, study: Study) -> list[Problem]:
    classes = group_by_label(records, study, multi_label=study.multi_label)
    unknown = {name: indices for name, indices in classes.items() if name not in study.labels}
    details = [
        f"{name!r}{_suggest_label(name, study)}, in {format_location(records, indices)}"
        for name, indices in unknown.items()
    ]
    remedy = (
        f"The study's labels are {format_list(study.labels, 50)}. Correct the data, name your spellings with "
        "--label-map LOCAL=STUDY, or agree a study that lists them."
    )
    if any(LABEL_SEPARATOR in name for name in unknown):
        remedy += " For several labels in one record, the study needs `multi_label = true`."
    rows = sorted(set(get_row_numbers(records, list(unknown.values()))))
    return reject_rows("A label that is not in the study", rows, remedy, details)


def find_small_classes(records: Records, classes: ClassIndices, study: Study | None) -> list[Problem]:
    is_training = np.ones(len(records), dtype=bool) if records.held_out is None else ~records.held_out
    if not is_training.any():  # a table for evaluation alone
        return []
    patient_counts = {
        name: len(set(records.patients[indices][is_training[indices]])) for name, indices in classes.items()
    }
    problems = []
    if small_classes := {name: count for name, count in patient_counts.items() if count < MIN_PATIENTS_PER_CLASS}:
        details = [
            f"{name!r} has {count} in training; {format_location(records, classes[name])}"
            for name, count in small_classes.items()
        ]
        remedy = (
            f"Under {MIN_PATIENTS_PER_CLASS} patients are too few to learn {format_list(small_classes)} here. "
            "Unless other sites have more, add records, or merge classes with --label-map."
        )
        rows = sorted(set(get_row_numbers(records, [classes[name] for name in small_classes])))
        problems.append(Problem("warning", "A class too small to learn", rows, remedy, details))
    if study and (absent := [label for label in study.labels if label not in classes]):
        remedy = f"No record has {format_list(absent, 50)}. The site still takes part."
        problems.append(Problem("remark", "Labels that this site lacks", (), remedy))
    elif len(classes) == 1:
        remedy = "Such a site can take part in a study, but cannot draft one without --labels."
        problems.append(Problem("warning", "One label only", (), remedy))
    return problems


def _suggest_label(name: str, study: Study) -> str:
    keys = {normalize_label(label): label for label in study.labels}
    matches = difflib.get_close_matches(normalize_label(name), keys, n=1, cutoff=0.7)
    return f" (perhaps {keys[matches[0]]!r})" if matches else ""
