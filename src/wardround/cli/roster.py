from pathlib import Path
from typing import Annotated

from typer import Argument

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_table


def roster(cards: Annotated[list[Path], Argument(description="The sites' cards.")], study: o.Study) -> None:
    """Check the sites' cards, and add them to the study file."""
    wardround.roster(cards, study)
    description = wardround.inspect(study)
    print_table(["site", "card"], description["roster"].items())
    print(f"Fingerprint: {description['fingerprint']}")
    print(f"When all sites are on it, send them {study}. Each then runs `wardround contribute`.")
