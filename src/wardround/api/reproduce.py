"""The `reproduce` command."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from wardround.data.options import DataKeywords, DataOptions
from wardround.outputs.directories import REPRODUCTION_LAYOUT, REPRODUCTION_MARKER, check_output_directory
from wardround.papers.catalog import Selection, get_experiments
from wardround.papers.runner import Runner
from wardround.storage import PathLike, write_text


def reproduce(
    name: str,
    out: PathLike,
    *,
    data: PathLike | None = None,
    full: bool = False,
    methods: str | Iterable[str] = (),
    alpha: float | Iterable[float] = (),
    rows: str | Iterable[str] = (),
    seed: int | Iterable[int] = (),
    settings: dict[str, Any] | None = None,
    **keywords: Unpack[DataKeywords],
) -> dict[Path, pd.DataFrame]:
    """Run a paper's experiment, and write NAME-PROTOCOL.md, .csv, .json and .png.

    Args:
        name: An experiment, or "all".
        out: The output directory. It keeps finished runs and checkpoints, so the same call resumes after a stop.
        data: The table or download that the experiment reads.
        full: Use the paper's protocol, not the reduced one.
        methods: Run only the rows of these methods.
        alpha: Run only the rows with these Dirichlet parameters.
        rows: Run only the rows with these labels.
        seed: Overrides the protocol's seeds.
        settings: Method settings that override the protocol's in every selected row.
        **keywords: The names of the table's columns.

    Returns:
        Each experiment's figures, by the path of its Markdown table.
    """
    selection = Selection(_to_tuple(methods), _to_tuple(alpha), _to_tuple(rows), _to_tuple(seed), settings or {})
    experiments = selection.filter_experiments(get_experiments(name))
    directory = check_output_directory(out, REPRODUCTION_LAYOUT, overwrite=True)
    write_text(directory / REPRODUCTION_MARKER, "")
    runner = Runner(directory, Path(data).expanduser() if data else None, DataOptions.from_keywords(**keywords))
    return runner.reproduce_experiments(experiments, selection, full=full)


def _to_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | int | float) else tuple(dict.fromkeys(value))
