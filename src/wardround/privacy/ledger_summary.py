"""The summary of a ledger that `wardround ledger` shows."""

from itertools import groupby
from operator import attrgetter
from typing import Any

from wardround.privacy.ledger import LEDGER_DELTA, Ledger, compute_total_epsilon
from wardround.study import format_fingerprint


def summarize_ledger(ledger: Ledger) -> dict[str, Any]:
    """Return the cap and, by site name and study, the releases and the ε spent."""
    sites: dict[str, Any] = {}
    get_key = attrgetter("site", "account")
    for (site, _), group in groupby(sorted(ledger.list_entries(), key=get_key), key=get_key):
        if site not in sites:
            related_entries = ledger.list_related_entries(site, ledger.get_record_digests(site))
            sites[site] = {"epsilon_spent": compute_total_epsilon(related_entries), "studies": {}}
        entries = list(group)
        first, title = entries[0], format_fingerprint(entries[0].study)
        if first.model:
            title += f", evaluation of model {format_fingerprint(first.model)}"
        sites[site]["studies"][title] = {
            "level": first.level,
            "epsilon": compute_total_epsilon(entries) if first.level == "private" else "no promise",
            "sent": [f"{entry.date[:10]} {entry.kind}, round {entry.round}" for entry in entries],
        }
    return {"home": str(ledger.home), "cap": ledger.cap, "delta": LEDGER_DELTA, "sites": sites}
