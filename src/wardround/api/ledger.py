"""The `ledger` command."""

from typing import Any

from wardround.privacy.ledger import open_ledger
from wardround.privacy.ledger_summary import summarize_ledger
from wardround.storage import PathLike


def ledger(*, cap: float | None = None, home: PathLike | None = None) -> dict[str, Any]:
    """Return this machine's releases and the ε spent, by site name and study. `cap` first sets the maximum total ε."""
    with open_ledger(home) as site_ledger:
        if cap is not None:
            site_ledger.set_cap(cap)
        return summarize_ledger(site_ledger)
