"""A table of strings, and the detection of its header. A DataFrame would add the import time of pandas."""

import datetime
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from wardround.data.columns import DEFAULT_COLUMN_NAMES, normalize_column_name
from wardround.data.values import normalize_text
from wardround.study import LABEL_SEPARATOR

if TYPE_CHECKING:
    import pandas as pd

MAX_SCANNED_ROWS = 200


@dataclass(frozen=True, eq=False)
class Table:
    """The cells of a table.

    Attributes:
        columns: The column names.
        rows: (rows,) the row numbers that a spreadsheet shows.
        cells: (rows, columns) strings.
        header_row: The header's row number; 0 for a DataFrame or a Parquet file.
    """

    columns: list[str]
    rows: np.ndarray
    cells: np.ndarray
    header_row: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.cells[:, self.columns.index(column)].copy()

    def take(self, index: np.ndarray) -> Self:
        return replace(self, rows=self.rows[index], cells=self.cells[index])

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.cells, index=self.rows, columns=self.columns, dtype=object)


def format_cell(value: Any) -> str:
    """Format a typed cell as text that does not depend on its column's dtype: 7 and 7.0 are both "7"."""
    if isinstance(value, str):
        return normalize_text(value)
    if isinstance(value, list | tuple | set | np.ndarray):  # how Parquet and pandas hold several labels
        return LABEL_SEPARATOR.join(map(format_cell, sorted(value, key=str) if isinstance(value, set) else value))
    if value is None:
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        # One blank converts an integer column to floats, which rounds long ids. Exponent notation exposes that.
        is_exact = abs(float(value)) < 2 ** (np.finfo(np.asarray(value).dtype).nmant + 1)
        return str(int(value)) if is_exact else np.format_float_scientific(value, min_digits=1).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return normalize_text(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def count_used_cells(row: Sequence[str]) -> int:
    """Count the cells up to the last non-empty one."""
    return next((count for count in range(len(row), 0, -1) if row[count - 1]), 0)


class HeaderMatch(NamedTuple):
    """A candidate header: its row index, and how many of its cells are expected names and non-empty."""

    row_index: int
    name_count: int
    filled_count: int


def build_column_keys(column_names: Iterable[str]) -> set[str]:
    """Return the normalized default names and `column_names`, where "a,b" also stands for a and b."""
    default_names = [name for groups in DEFAULT_COLUMN_NAMES.values() for group in groups for name in group.split()]
    names = [part for name in column_names for part in (name, *name.split(","))]
    return set(map(normalize_column_name, [*default_names, *names])) - {""}


def count_names(row: Sequence[str], column_keys: set[str]) -> int:
    """Count the distinct expected column names in `row`."""
    return len(column_keys.intersection(normalize_column_name(normalize_text(cell)) for cell in row))


def find_header(rows: Iterable[Sequence[str]], column_keys: set[str]) -> HeaderMatch | None:
    """Find the header among the leading rows. Rows below it have no effect, so no record changes how others are read.

    Args:
        rows: The table's rows, from the top.
        column_keys: The expected names, from `build_column_keys`.

    Returns:
        The first row with an expected name. Failing that, the first with two non-empty cells, then with one; no
        column of such a table can be read as records. None if every row is empty.
    """
    candidates = []
    for row_index, row in islice(((index, row) for index, row in enumerate(rows) if any(row)), MAX_SCANNED_ROWS):
        candidate = HeaderMatch(row_index, count_names(row, column_keys), sum(map(bool, row)))
        if candidate.name_count:
            return candidate
        candidates.append(candidate)
    return max(candidates, key=lambda candidate: candidate.filled_count > 1, default=None)
