"""The single loader for data that a trained model predicts on or explains."""

from functools import partial

from wardround.data.options import DataOptions, DataSource, Purpose
from wardround.data.records import Records
from wardround.errors import DataError, format_list
from wardround.privacy.site_columns import apply_site_columns, load_site_columns
from wardround.study import Study
from wardround.validation.findings import Findings
from wardround.validation.loading import load_validated_records


def load_prediction_input(study: Study, data: DataSource, options: DataOptions, purpose: Purpose) -> Findings:
    """Read and validate `data` for a model of `study`, with the columns that the site's ledger pins."""
    # The rows may be new patients, so only a split column in `data` marks any as held out.
    study, options = apply_site_columns(study.replace(hold_out=0), load_site_columns(study), options)
    check_columns = partial(_check_note_columns, study=study, text_is_explicit=bool(options.columns.text))
    return load_validated_records(data, study, options, purpose, check_columns=check_columns)


def check_has_input(records: Records, study: Study) -> None:
    """Raise `DataError` if `study` reads only notes, and `records` have none."""
    if study.input_names == ("text",) and not study.reports and not (records.notes != "").any():
        raise DataError(f"{records.source} has no notes. Name their column with --text.")


def _check_note_columns(records: Records, study: Study, *, text_is_explicit: bool) -> None:
    """Reject input that would silently be predicted without the notes that the model was trained on."""
    if not study.text or study.reports:
        return
    check_has_input(records, study)
    is_table = bool(records.columns.image or records.columns.text)
    if text_is_explicit or not is_table or len(records.columns.text) >= max(len(study.text.fields), 1):
        return
    expected = study.text.fields or study.columns.text
    raise DataError(
        f"The model reads notes{f' from {format_list(expected, 50)}' if expected else ''}, and {records.source} has "
        f"{f'only {format_list(records.columns.text, 50)}' if records.columns.text else 'no note column'}. "
        "Missing notes change predictions. Name the note columns to use with --text"
        + (', or pass --text "" (in Python, text="") to predict from the images alone.' if study.image else ".")
    )
