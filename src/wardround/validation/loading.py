"""The loader of every command that reads a site's data."""

from collections.abc import Callable

from wardround.data.options import DataOptions, DataSource, Purpose
from wardround.data.problems import Problem, raise_errors
from wardround.data.reader import NO_NOTES, read_records, read_study_records
from wardround.data.records import Records
from wardround.errors import DataError
from wardround.log import get_logger
from wardround.study import Study
from wardround.validation.findings import Findings, check_records

logger = get_logger(__name__)


def load_validated_records(
    data: DataSource,
    study: Study | None,
    options: DataOptions,
    purpose: Purpose,
    *,
    multi_label: bool | None = None,
    check_columns: Callable[[Records], None] | None = None,
) -> Findings:
    """Read and validate `data`, and log the warnings. No note is quoted.

    Args:
        data: A table, an image directory, an image, or a MedMNIST archive or name.
        study: Selects the inputs and labels. Without one, `Purpose.PREDICTION` reads only the images.
        options: The caller's options.
        purpose: Selects the columns to read and the checks to run.
        multi_label: Without a study, whether a record may have several labels; None infers it from the data.
        check_columns: May reject the parsed records before any image is decoded.

    Returns:
        The findings, whose `records` are the valid ones in input order.

    Raises:
        DataError: Lists every error that `options.skip_bad_rows` does not cover.
    """
    problems: list[Problem] = []
    is_images_only = not study and purpose is Purpose.PREDICTION
    if study:
        records = read_study_records(data, study, options, purpose, problems=problems)
    elif is_images_only:
        records = read_records(data, options, purpose, images="required", notes="ignored", problems=problems)
    else:
        records = read_records(data, options, purpose, multi_label=multi_label, problems=problems)
    if check_columns:
        check_columns(records)
    findings = check_records(
        records, study, problems, options, purpose, multi_label=multi_label, will_encode=not is_images_only
    )
    _raise_errors(findings, options.skip_bad_rows)
    _log_warnings(findings, options.skip_bad_rows)
    return findings


def check_data(
    data: DataSource, study: Study | None, options: DataOptions, *, multi_label: bool | None = None
) -> Findings:
    """Run the checks of `load_validated_records` for training, but return the errors in rows instead of raising.

    Without a study, the labels are those of the data, and notes are searched for by their default names.
    """
    problems: list[Problem] = []
    purpose = Purpose.RELEASE if study and study.privacy.level == "private" else Purpose.TRAINING
    if study:
        records = read_study_records(data, study, options, purpose, problems=problems)
    else:
        records = read_records(data, options, notes="search", multi_label=multi_label, problems=problems)
        problems = [problem for problem in problems if problem.kind != NO_NOTES]
    return check_records(records, study, problems, options, purpose, multi_label=multi_label)


def _raise_errors(findings: Findings, skip_bad_rows: bool) -> None:
    source = findings.records.source
    if not len(findings.records):
        raise_errors(source, findings.errors)
        raise DataError(f"{source} has no usable row. Run `wardround check` on it to list the causes.")
    errors = [error for error in findings.errors if not (skip_bad_rows and error.is_skippable)]
    can_skip = all(error.is_skippable for error in errors)
    raise_errors(source, errors, "To continue without these rows, pass --skip-bad-rows." * can_skip)


def _log_warnings(findings: Findings, skip_bad_rows: bool) -> None:
    for problem in findings.problems:
        if skip_bad_rows and problem.refused:
            logger.warning(f"Skipped: {problem}")
        elif problem.severity != "remark" or problem.left_out:
            prefix = "Remark" if problem.severity == "remark" else "Warning"
            logger.warning(f"{prefix}: {problem.headline}. {problem.remedy}")
    if findings.notes:
        logger.warning(str(findings.notes))
    if findings.skipped:
        logger.warning(f"Skipped {findings.skipped:,} of {findings.rows:,} rows.")
    if any(problem.rows for problem in findings.warnings):
        logger.warning("`wardround check` lists the rows.")
