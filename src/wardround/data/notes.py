"""Compose each record's note from one or more text columns."""

import re
from collections.abc import Sequence

from wardround.data.columns import ColumnResolver, normalize_column_name
from wardround.data.problems import Problem, reject_rows
from wardround.data.table import Table
from wardround.errors import DataError, format_list
from wardround.log import get_logger

logger = get_logger(__name__)

MAX_NOTE_CHARACTERS = 100_000  # about thirty pages

# 1.200 and 1,200 are unchanged: each means 1200 in some locale.
_DECIMAL = re.compile(r"(?!-?[1-9]\d{0,2}[.,]\d{3}$)-?\d+[.,]\d+")

# Maps each text column, in the note's order, to its field name in the note ("" for none).
type NoteFields = dict[str, str]


def resolve_note_fields(resolver: ColumnResolver, fields: Sequence[str], *, search: bool) -> NoteFields:
    """Select the text columns.

    Args:
        resolver: Finds the table's columns. A name such as "age,sex" is a list unless a column has that name.
        fields: The study's field names.
        search: If the caller named no column, whether to try the hints, `fields` and the default names.
    """
    if resolver.named_columns.text:
        names = [
            name
            for named in resolver.named_columns.text
            for name in ([named] if resolver.match_column(named) else named.split(","))
        ]
        columns = list(dict.fromkeys(resolver.require_column(name, "text") for name in names))
        return _pair_fields(columns, fields, resolver.source)
    if not search:
        return {}
    candidates = [
        _pair_fields(names, fields, resolver.source)
        for names in (resolver.hints.text, fields)
        if _can_pair_fields(names, fields)
    ]
    if candidate := max(
        candidates, key=lambda candidate: sum(bool(resolver.match_column(name)) for name in candidate), default={}
    ):
        present = {column: field for name, field in candidate.items() if (column := resolver.match_column(name))}
        if present and (absent := [name for name in candidate if not resolver.match_column(name)]):
            logger.warning(
                f"{resolver.source} has no column {format_list(absent)}; its notes omit those fields. See --text."
            )
        if present:
            return present
    default_column = resolver.find_by_default_name("text")
    return _pair_fields([default_column], fields, resolver.source) if default_column else {}


def compose_notes(table: Table, note_fields: NoteFields) -> list[str]:
    """Return one note per row, such as "age: 80; sex: male"; "" where every field is empty."""
    if not note_fields:
        return [""] * len(table)
    prefixes = [f"{field}: " if field else "" for field in note_fields.values()]
    return [
        "; ".join(prefix + _normalize_number(value) for prefix, value in zip(prefixes, row, strict=True) if value)
        for row in zip(*(table[column] for column in note_fields), strict=True)
    ]


def find_overlong_notes(notes: Sequence[str], rows: Sequence[int]) -> list[Problem]:
    overlong = [row for row, note in zip(rows, notes, strict=True) if len(note) > MAX_NOTE_CHARACTERS]
    kind = f"A note over the limit of {MAX_NOTE_CHARACTERS:,} characters"
    return reject_rows(kind, overlong, "Keep the part that concerns this record.")


def _normalize_number(value: str) -> str:
    """Remove a decimal's trailing zeros and convert its comma, since these depend on the exporting program."""
    return value.replace(",", ".").rstrip("0").removesuffix(".") if _DECIMAL.fullmatch(value) else value


def _can_pair_fields(columns: Sequence[str], fields: Sequence[str]) -> bool:
    """Return whether `columns` can be paired with `fields` unambiguously."""
    by_name = set(map(normalize_column_name, columns)) <= set(map(normalize_column_name, fields))
    return by_name or not fields or len(columns) in (1, len(fields))


def _pair_fields(columns: Sequence[str], fields: Sequence[str], source: str) -> NoteFields:
    """Pair columns with the study's fields by name, and the remaining ones by position."""
    if not _can_pair_fields(columns, fields):
        raise DataError(
            f"The study's notes have the fields {format_list(fields)}, which do not match the text columns "
            f"{format_list(columns)} of {source}. Give --text once for each field, in the study's order."
        )
    fields = fields or columns
    by_key = {normalize_column_name(column): column for column in reversed(columns)}
    paired = {field: by_key[normalize_column_name(field)] for field in fields if normalize_column_name(field) in by_key}
    if len(columns) == 1 and (len(fields) == 1 or not paired):
        if len(fields) > 1:
            logger.warning(
                f"The study's notes have the fields {format_list(fields)}; {source} gives {columns[0]!r} instead."
            )
        return {columns[0]: ""}
    unpaired_columns = (column for column in columns if column not in paired.values())
    return {column: field for field in fields if (column := paired.get(field) or next(unpaired_columns, None))}
