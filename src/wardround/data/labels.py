"""Parse label cells, from one column or from one indicator column per label."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from wardround.data.columns import ColumnResolver
from wardround.data.problems import Problem, reject_rows
from wardround.data.records import split_labels
from wardround.data.table import Table
from wardround.data.values import to_object_array, unify_spellings
from wardround.errors import DataError, format_list
from wardround.study import LABEL_SEPARATOR, Columns, normalize_label

# The multi-label cell of a record in which every label is absent. An empty cell is a missing value.
NO_LABELS = LABEL_SEPARATOR
INDICATOR_STATES = {
    **dict.fromkeys(("1", "true", "yes"), "present"),
    **dict.fromkeys(("0", "false", "no", ""), "absent"),
    "-1": "uncertain",
}

_QUOTED_ITEM = re.compile(r"""(?:np\.str_\()?(?:'([^']*)'|"([^"]*)")\)?""")
_QUOTED_LIST = re.compile(rf"[\[({{]\s*(?:{_QUOTED_ITEM.pattern}[,\s]*)+[\])}}]")
_UNQUOTED_LIST = re.compile(r"\[([^\[\]]*)\]")


def find_label_columns(resolver: ColumnResolver, *, required: bool) -> str | tuple[str, ...] | None:
    """Resolve the label column, or the indicator columns.

    Args:
        resolver: Finds the table's columns. A name such as "a,b" is a list unless a column has that name.
        required: Whether a table without labels is an error.

    Returns:
        One column name, a tuple of two or more indicator column names, or None.
    """
    named, hinted = resolver.named_columns.label, resolver.hints.label
    if isinstance(named, str) and not resolver.match_column(named):
        named = tuple(named.split(","))
    if isinstance(named, tuple):
        columns = tuple(dict.fromkeys(resolver.require_column(name, "label") for name in named))
        return columns if len(columns) > 1 else columns[0]
    if named is None and isinstance(hinted, tuple):
        missing = [name for name in hinted if not resolver.match_column(name)]
        if not missing:
            return tuple(resolver.require_column(name, "label") for name in hinted)
        if required and len(missing) < len(hinted):
            raise DataError(
                f"{resolver.source} has some of the study's label columns, but not {format_list(missing, 50)}. "
                "Add those columns, or give --label once for each label column of this table."
            )
        resolver = replace(resolver, hints=resolver.hints.model_copy(update={"label": None}))
    column = resolver.find_column("label")
    if required and column is None:
        raise DataError(
            f"{resolver.source} has no label column with a default name. {resolver.format_remedy('label')} "
            "If there is one 0/1 column per label, give --label once for each."
        )
    return column


def read_label_cells(table: Table, columns: Columns, multi_label: bool | None, problems: list[Problem]) -> np.ndarray:
    """Read each row's label cell, joining indicator columns into one.

    Args:
        table: The site's table.
        columns: The resolved columns. A single label column is an indicator if `columns.uncertain` is set.
        multi_label: False requires exactly one present indicator per row.
        problems: Receives an error for the rows whose labels cannot be read.

    Returns:
        (rows,) cells such as "a|b", `NO_LABELS` where every indicator is absent, and "" where the row is refused.
    """
    names = columns.label_columns
    if not columns.has_indicators:
        return table[names[0]]
    cells = np.column_stack([table[name] for name in names])
    states = {cell: INDICATOR_STATES.get(re.sub(r"(?<=\d)[.,]0+$", "", cell.casefold())) for cell in set(cells.flat)}

    def match_state(expected: str | None) -> np.ndarray:
        return np.isin(cells, to_object_array(cell for cell, state in states.items() if state == expected))

    invalid, uncertain = match_state(None), match_state("uncertain")
    present = match_state("present") | (uncertain & (columns.uncertain == "present"))
    is_rejected = invalid.any(axis=1)
    details = [
        f"row {table.rows[row]}: {names[column]!r} is {cells[row, column][:50]!r}"
        for row, column in np.argwhere(invalid)
    ]
    remedy = "In a column per label, write 1 for present, 0 or nothing for absent, and -1 for uncertain."
    problems += reject_rows("An invalid label indicator", table.rows[is_rejected].tolist(), remedy, details)
    if columns.uncertain is None:
        remedy = "Choose how to read -1 with --uncertain present or --uncertain absent."
        problems += reject_rows("An uncertain label", table.rows[uncertain.any(axis=1)].tolist(), remedy)
        is_rejected |= uncertain.any(axis=1)
    if len(names) == 1:
        return np.where(is_rejected, "", np.where(present[:, 0], "1", "0")).astype(object)
    if multi_label is False:
        miscounted = (present.sum(axis=1) != 1) & ~is_rejected
        remedy = f"Exactly one of {format_list(names, 50)} must be 1, unless the study has `multi_label = true`."
        problems += reject_rows("No label or several labels", table.rows[miscounted].tolist(), remedy)
        is_rejected |= miscounted
    labels = to_object_array(names)
    return to_object_array(
        "" if rejected else join_labels(labels[row]) for row, rejected in zip(present, is_rejected, strict=True)
    )


def infer_multi_label(cells: Sequence[str] | np.ndarray, multi_label: bool | None) -> bool:
    """Return `multi_label` or, if it is None, whether any cell contains several labels."""
    return any(LABEL_SEPARATOR in cell for cell in set(cells)) if multi_label is None else multi_label


def parse_labels(
    cells: Sequence[str] | np.ndarray,
    label_map: Mapping[str, str],
    multi_label: bool | None,
    study_labels: Sequence[str] = (),
) -> np.ndarray:
    """Map label cells to one spelling of each label.

    Args:
        cells: (records,) cells as the site wrote them: "a", "a|b", or a serialized list such as "['a', 'b']".
        label_map: The site's spellings, mapped to the study's.
        multi_label: Whether a cell may contain several labels; None if no study or option decides.
        study_labels: The study's spellings. With them, each cell is read independently of the others. Without them,
            a label takes its most frequent spelling.

    Returns:
        (records,) cells with labels joined as "a|b"; "" where the label is missing.
    """
    targets = {normalize_label(source): target for source, target in label_map.items()}
    study_spellings = {normalize_label(label): label for label in study_labels}

    def split_cell(cell: str) -> list[str]:
        return split_labels(cell) if multi_label is not False else [cell] if cell else []

    def parse_cell(cell: str) -> list[str]:
        is_label = normalize_label(cell) in targets or normalize_label(cell) in study_spellings
        items = [cell] if is_label else _parse_list(cell)
        parts = items if is_label else [part for item in items for part in split_cell(item)]
        return [name for part in parts for name in split_cell(targets.get(normalize_label(part), part))]

    names = {cell: parse_cell(cell) for cell in set(cells)}
    all_names = [name for cell in cells for name in names[cell]]
    if study_labels:
        spelling = {name: study_spellings.get(normalize_label(name), " ".join(name.split())) for name in set(all_names)}
    else:
        spelling = dict(zip(all_names, unify_spellings(all_names), strict=True))
        if multi_label is not False:
            _check_separator(set(spelling.values()))
    joined = {cell: join_labels([spelling[name] for name in parsed]) for cell, parsed in names.items() if parsed}
    return to_object_array(joined.get(cell, NO_LABELS if cell == NO_LABELS else "") for cell in cells)


def join_labels(names: Sequence[str] | np.ndarray, default: str = NO_LABELS) -> str:
    """Join the distinct `names` into one cell, such as "a|b". Return `default` if there are none."""
    return LABEL_SEPARATOR.join(dict.fromkeys(names)) or default


def _parse_list(cell: str) -> list[str]:
    """Return the items of a list as Python, NumPy, JSON or Spark serializes it; any other cell is one item."""
    if _QUOTED_LIST.fullmatch(cell):
        return [(single or double).strip() for single, double in _QUOTED_ITEM.findall(cell)]
    if match := _UNQUOTED_LIST.fullmatch(cell):
        separator = r"[,\s]" if re.fullmatch(r"[\d,\s]*", match[1]) else ","
        return [item.strip() for item in re.split(separator, match[1])]
    return [cell]


def _check_separator(labels: set[str]) -> None:
    """Reject a label such as "a, b" if "a" and "b" are labels too: each combination would become a class."""
    keys = set(map(normalize_label, labels))
    for label in sorted(labels):
        parts = re.split(r"[,;]", label)
        if len(parts) > 1 and keys.issuperset(map(normalize_label, parts)):
            raise DataError(
                f"The label {label!r} is a list of other labels. Separate the labels in a cell with "
                f"`{LABEL_SEPARATOR}`. If it is one label, pass --one-label."
            )
