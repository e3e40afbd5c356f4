"""Selecting the rows and labels to explain, and the past cases to compare them with."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from wardround.data.records import Records
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError, DataError, format_list
from wardround.log import get_logger
from wardround.study import Study, normalize_label

logger = get_logger(__name__)

DEFAULT_ROW_COUNT, MAX_ROW_COUNT = 8, 500


def get_label_indices(names: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Return the distinct indices in `labels` of the `names` given with `--why`."""
    indices = {normalize_label(label): index for index, label in enumerate(labels)}
    if unknown := [name for name in names if normalize_label(name) not in indices]:
        raise ConfigurationError(
            f"The model has no label {format_list(unknown)}. Give --why one of {format_list(labels, 50)}."
        )
    return list(dict.fromkeys(indices[normalize_label(name)] for name in names))


def get_record_indices(records: Records, rows: Iterable[int]) -> list[int]:
    """Return the distinct indices in `records` of the spreadsheet row numbers `rows`, or the default selection."""
    rows = list(islice(rows, MAX_ROW_COUNT + 1))
    if not rows:
        return _get_default_indices(records)
    if len(rows) > MAX_ROW_COUNT:
        raise ConfigurationError(f"The --row values are over the limit of {MAX_ROW_COUNT}. Explain them in batches.")
    indices = {row: index for index, row in enumerate(records.rows.tolist())}
    if missing := [row for row in rows if row not in indices]:
        raise ConfigurationError(
            f"{records.source} has no record in row {format_list(missing)}. Its records are in rows {min(indices)} to "
            f"{max(indices)}. Correct --row."
        )
    return [indices[row] for row in dict.fromkeys(rows)]


def select_past_cases(records: Records, study: Study, case_count: int, *, is_explicit: bool) -> EncodedDataset | None:
    """Return the labeled `records`. If `case_count` needs some and none exist, warn, or raise if `is_explicit`."""
    cases = None if records.labels is None else EncodedDataset(records.take(records.labels != ""), study)
    if case_count and not cases:
        if is_explicit:
            raise DataError(f"{records.source} has no labels for its past cases. Name their column with --label.")
        logger.warning(f"{records.source} has no labels, so no past cases are shown. Name labeled records with --past.")
    return cases


def _get_default_indices(records: Records) -> list[int]:
    """Prefer held-out records, since a model is overconfident on its training records."""
    has_split = len(records) > DEFAULT_ROW_COUNT and records.held_out is not None and records.held_out.any()
    candidates = np.arange(len(records))[records.held_out if has_split else slice(None)]
    indices = candidates[:DEFAULT_ROW_COUNT].tolist()
    if len(indices) < len(candidates) or has_split:
        kind = "test rows" if has_split else "rows"
        logger.warning(f"Explaining the first {len(indices)} of {len(candidates):,} {kind}. Choose others with --row.")
    return indices
