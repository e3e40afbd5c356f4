"""Printing results as plain text. Labels and names come from users, so they must not be interpreted as markup."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wardround.terminal import escape_control_characters

SITE_METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "log_loss": "log loss (lower is better)",
}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print left-aligned columns, with floats rounded to three decimals."""
    lines = [header, *([f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows)]
    lines = [[escape_control_characters(cell).replace("\n", r"\n") for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_site_metrics(title: str, *models: Mapping[str, float | None]) -> None:
    """Print the metrics of a site's own, the shared and the adapted model side by side, in that order."""
    rows = ([text, *(_format_score(model[name]) for model in models)] for name, text in SITE_METRIC_TITLES.items())
    print_table([title, "alone", "shared", "adapted"], rows)


def print_runs(runs: Sequence[dict[str, Any]]) -> None:
    """Print the `runs` in results.json: each site on its own patients, then each model on all sites' patients."""
    # Imported here, since they load SciPy, which would slow down the start of every command.
    from wardround.evaluation.point_metrics import MAIN_METRICS
    from wardround.evaluation.results import RunResult
    from wardround.report.formatting import format_run_privacy, format_run_title

    if sites := {run["site"]: site for run in runs if "adapted" in (site := run.get("own_patients", {}))}:
        print("Each site on its own held-out patients, as accuracy / log loss:")
        models = ("alone", "shared", "adapted")
        site_rows = (
            [name, site["patients"], *("{accuracy:.3f} / {log_loss:.3f}".format(**site[key]) for key in models)]
            for name, site in sites.items()
        )
        print_table(["site", "patients", *models], site_rows)
        print("\nOn all sites' held-out patients. A hospital that took no part would use the shared model:")
    rows = (
        [
            format_run_title(run),
            "+".join(run.modalities),
            format_run_privacy(run),
            *(_format_score(getattr(run, name)) for name in MAIN_METRICS),
        ]
        for run in map(RunResult.model_validate, runs)
    )
    print_table(["model", "reads", "privacy", "accuracy", "balanced", "macro-F1"], rows)


def _format_score(score: float | None) -> float | str:
    return "undefined" if score is None else score


def print_mapping(mapping: dict[str, Any], as_json: bool = False, indent: str = "") -> None:
    """Print a nested mapping as indented `key: value` lines, or as JSON."""
    if as_json:
        print(json.dumps(mapping, indent=2))
        return
    for name, value in mapping.items():
        if isinstance(value, dict) and value:
            print(f"{indent}{_format_value(name)}:")
            print_mapping(value, indent=indent + "  ")
        else:
            print(f"{indent}{_format_value(name)}: {_format_value(value)}")


def _format_value(value: object) -> str:
    if isinstance(value, list | dict):
        return "; ".join(map(_format_value, value)) or "none"
    text = f"{value:.4g}" if isinstance(value, float) else "none" if value in (None, "") else str(value)
    return text if text.isprintable() else repr(text)  # escapes control characters in another party's file
