"""The table that `predict` returns."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wardround.data.options import DataOptions, DataSource
from wardround.data.reader import read_identifiers
from wardround.encoders.dataset import EncodedDataset
from wardround.log import get_logger
from wardround.models.model import Model, Predictions
from wardround.privacy.site_columns import apply_site_columns, load_site_columns

logger = get_logger(__name__)

EMPTY_LABEL_SET = "(undecided)"  # an empty cell would suggest that nothing was found


def build_prediction_table(model: Model, data: DataSource, options: DataOptions) -> pd.DataFrame:
    """Validate `data`, and return its predictions and identifiers, with the columns that `wardround.predict` lists."""
    findings = model.load_input(data, options)
    records = findings.records
    table = _tabulate_predictions(model, model.compute_predictions(EncodedDataset(records, model.study)))
    table.index = pd.Index(np.flatnonzero(findings.kept))

    all_rows = range(len(findings.kept))
    if records.columns.image or records.columns.text:
        table = table.reindex(all_rows)
        study, options = apply_site_columns(model.study, load_site_columns(model.study), options)
        identifiers = read_identifiers(data, records, study.columns, options)
    elif records.images is not None and all(isinstance(image, Path) for image in records.images):
        source = Path(records.source)
        directory = (source if source.is_dir() else source.parent).resolve()
        images = [image.relative_to(directory).as_posix() for image in records.images]
        identifiers = {"row": records.rows, "image": np.array(images, dtype=object)}
    else:  # an archive
        table = table.reindex(all_rows)
        identifiers = {"row": np.arange(1, len(table) + 1)}
    for name, values in identifiers.items():
        _append_column(table, name, values)
    if isinstance(data, pd.DataFrame):
        table.index = data.index
    return table


def format_cautions(predictions: Predictions) -> list[str]:
    """Return each record's reasons for caution: "" if its label set equals its prediction and its image is familiar."""
    sets, predicted, unfamiliar = predictions.sets, predictions.predicted, predictions.unfamiliar
    assert sets is not None
    reasons = {
        "unfamiliar image": np.zeros(len(sets), bool) if unfamiliar is None else unfamiliar,
        "less sure than usual": (predicted & ~sets).any(axis=1) | ~sets.any(axis=1),
        "other labels are possible": (sets & ~predicted).any(axis=1),
    }
    return ["; ".join(compress(reasons, row)) for row in np.column_stack(list(reasons.values())).tolist()]


def _tabulate_predictions(model: Model, predictions: Predictions) -> pd.DataFrame:
    sets, unfamiliar = predictions.sets, predictions.unfamiliar
    table = pd.DataFrame(predictions.probabilities, columns=list(model.labels))
    table.insert(0, "prediction", model.join_labels(predictions.predicted), allow_duplicates=True)
    if sets is not None:
        _append_column(table, "label_set", np.where(sets.any(axis=1), model.join_labels(sets), EMPTY_LABEL_SET))
    if unfamiliar is not None:
        _append_column(table, "unfamiliar_image", pd.array(unfamiliar))
        if count := unfamiliar.sum():
            logger.warning(
                f"{count:,} of {len(table):,} images are unlike the study's: do not rely on their predictions."
            )
    if sets is not None:
        _append_column(table, "caution", format_cautions(predictions))
    return table


def _append_column(table: pd.DataFrame, name: str, values: Any) -> None:
    table.insert(len(table.columns), name, values, allow_duplicates=True)  # a label may have the same name
