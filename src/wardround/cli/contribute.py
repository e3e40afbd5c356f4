from pathlib import Path
from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o


def contribute(
    data: o.Data,
    study: o.Study,
    name: o.Name,
    out: o.OutputFile,
    state: Annotated[Path | None, Option(description="The coordinator's newest state, from round 2 on.")] = None,
    without: o.Without = None,
    withdrawals: Annotated[
        list[Path] | None,
        Option("--withdrawal", description="In a masked study, the absent site's withdrawal file. Repeatable."),
    ] = None,
    *,
    columns: o.ReleaseDataGroup,
    yes: o.Yes = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Compute this site's update for one round and, with consent, write it."""
    path = wardround.contribute(
        data,
        study,
        name,
        out,
        state=state,
        without=without or (),
        withdrawals=withdrawals or (),
        yes=yes,
        overwrite=overwrite,
        **columns,
    )
    print(f"Wrote {out} ({path.stat().st_size / 1e6:.1f} MB). Send it to the coordinator.")
