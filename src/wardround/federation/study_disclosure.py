"""What a public study file discloses about the data that it was built from."""

import numpy as np

from wardround.captioning.configuration import check_report_privacy
from wardround.data.records import Records
from wardround.errors import PrivacyError, format_list
from wardround.federation.study_builder import StudyOptions
from wardround.study import Study

MIN_PATIENTS_PER_LABEL = 10


def review_disclosure(study: Study, records: Records, options: StudyOptions, *, labels_given: bool) -> list[str]:
    """Check that `study` may be published, and return the lines of the summary that the user must approve.

    Args:
        study: The result of `build_study`.
        records: The records that it was built from.
        options: The caller's options. The other fields were inferred from `records`.
        labels_given: Whether the caller listed the labels.

    Raises:
        PrivacyError: The study is `private`, and an inferred label has fewer than `MIN_PATIENTS_PER_LABEL` patients.
    """
    check_report_privacy(study.reports, study.privacy)
    # With a column per label, the caller has named every label, whether or not a patient has it.
    labels_given = labels_given or len(records.columns.label_columns) > 1
    if study.privacy.level == "private" and not labels_given:
        _check_label_counts(records, study)
    labels = format_list(study.labels, len(study.labels))
    lines = [f"Labels: {labels}."] if labels_given else []
    lines.append("The study file is public. It takes this from your data:")
    if not labels_given:
        lines.append(
            f"  Labels, as spelled here: {labels}. Each shows that a patient here has it; to give an agreed list, "
            "use --labels."
        )
    lines += [f"  {line}" for line in _list_inferred_fields(study, options)]
    if records.held_out is None and not study.hold_out:
        lines.append("This data marks no test rows, so all of it will train. To hold some out, use --hold-out 0.2.")
    if study.reports:
        location = "on a server of its own" if study.reports.served else "on its own machine"
        lines.append(
            f"The text is generated. Each site runs {study.reports.model} {location}, with this public prompt: "
            f"{study.reports.prompt}"
        )
    return lines


def _check_label_counts(records: Records, study: Study) -> None:
    indicators = records.encode_indicators(study.labels, multi_label=study.multi_label)
    patient_counts = [len(np.unique(records.patients[has_label])) for has_label in indicators.T]
    rare = [label for label, count in zip(study.labels, patient_counts, strict=True) if count < MIN_PATIENTS_PER_LABEL]
    if rare:
        hint = (
            " The table is multi-label: a cell holds a list, or labels separated by `|`." if study.multi_label else ""
        )
        raise PrivacyError(
            f"Fewer than {MIN_PATIENTS_PER_LABEL} patients in {records.source} have {format_list(rare, 50)}. The "
            "study file is public, so a label taken from the data would disclose their diagnosis. Nothing was "
            f"written. Give a list that the sites agreed on with --labels, or merge rare labels with --label-map.{hint}"
        )


def _list_inferred_fields(study: Study, options: StudyOptions) -> list[str]:
    lines = []
    if options.get("multi_label") is None:
        lines.append(f"Multi-label: {'yes, a' if study.multi_label else 'no, no'} record here has several labels.")
    lines.append(f"Inputs: {' and '.join(study.input_names)}.")
    if study.image and not options.get("image_size"):
        lines.append(f"Image size: {study.image.size} pixels, chosen from the encoder and the size of your images.")
    if study.reports:
        lines.append(f"Image size for generated reports: {study.reports.size} pixels.")
    if study.text and study.text.fields:
        lines.append(f"Note fields: {format_list(study.text.fields, len(study.text.fields))}.")
    if columns := study.columns.model_dump(mode="json", exclude_defaults=True):
        lines.append(f"Column names: {', '.join(f'{role} = {name!r}' for role, name in columns.items())}.")
    return lines
