"""Read a table, an image directory or an archive into `Records`. Images are located, but not decoded."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from wardround.data.columns import ColumnResolver, is_default_name
from wardround.data.directories import read_directory
from wardround.data.downloads import download_medmnist, is_medmnist_name
from wardround.data.image_paths import locate_images, matches_dicom_files
from wardround.data.images import is_image
from wardround.data.labels import find_label_columns, infer_multi_label, parse_labels, read_label_cells
from wardround.data.medmnist import read_medmnist
from wardround.data.notes import compose_notes, find_overlong_notes, resolve_note_fields
from wardround.data.options import DEFAULT_OPTIONS, NO_COLUMNS, NO_TEXT, DataOptions, DataSource, Purpose
from wardround.data.patients import UNKNOWN_SPLIT, assign_patients, find_split_patients, merge_repeated_rows
from wardround.data.problems import Problem, raise_errors, reject_rows
from wardround.data.records import Records
from wardround.data.splits import compute_study_hold_out
from wardround.data.table import Table
from wardround.data.table_io import read_cells
from wardround.data.values import (
    IS_TEST_BY_SPLIT,
    create_placeholder_id,
    format_row_numbers,
    to_object_array,
    unify_spellings,
)
from wardround.errors import ConfigurationError, DataError, format_list
from wardround.log import get_logger
from wardround.study import Columns, Study, normalize_label

logger = get_logger(__name__)

NO_NOTES = "No column of notes"

type ImageMode = Literal["required", "optional", "ignored"]
type NoteMode = Literal["search", "named", "ignored"]


def read_study_records(
    data: DataSource,
    study: Study,
    options: DataOptions = DEFAULT_OPTIONS,
    purpose: Purpose = Purpose.TRAINING,
    *,
    problems: list[Problem] | None = None,
) -> Records:
    """Call `read_records` with a study's inputs, labels and hints, and apply its `hold_out` if no split is marked."""
    if study.reports and options.columns.text:
        raise ConfigurationError("This study's text is generated from the images. Leave out --text.")
    records = read_records(
        data,
        options,
        purpose,
        hints=study.columns,
        images="required" if study.image or study.reports else "ignored",
        notes="search" if study.text and not study.reports else "ignored",
        text_fields=study.text.fields if study.text else (),
        multi_label=study.multi_label,
        study_labels=study.labels,
        problems=problems,
    )
    if study.extra_inputs:
        records = replace(records, extra_cells=_read_extra_cells(data, study, records))
    if purpose.reads_labels and study.hold_out and records.held_out is None:
        return replace(records, held_out=compute_study_hold_out(records, study))
    return records


def read_records(
    data: DataSource,
    options: DataOptions = DEFAULT_OPTIONS,
    purpose: Purpose = Purpose.TRAINING,
    *,
    hints: Columns = NO_COLUMNS,
    images: ImageMode = "optional",
    notes: NoteMode = "named",
    text_fields: Sequence[str] = (),
    multi_label: bool | None = None,
    study_labels: Sequence[str] = (),
    problems: list[Problem] | None = None,
) -> Records:
    """Read a site's data.

    Args:
        data: A table, an image directory, an image, or a MedMNIST archive or name.
        options: The caller's options. The columns that they name must exist.
        purpose: Selects whether labels, patients, splits and sites are read and validated.
        hints: Column names to use if the table has them. Other columns are found by their default names.
        images: "optional" requires an image column only if there is no note column.
        notes: "named" reads only the columns in `options`. "search" also tries hints and default names.
        text_fields: The study's names for the fields of a note.
        multi_label: Whether a record may have several labels; None infers it from the data.
        study_labels: The spellings that labels are converted to.
        problems: Receives the problems of single rows, which are kept. With None, they are raised or logged.

    Returns:
        The records in input order. If `purpose.requires_labels`, empty rows are dropped and repeated rows merged.
    """
    if options.columns.text == NO_TEXT:
        options, notes = options.replace_columns(text=()), "ignored"
    path = _resolve_path(Path(data).expanduser()) if isinstance(data, str | os.PathLike) else None
    source = str(path or "The DataFrame")
    new_problems: list[Problem] = []
    label_problems = new_problems if purpose.requires_labels else []
    try:
        if path and (path.is_dir() or path.suffix.lower() == ".npz" or is_image(path)):
            records = _read_images(path, options.columns, purpose, images, notes, label_problems)
        else:
            table = read_cells(data, [*options.columns.column_names, *hints.column_names, *text_fields])
            if purpose.requires_labels:
                table = table.take((table.cells != "").any(axis=1))
            elif not purpose.reads_labels:
                _warn_about_gaps(table, source)
            resolver = ColumnResolver(source, table.columns, options.columns, hints, options.pinned_patient)
            search_roots = path.parent if path else Path(), options.image_root
            fields = {} if notes == "ignored" else resolve_note_fields(resolver, text_fields, search=notes == "search")
            columns = Columns(text=tuple(fields))
            if images != "ignored":
                required = images == "required" or not fields
                image_column = _find_image_column(resolver, table, *search_roots, required=required)
                columns = Columns(image=image_column, text=columns.text)
            if purpose.reads_labels:
                columns = _add_label_columns(columns, resolver, required=purpose.requires_labels)
            records = _create_records(table, source, columns, compose_notes(table, fields), new_problems)
            if columns.image:
                references, rows = table[columns.image].tolist(), table.rows.tolist()
                paths = locate_images(references, rows, *search_roots, new_problems, is_release=purpose.is_release)
                records = replace(records, images=to_object_array(paths))
            if purpose.reads_labels:
                records = _read_label_columns(records, table, multi_label, label_problems)
                is_named = resolver.find_named_patient() is not None
                records = assign_patients(records, table, label_problems, is_named=is_named)
                if (
                    purpose.is_release
                    and columns.patient
                    and not (is_named or is_default_name(columns.patient, "patient"))
                ):
                    new_problems += find_split_patients(records)
    except OSError as error:
        raise DataError(f"{error.filename or source} cannot be read: {error.strerror}. Check access.") from None

    if notes == "search" and not records.columns.text:
        remedy = "The records are used without notes. In a table, name the column with --text."
        new_problems.append(Problem("warning", NO_NOTES, (), remedy))
    if records.labels is not None:
        label_map = options.columns.label_map or hints.label_map
        labels = parse_labels(records.labels, label_map, multi_label, study_labels)
        records = replace(records, labels=labels, columns=records.columns.model_copy(update={"label_map": label_map}))
        if purpose.requires_labels:
            new_problems += _find_empty_labels(records)
            if records.columns.image:
                records = merge_repeated_rows(records, new_problems, multi_label=infer_multi_label(labels, multi_label))
    if problems is None:
        raise_errors(source, new_problems)
        for problem in new_problems:
            logger.warning(f"{source}: {problem}")
    else:
        problems += new_problems
    return records


def read_extra_columns(data: DataSource, names: Iterable[str], records: Records, option: str) -> dict[str, np.ndarray]:
    """Read more columns of the table `data`, from which `records` were read.

    Args:
        data: The table.
        names: The columns to read.
        records: Selects the rows.
        option: The option that gave `names`, for error messages.

    Returns:
        (records,) cells for each of `names`.
    """
    if not (names := list(names)):
        return {}
    if not (records.columns.image or records.columns.text):
        raise ConfigurationError(f"{records.source} is not a table, so it has no columns. Leave out --{option}.")
    table = read_cells(data, records.columns.column_names)
    table = table.take(np.searchsorted(table.rows, records.rows))
    resolver = ColumnResolver(records.source, table.columns, NO_COLUMNS, NO_COLUMNS)
    return {name: table[resolver.require_column(name, option)] for name in names}


def _read_extra_cells(data: DataSource, study: Study, records: Records) -> np.ndarray:
    """Return (records,) each row's {column: text} for the columns of `study.extra_inputs`."""
    names = [name for spec in study.extra_inputs.values() for name in spec.columns]
    try:
        columns = read_extra_columns(data, names, records, "input")
    except (ConfigurationError, DataError):
        raise DataError(
            f"{records.source} must be a table with one of each of the columns {format_list(names, 50)}, which the "
            "study's extra_inputs read. Add them, with empty cells for missing values."
        ) from None
    return to_object_array(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def read_identifiers(data: DataSource, records: Records, hints: Columns, options: DataOptions) -> dict[str, np.ndarray]:
    """Read the row number, patient id and image reference of every row of a table, including skipped rows.

    Args:
        data: The table that `records` were read from.
        records: The records read for prediction.
        hints: The study's column hints, or the site's pinned columns.
        options: The options that `records` were read with.

    Returns:
        (rows,) arrays "row", "patient" and "image", with cells as the table has them. Prediction needs no patient
        column, so one that is missing or ambiguous is omitted, as is the image column of a model without images.
    """
    table = read_cells(data, records.columns.column_names)
    named_columns = Columns(image=records.columns.image, patient=options.columns.patient)
    resolver = ColumnResolver(records.source, table.columns, named_columns, hints, options.pinned_patient)
    identifiers = {"row": table.rows}
    for role in ("patient", "image"):
        with suppress(DataError):
            if column := (role == "patient" and resolver.find_named_patient()) or resolver.find_column(role):
                identifiers[role] = table[column]
    return identifiers


def _resolve_path(path: Path) -> Path:
    if os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it never raises
        return path
    if is_medmnist_name(str(path)):
        return download_medmnist(str(path))
    raise DataError(f"There is no file or directory at {path}. Check the path.")


def _warn_about_gaps(table: Table, source: str) -> None:
    """Warn about skipped empty rows, which misalign an output that is pasted beside its input."""
    if len(table) and len(gaps := np.setdiff1d(np.arange(table.header_row + 1, table.rows[-1]), table.rows)):
        logger.warning(
            f"{source} has no record in {format_row_numbers(gaps, 5)}, and the output has no line there. Delete such "
            "rows before you align the two tables, or join them by row number."
        )


def _read_images(
    path: Path, columns: Columns, purpose: Purpose, images: ImageMode, notes: NoteMode, problems: list[Problem]
) -> Records:
    """Read an input without a table: a directory, one image or an archive."""
    if flags := [f"--{role}" for role, name in columns if name and role not in ("label_map", "one_row_per_patient")]:
        raise ConfigurationError(f"{path} is not a table, so it has no columns. Leave out {', '.join(flags)}.")
    if images == "ignored" and notes == "search":
        raise DataError(f"{path} contains only images, and notes are needed. Give a table with a text column.")
    is_archive = path.is_file() and path.suffix.lower() == ".npz"
    read = read_medmnist if is_archive else partial(read_directory, is_release=purpose.is_release)
    try:
        records = read(path, labels=purpose.reads_labels)
    except DataError:
        if purpose is not Purpose.EXPLANATION:
            raise
        records = read(path, labels=False)
    if images == "ignored":
        records = replace(records, images=None)
    if purpose.reads_labels and not is_archive:
        return assign_patients(records, None, problems, is_named=False)
    return records


def _find_image_column(
    resolver: ColumnResolver, table: Table, table_directory: Path, image_root: Path | None, *, required: bool
) -> str | None:
    if column := resolver.find_column("image"):
        return column
    # RSNA has no image column, and names each DICOM file after its patient.
    column = resolver.match_column("patient_id")
    if column and matches_dicom_files(table[column].tolist(), table_directory, image_root):
        return column
    if required:
        raise DataError(
            f"{resolver.source} has no image column with a default name. {resolver.format_remedy('image')} "
            "Notes alone need --text, and a study without images."
        )
    return None


def _add_label_columns(columns: Columns, resolver: ColumnResolver, *, required: bool) -> Columns:
    """Return `columns` with the label, patient, split and site columns. `required` applies to the label."""
    label, hint = find_label_columns(resolver, required=required), resolver.hints.label
    uses_hint = isinstance(label, tuple) or (isinstance(hint, str) and resolver.match_column(hint) == label)
    uncertain = resolver.named_columns.uncertain or (resolver.hints.uncertain if uses_hint else None)
    columns = columns.model_copy(update={"label": label, "uncertain": uncertain})
    if overlap := [name for name in columns.label_columns if name in columns.text]:
        raise DataError(
            f"The column {overlap[0]!r} of {resolver.source} is both the label and text, which would leak the label "
            "to the model. Name another column with --text or --label."
        )
    split, site = resolver.find_column("split"), resolver.find_column("site")
    if not (patient := resolver.find_named_patient()):
        patient = resolver.find_column("patient")
        if patient in (columns.image, *columns.label_columns, split, *columns.text):  # a hint gives no second role
            patient = resolver.find_by_default_name("patient")
    return columns.model_copy(update={"patient": patient, "split": split, "site": site})


def _create_records(table: Table, source: str, columns: Columns, notes: list[str], problems: list[Problem]) -> Records:
    """Return records with notes and placeholder patient ids."""
    if not table.cells.size:
        raise DataError(f"{source} has a header but no rows. Give a table with one row per record.")
    rows = table.rows.tolist()
    problems += find_overlong_notes(notes, rows)
    patients = to_object_array(map(create_placeholder_id, rows))
    return Records(source, columns, np.array(rows), patients, to_object_array(notes))


def _read_label_columns(records: Records, table: Table, multi_label: bool | None, problems: list[Problem]) -> Records:
    """Return `records` with the label cells, split and sites that the table has."""
    columns = records.columns
    return replace(
        records,
        labels=read_label_cells(table, columns, multi_label, problems) if columns.label else None,
        held_out=_read_test_mask(table, columns.split, problems) if columns.split else None,
        sites=_read_sites(table, columns.site, problems) if columns.site else None,
    )


def _find_empty_labels(records: Records) -> list[Problem]:
    if records.columns.has_indicators:  # `read_label_cells` has reported those rows
        return []
    column = records.columns.label
    remedy = f"Fill in the column {column!r}, or remove these rows. A record with no finding needs a label too."
    return reject_rows("An empty label", records.rows[records.labels == ""].tolist(), remedy)


def _read_sites(table: Table, column: str, problems: list[Problem]) -> np.ndarray:
    remedy = f"Fill in the column {column!r}, or remove these rows."
    problems += reject_rows("An empty site", table.rows[table[column] == ""].tolist(), remedy)
    return unify_spellings(table[column].tolist())


def _read_test_mask(table: Table, column: str, problems: list[Problem]) -> np.ndarray:
    cells = table[column]
    is_test = {value: IS_TEST_BY_SPLIT.get(normalize_label(value)) for value in dict.fromkeys(cells)}
    unknown_values = [value for value in is_test if is_test[value] is None]
    remedy = f"In the column {column!r}, write train, val or test instead of {format_list(unknown_values)}."
    problems += reject_rows(UNKNOWN_SPLIT, table.rows[[is_test[value] is None for value in cells]].tolist(), remedy)
    return np.array([is_test[value] is True for value in cells])
