from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_mapping


def ledger(
    cap: Annotated[float | None, Option(description="Set the maximum total ε over all studies.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show what has left this site and the privacy budget spent, or set the cap."""
    print_mapping(wardround.ledger(cap=cap), as_json)
