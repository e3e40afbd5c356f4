"""Format runs and numbers as text, for both the HTML pages and the terminal."""

from collections.abc import Iterable

from wardround.evaluation.results import RunResult
from wardround.simulation.controls import CONTROLS

METRIC_TITLES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "macro_f1": "Macro-F1"}


def format_run_title(run: RunResult) -> str:
    """Return, for example, "north alone" or "shared model, closed-form"."""
    if run.method == "local":
        return f"{run.site} alone"
    return "all records pooled" if run.method == "pooled" else f"shared model, {run.method}"


def format_run_privacy(run: RunResult) -> str:
    """Return, for example, "masked" or "private, ε 4"."""
    if run.method in CONTROLS:
        return "no noise"
    return f"private, ε {run.epsilon:g}" if run.privacy == "private" else run.privacy


def format_subgroup(column: str, value: str) -> str:
    """Return, for example, "with a note" or "where sex is female"."""
    return f"{value} a note" if column == "note" and value in ("with", "without") else f"where {column} is {value}"


def format_percent(fraction: float | None, digits: int = 1) -> str:
    """Return a percentage that is never rounded up to 100% or down to 0%."""
    if fraction is None:
        return "undefined"
    step = 10**-digits
    if 0 < 100 * fraction < step / 2 or 100 - step / 2 <= 100 * fraction < 100:
        return f"<{step:g}%" if fraction < 0.5 else f">{100 - step:g}%"
    return f"{100 * fraction:.{digits}f}%"


def format_signed(number: float, digits: int = 1) -> str:
    """Return `number` with an explicit plus or minus sign."""
    return f"{number:+z.{digits}f}".replace("-", "−")


def format_points(difference: float) -> str:
    """Return a difference of two fractions in percentage points."""
    return format_signed(100 * difference)


def capitalize_first(text: str) -> str:
    """Capitalize the first character. Unlike `str.capitalize`, leave the others unchanged."""
    return text[:1].upper() + text[1:]


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 site" or "1,200 records"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def join_names(names: Iterable[str], max_count: int = 6) -> str:
    """Return "a, b and c" or, above `max_count` names, "a, b and 7 more"."""
    names = list(names)
    if len(names) > max_count:
        names[max_count - 1 :] = [f"{len(names) - max_count + 1} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def format_duration(seconds: float) -> str:
    """Return `seconds` in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds >= 0.05 else "<0.1 s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
