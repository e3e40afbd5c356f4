from pathlib import Path
from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_runs


def demo(
    out: o.OutputDirectory = Path("wardround-demo"),
    privacy: Annotated[o.PrivacyLevel, Option(description="The privacy level.")] = "private",
    patients: Annotated[int, Option(description="Patients at each hospital.", show_default="750")] = 750,
    seed: Annotated[int, Option(ge=0, description="Decides the synthetic data.")] = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Make three synthetic hospitals, run the real exchanges of files, and write the report."""
    results = wardround.demo(out, privacy=privacy, patients=patients, seed=seed, overwrite=overwrite)
    print_runs(results["runs"])
    print(f"All data is synthetic. The report is {out / 'report.html'}.")
