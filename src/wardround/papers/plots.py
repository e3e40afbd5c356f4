"""An experiment's figure: one panel per measure, and optional curve, partition and scatter panels."""

from itertools import zip_longest
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wardround.papers.experiment import MEASURES, Experiment, Protocol
from wardround.papers.tables import Cell, ResultsByRow, build_cells
from wardround.storage import write_atomically

MEASURED_COLOR, PUBLISHED_COLOR = "#0072b2", "#d55e00"


def write_plot(path: Path, experiment: Experiment, protocol: Protocol, results: ResultsByRow) -> None:
    """Write the experiment's figure to `path` as a PNG."""
    table = build_cells(experiment, results)
    panel_count = (
        len(experiment.measures) + bool(experiment.curve) + bool(experiment.partition_row) + bool(experiment.scatter)
    )
    figure = Figure(figsize=(3 + 4 * panel_count, max(3.5, 1.5 + 0.4 * len(table))), layout="constrained")
    figure.suptitle(f"{experiment.title} ({protocol.name})")
    panels = iter(figure.subplots(1, panel_count, squeeze=False)[0])
    for index, measure in enumerate(experiment.measures):
        axes = next(panels)
        _plot_comparison(axes, [cells[measure] for cells in table.values()])
        axes.set_xlabel(MEASURES[measure][0])
        axes.set_yticks(range(len(table)), [""] * len(table) if index else list(table), parse_math=False)
    if experiment.curve:
        _plot_curves(next(panels), results, experiment.curve)
    if experiment.partition_row:
        _plot_partition(next(panels), results[experiment.partition_row][0].partition, experiment.partition_row)
    if experiment.scatter:
        _plot_scatter(next(panels), experiment, table, *experiment.scatter)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=120)


def _plot_comparison(axes: Axes, column: list[Cell]) -> None:
    measured = [(row - 0.12, cell.mean, cell.deviation or 0) for row, cell in enumerate(column) if cell.values]
    published = [(row + 0.12, cell.published) for row, cell in enumerate(column) if cell.published]
    means_and_deviations = [(row, value.value, value.spread or 0) for row, value in published if not value.is_range]
    ranges = [(row, value.value, value.spread) for row, value in published if value.is_range]
    for name, points, color, marker in (
        ("here", measured, MEASURED_COLOR, "o"),
        ("paper", means_and_deviations, PUBLISHED_COLOR, "s"),
        ("paper's range", ranges, PUBLISHED_COLOR, "none"),
    ):
        if points:
            rows, values, spreads = zip(*points, strict=True)
            axes.errorbar(values, rows, xerr=spreads, fmt=marker, color=color, capsize=3, label=name)
    axes.set_ylim(len(column) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    if measured or published:
        axes.legend(fontsize="small")


def _plot_curves(axes: Axes, results: ResultsByRow, measure: str) -> None:
    for label, row_results in results.items():
        means = [
            fmean(step[measure] for step in steps if step)
            for steps in zip_longest(*(result.steps for result in row_results))
        ]
        axes.plot(range(1, len(means) + 1), means, marker="o", label=label)
    axes.set(xlabel="round or epoch", ylabel=MEASURES[measure][0], ylim=(0, 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(fontsize="small")


def _plot_scatter(axes: Axes, experiment: Experiment, table: dict[str, dict[str, Cell]], x: str, y: str) -> None:
    for alpha in dict.fromkeys(row.trial.alpha for row in experiment.rows):
        rows = [table[row.label] for row in experiment.rows if row.trial.alpha == alpha]
        x_values, y_values = (np.array([cells[measure].mean for cells in rows]) for measure in (x, y))
        axes.plot(x_values, y_values, marker="o", label=f"α {alpha:g}")
    axes.set(xlabel=MEASURES[x][0], ylabel=MEASURES[y][0], xscale="log")
    axes.legend(fontsize="small")


def _plot_partition(axes: Axes, sites: dict[str, dict[str, int]], title: str) -> None:
    left = np.zeros(len(sites))
    for label in next(iter(sites.values())):
        counts = np.array([label_counts[label] for label_counts in sites.values()])
        axes.barh(list(sites), counts, left=left, label=label.replace("$", r"\$"))
        left += counts
    axes.set(xlabel="training records", title=f"{title}, first seed")
    axes.invert_yaxis()
    axes.legend(fontsize="small")
