"""Describe the location of records in the user's input."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wardround.data.records import Records
from wardround.data.values import format_row_numbers
from wardround.errors import format_list

type Indices = Sequence[int] | np.ndarray


def format_location(records: Records, indices: Indices, limit: int = 20) -> str:
    """Name up to `limit` records: by row number for a table or an archive, and by file for a directory."""
    if is_from_directory(records):
        assert records.images is not None
        return format_list(("/".join(image.parts[-3:]) for image in records.images[indices]), limit)
    rows = records.rows[indices]
    return f"rows {', '.join(map(str, rows))}" if 1 < len(rows) <= limit else format_row_numbers(rows, limit)


def is_from_directory(records: Records) -> bool:
    return records.images is not None and not records.columns.image and isinstance(records.images[0], Path)


def get_row_numbers(records: Records, groups: Sequence[Indices]) -> list[int]:
    """Return the sorted row numbers of all records in `groups`."""
    return np.sort(records.rows[np.concatenate(groups)]).tolist() if any(map(len, groups)) else []
