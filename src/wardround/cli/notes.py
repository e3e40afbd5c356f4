from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import wardround
from wardround.cli import options as o


def notes(
    data: Annotated[Path, Argument(description="A table or image directory with OmniMed-FL's five chest classes.")],
    out: o.OutputFile,
    label: o.Label = None,
    uncertain: o.Uncertain = None,
    seed: Annotated[int, Option(ge=0, description="The random seed.")] = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Add a column of synthetic notes, drawn from the labels."""
    table = wardround.notes(data, out, label=label, uncertain=uncertain, seed=seed, overwrite=overwrite)
    print(f"Wrote {len(table):,} synthetic notes to {out}.")
