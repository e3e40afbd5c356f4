"""Problems in a site's rows, collected so that all are reported at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from wardround.data.values import format_row_numbers
from wardround.errors import DataError

type Severity = Literal["error", "warning", "remark"]
type Rows = Sequence[int]

MAX_DETAILS_SHOWN = 50


@dataclass(frozen=True)
class Problem:
    """One kind of problem and the rows that have it. The field names are keys in `check --json`.

    Attributes:
        severity: Only an error stops a command.
        kind: A fixed phrase, which may be published.
        rows: Row numbers, as in `Records.rows`.
        remedy: How to fix it. May quote notes, paths and ids.
        details: One line per case. May quote notes, paths and ids.
        refused: The rows that `--skip-bad-rows` omits.
        left_out: The rows that are always omitted.
        is_skippable: False if the error stops a command even with `--skip-bad-rows`.
    """

    severity: Severity
    kind: str
    rows: Rows
    remedy: str
    details: Sequence[str] = ()
    refused: Rows = ()
    left_out: Rows = ()
    is_skippable: bool = True

    @property
    def headline(self) -> str:
        count = len(self.rows)
        return f"{self.kind} in {count:,} row{'s' * (count > 1)}" if count else self.kind

    def __str__(self) -> str:
        if not self.details:
            limit = 10 if self.severity == "remark" else MAX_DETAILS_SHOWN
            location = f" in {format_row_numbers(self.rows, limit)}" if self.rows else ""
            return f"{self.kind}{location}.\n  {self.remedy}"
        omitted_count = len(self.details) - MAX_DETAILS_SHOWN
        overflow = [f"and {omitted_count:,} more, which `wardround check --json` lists"] if omitted_count > 0 else []
        return "\n  ".join([f"{self.headline}:", *self.details[:MAX_DETAILS_SHOWN], *overflow, self.remedy])


def reject_rows(kind: str, rows: Rows, remedy: str, details: Sequence[str] = ()) -> list[Problem]:
    """Return a list of one skippable error for `rows`, or an empty list if `rows` is empty."""
    return [Problem("error", kind, rows, remedy, details, refused=rows)] if rows else []


def raise_errors(source: str, problems: Iterable[Problem], advice: str = "") -> None:
    """Raise one `DataError` that lists the errors among `problems`, if there are any."""
    if errors := [str(problem) for problem in problems if problem.severity == "error"]:
        raise DataError("\n".join([f"{source} cannot be used as it is.", *errors, advice]).rstrip())
