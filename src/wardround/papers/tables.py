"""An experiment's results as tables, with the paper's value next to each measure."""

import math
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from wardround.papers.catalog import get_method_name
from wardround.papers.experiment import MEASURES, Experiment, Protocol, PublishedValue, TrialResult

# The result with each seed, by row label.
type ResultsByRow = dict[str, list[TrialResult]]


@dataclass(frozen=True)
class Cell:
    """One measure of one row: its value with each seed, or no values if it does not apply."""

    values: list[float]
    published: PublishedValue | None

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation over seeds."""
        return float(np.std(self.values, ddof=1)) if len(self.values) > 1 else None


def build_cells(experiment: Experiment, results: ResultsByRow) -> dict[str, dict[str, Cell]]:
    """Return the cells by row label and measure. Each of a result's `parts` follows it as a separate row."""

    def build_row(seed_results: list[dict[str, float]], published: dict[str, PublishedValue]) -> dict[str, Cell]:
        return {
            name: Cell([measures[name] for measures in seed_results if name in measures], published.get(name))
            for name in experiment.measures
        }

    table = {}
    for row in experiment.rows:
        seed_results = results[row.label]
        table[row.label] = build_row([result.measures for result in seed_results], row.published)
        for part in seed_results[0].parts:
            table[f"{part}, of {row.label}" if len(experiment.rows) > 1 else part] = build_row(
                [result.parts[part] for result in seed_results], {}
            )
    return table


def build_dataframe(experiment: Experiment, results: ResultsByRow) -> pd.DataFrame:
    """Return a long-format table with one row per cell that has values."""
    return pd.DataFrame(
        {
            "experiment": experiment.name,
            "row": label,
            "measure": measure,
            "mean": cell.mean,
            "deviation": cell.deviation,
            "seeds": len(cell.values),
            "paper": _format_published(cell.published, MEASURES[measure][1]),
        }
        for label, cells in build_cells(experiment, results).items()
        for measure, cell in cells.items()
        if cell.values
    )


def list_runs(experiment: Experiment, protocol: Protocol, results: ResultsByRow) -> list[dict[str, Any]]:
    """Return one JSON object per row and seed: the keys of results.json, the experiment's measures and the paper's."""
    runs = []
    for row in experiment.rows:
        trial = protocol.adapt_trial(row.trial)
        for seed, result in zip(experiment.seeds, results[row.label], strict=True):
            measures = {name: value for name, value in result.measures.items() if math.isfinite(value)}
            runs.append(
                {
                    "experiment": experiment.name,
                    "protocol": protocol.name,
                    "row": row.label,
                    "method": get_method_name(trial),
                    "seed": seed,
                    "sites": trial.sites,
                    "alpha": trial.alpha,
                    **{name: measures.get(name) for name in ("accuracy", "balanced_accuracy", "macro_f1")},
                    **result.run,
                    "settings": dict(trial.settings),
                    "measures": measures,
                    "paper": {name: asdict(published) for name, published in row.published.items()},
                }
            )
    return runs


def format_markdown(experiment: Experiment, protocol: Protocol, results: ResultsByRow) -> str:
    """Return the title, the table and the description of the protocol."""
    table = build_cells(experiment, results)
    columns = [["", *table]]
    for measure in experiment.measures:
        heading, format_spec = MEASURES[measure]
        column = [cells[measure] for cells in table.values()]
        columns.append([heading, *(_format_value(cell.mean, cell.deviation, format_spec) for cell in column)])
        if any(cell.published for cell in column):
            columns.append(["paper", *(_format_published(cell.published, format_spec) for cell in column)])
    widths = [max(map(len, column)) for column in columns]
    header, *body = zip(*columns, strict=True)
    lines = [
        f"| {' | '.join(map(str.ljust, line, widths))} |" for line in (header, ["-" * width for width in widths], *body)
    ]
    seeds = f"Mean ± standard deviation over {len(experiment.seeds)} seeds." if len(experiment.seeds) > 1 else ""
    remarks = " ".join(filter(None, (protocol.description, seeds, experiment.remark)))
    return "\n".join([f"# {experiment.title}", "", *lines, "", remarks, ""])


def _format_value(value: float | None, spread: float | None, format_spec: str) -> str:
    if value is None:
        return ""
    return f"{value:{format_spec}}" + (f" ± {spread:{format_spec}}" if spread else "")


def _format_published(published: PublishedValue | None, format_spec: str) -> str:
    if published and published.is_range and published.spread:
        return (
            f"{published.value - published.spread:{format_spec}} to {published.value + published.spread:{format_spec}}"
        )
    return _format_value(published.value, published.spread, format_spec) if published else ""
