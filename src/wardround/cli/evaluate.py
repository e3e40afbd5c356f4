from pathlib import Path
from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o

_POOL_PANEL = "Pool with other sites"


def evaluate(
    model: o.Model,
    data: o.Data,
    by: Annotated[list[str] | None, Option(metavar="COLUMN", description="Score each group too. Repeatable.")] = None,
    report: Annotated[Path | None, Option(description="Write this site's own report, as HTML.")] = None,
    all_rows: Annotated[bool, Option("--all", description="Score every row, held out or not.")] = False,
    compare: Annotated[bool, Option(description="Also score this site's own model and the adapted one.")] = True,
    study: Annotated[Path | None, Option(description="The study file.", rich_help_panel=_POOL_PANEL)] = None,
    name: Annotated[
        str | None, Option(description="This site's name in the study.", rich_help_panel=_POOL_PANEL)
    ] = None,
    out: Annotated[
        Path | None, Option(description="The file of counts, for `combine`.", rich_help_panel=_POOL_PANEL)
    ] = None,
    abstain: Annotated[
        bool, Option("--abstain", description="Count no patient in the file.", rich_help_panel=_POOL_PANEL)
    ] = False,
    without: o.Without = None,
    *,
    columns: o.ReleaseDataGroup,
    encoders: o.EncoderGroup,
    as_json: o.Json = False,
    yes: o.Yes = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Score a model on this site's held-out patients. With --out, write counts for pooled scores and calibration."""
    evaluation = wardround.evaluate(
        model,
        data,
        by=by or (),
        report=report,
        all_rows=all_rows,
        compare=compare,
        study=study,
        name=name,
        out=out,
        abstain=abstain,
        without=without or (),
        yes=yes,
        overwrite=overwrite,
        **encoders,
        **columns,
    )
    if as_json:
        print(evaluation.model_dump_json(indent=2, ensure_ascii=True))
        return
    from wardround.cli.scores import print_evaluation

    print_evaluation(evaluation)
    if report:
        print(f"Wrote {report}. It has this site's own figures, without noise.")
    if out:
        print(f"Wrote {out} ({out.expanduser().stat().st_size / 1e6:.1f} MB). Send it to the coordinator.")
