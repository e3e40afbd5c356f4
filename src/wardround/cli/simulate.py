from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_runs
from wardround.cli.parsing import OptionGroup


def simulate(
    data: o.Data,
    out: o.OutputDirectory,
    study: Annotated[Path | None, Option(description="A study file. Without one, defaults are used.")] = None,
    methods: Annotated[
        list[str] | None, Option("--method", description="A method, local or pooled. Repeatable.")
    ] = None,
    settings: o.Settings = None,
    sites: Annotated[
        int | None, Option(description="How many sites to deal patients out to.", show_default="5")
    ] = None,
    alpha: Annotated[
        float | None, Option(description="Dirichlet label skew; smaller is stronger.", show_default="IID")
    ] = None,
    partition: Annotated[
        Literal["iid", "omnimed", "fedmme"] | None, Option(description="Whose scheme deals them.")
    ] = None,
    seed: Annotated[int | None, Option(description="Decides splits, partitions and training; never noise.")] = None,
    privacy: Annotated[
        o.PrivacyLevel | None, Option(description="The privacy level.", show_default="the study's, or open")
    ] = None,
    epsilon: o.Epsilon = None,
    public_data: o.PublicData = None,
    compare: Annotated[bool, Option(description="Set closed-form beside each site alone, pooling and privacy.")] = True,
    calibrate: Annotated[bool, Option(description="Also play the evaluation exchange: calibrated-model/.")] = True,
    *,
    columns: Annotated[o.DataFlags, OptionGroup(omitted=("one_row_per_patient",))],
    study_options: o.StudyGroup,
    overwrite: o.Overwrite = False,
) -> None:
    """Play a whole federation on this machine: results.json, report.html and the first method's model."""
    results = wardround.simulate(
        data,
        out,
        study=study,
        methods=methods or (),
        settings=o.parse_settings(settings),
        sites=sites,
        alpha=alpha,
        partition=partition,
        seed=seed,
        privacy=privacy,
        epsilon=epsilon,
        public_data=public_data,
        compare=compare,
        calibrate=calibrate,
        overwrite=overwrite,
        **columns,
        **study_options,
    )
    print_runs(results["runs"])
    print(f"The report is {out / 'report.html'}.")
