from pathlib import Path
from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o


def init(
    data: o.Data,
    out: o.OutputFile = Path("study.toml"),
    privacy: Annotated[o.PrivacyLevel, Option(description="The privacy level.")] = "private",
    epsilon: o.Epsilon = None,
    method: Annotated[str, Option(description="The method.", show_default="closed-form")] = "closed-form",
    settings: o.Settings = None,
    labels: Annotated[
        str | None, Option(description="All labels, parted by commas.", show_default="the data's")
    ] = None,
    hold_out: Annotated[
        float, Option(description="The share of patients kept back for evaluate, without a split.")
    ] = 0.0,
    public_data: o.PublicData = None,
    *,
    columns: o.LocalDataGroup,
    study_options: o.StudyGroup,
    yes: o.Yes = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Draft a study: the labels, encoders, method and privacy level that all sites agree on."""
    wardround.init(
        data,
        out,
        privacy=privacy,
        epsilon=epsilon,
        method=method,
        settings=o.parse_settings(settings),
        labels=[name.strip() for name in labels.split(",")] if labels else (),
        hold_out=hold_out,
        public_data=public_data,
        yes=yes,
        overwrite=overwrite,
        **study_options,
        **columns,
    )
    next_command = "contribute" if privacy == "open" else "enroll"
    print(f"Wrote {out}. Send it to the sites, who each run `wardround {next_command}`.")
