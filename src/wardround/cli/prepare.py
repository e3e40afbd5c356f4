from pathlib import Path
from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o


def prepare(
    out: o.OutputDirectory,
    study: Annotated[
        Path | None, Option(description="Pack this study's encoders.", show_default="the default ones")
    ] = None,
    model: Annotated[Path | None, Option(description="Pack this model's encoders.")] = None,
    encoders: Annotated[
        list[str] | None, Option("--encoder", metavar="NAME", description="A further encoder to pack. Repeatable.")
    ] = None,
    reports: Annotated[str | None, Option(metavar="MODEL", description="A vision-language model to pack too.")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Download encoders into a directory, for an offline machine."""
    directory = wardround.prepare(
        out, study, model=model, encoders=encoders or (), reports=reports, overwrite=overwrite
    )
    size_mb = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file()) / 1e6
    print(f"Wrote {out} ({size_mb:,.0f} MB). Copy it to the other machine, and set WARDROUND_ENCODERS to it there.")
