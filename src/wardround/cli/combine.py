from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import wardround
from wardround.cli import options as o


def combine(
    files: Annotated[list[Path], Argument(description="From each site, one update, or one file from `evaluate`.")],
    study: o.Study,
    out: Annotated[Path, Option(description="The model directory, written after the last round.")],
    state: Annotated[
        Path | None, Option(description="For several rounds: read if it exists, then the next state.")
    ] = None,
    without: o.Without = None,
    model: Annotated[Path | None, Option(description="The evaluated model, if the files do not embed it.")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Combine the sites' updates into the model or the next state, or their evaluations into scores and calibration."""
    combined = wardround.combine(
        files, study, out, state=state, without=without or (), model=model, overwrite=overwrite
    )
    if combined is None:
        return
    if combined.evaluation:
        from wardround.cli.scores import print_pooled_evaluation

        print_pooled_evaluation(combined)
    else:
        print(f"Sites: {', '.join(combined.sites)}. Privacy: {combined.study.privacy}.")
    print(f"Wrote the model, its card and report.html to {out}.")
