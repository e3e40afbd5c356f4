"""Add a column of synthetic notes to a user's table or image directory."""

from pathlib import Path

import numpy as np
import pandas as pd

from wardround.data.columns import ColumnResolver
from wardround.data.labels import find_label_columns, read_label_cells
from wardround.data.problems import Problem, raise_errors
from wardround.data.reader import read_records
from wardround.data.table import Table
from wardround.data.table_io import read_table
from wardround.errors import DataError
from wardround.storage import PathLike
from wardround.study import Columns, normalize_label
from wardround.synthetic.notes import generate_notes


def add_synthetic_notes(data: PathLike | pd.DataFrame, columns: Columns, seed: int) -> pd.DataFrame:
    """Return the non-empty rows of `data` with a `note` column that is generated from each row's label.

    Args:
        data: A table, or a directory with one subdirectory of images per label.
        columns: The label column and the policy for uncertain labels, where given.
        seed: Determines the notes.
    """
    source = "The DataFrame" if isinstance(data, pd.DataFrame) else str(data)
    if not isinstance(data, pd.DataFrame) and Path(data).is_dir():
        table = _tabulate_directory(data)
    else:
        table = read_table(data, columns.column_names)
    if "note" in map(normalize_label, table.columns):
        raise DataError(f"{source} already has a column `note`, which would be overwritten. Rename that column.")
    table = table[(table.to_numpy() != "").any(axis=1)]
    cells = Table(list(table.columns), table.index.to_numpy(), table.to_numpy())
    label_columns = find_label_columns(ColumnResolver(source, cells.columns, columns, Columns()), required=True)
    problems: list[Problem] = []
    labels = read_label_cells(cells, columns.model_copy(update={"label": label_columns}), False, problems)
    raise_errors(source, problems)
    return table.assign(note=generate_notes(labels.tolist(), seed))


def _tabulate_directory(directory: PathLike) -> pd.DataFrame:
    records = read_records(directory)
    table = pd.DataFrame({"image": records.images, "label": records.labels}).astype(str)
    return table if records.held_out is None else table.assign(split=np.where(records.held_out, "test", "train"))
