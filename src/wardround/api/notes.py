"""The `notes` command."""

from collections.abc import Iterable

import pandas as pd

from wardround.api.arguments import warn_relative_image_paths
from wardround.data.options import DataSource
from wardround.data.table_io import write_table
from wardround.log import get_logger
from wardround.outputs.files import check_output
from wardround.storage import PathLike
from wardround.study import Columns
from wardround.synthetic.note_tables import add_synthetic_notes

logger = get_logger(__name__)


def notes(
    data: DataSource,
    out: PathLike | None = None,
    *,
    label: str | Iterable[str] | None = None,
    uncertain: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Return `data` as a table with a synthetic `note` column, sampled from each row's label as in OmniMed-FL.

    Args:
        data: A table, or a directory per class.
        out: The table file to write.
        label: The label column, or one 0/1 indicator column per label.
        uncertain: How an indicator of -1 is read: "present" or "absent".
        seed: Determines the notes.
        overwrite: Replace `out` if it exists.
    """
    if out:
        check_output(out, overwrite, [data])
    table = add_synthetic_notes(data, Columns.from_keywords(label=label, uncertain=uncertain), seed)
    logger.warning(
        "These notes are synthetic and drawn from the labels. A gain from them says nothing about clinical text."
    )
    if out:
        write_table(table, out)
        warn_relative_image_paths(data, out)
    return table
