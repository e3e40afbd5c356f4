"""The `predict` command."""

from typing import Unpack

import pandas as pd

from wardround.api.arguments import ModelKeywords, resolve_model
from wardround.data.options import DataSource
from wardround.data.table_io import write_table
from wardround.models.model import Model, get_model_path
from wardround.models.prediction_table import build_prediction_table
from wardround.outputs.files import check_output
from wardround.storage import PathLike


def predict(
    model: Model | PathLike,
    data: DataSource,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> pd.DataFrame:
    """Predict the labels of the records in `data`.

    Args:
        model: A model or its directory.
        data: A table, an image directory, an image or an archive.
        out: The table file to write, if any.
        overwrite: Replace `out` if it exists.
        **keywords: Column names, and this machine's directories of the model's encoders.

    Returns:
        One row per input row, in order; a skipped row has empty cells. The columns are `prediction` and each label's
        probability; for a calibrated model `label_set`, `unfamiliar_image` and `caution`; and the input's `row` number
        and, if it has them, `patient` and `image`. Labels in one cell are joined by `|`.
    """
    if out:
        check_output(out, overwrite, [data, get_model_path(model)])
    model, options = resolve_model(model, keywords)
    table = build_prediction_table(model, data, options)
    if out:
        write_table(table, out)
    return table
