import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_table
from wardround.cli.parsing import OptionGroup
from wardround.errors import ConfigurationError


def reproduce(
    name: Annotated[str | None, Argument(description="An experiment, or all. Without one, they are listed.")] = None,
    out: Annotated[Path | None, Option(description="The output directory. Completed runs in it are reused.")] = None,
    data: Annotated[
        Path | None, Option(description="A table with images and notes; or the download that it names.")
    ] = None,
    full: Annotated[bool, Option("--full", description="The paper's own protocol, which needs a GPU.")] = False,
    methods: Annotated[list[str] | None, Option("--method", description="Only this method's rows. Repeatable.")] = None,
    alpha: Annotated[list[float] | None, Option(description="Only the rows with this label skew. Repeatable.")] = None,
    rows: Annotated[list[str] | None, Option("--row", description="Only the row with this label. Repeatable.")] = None,
    seed: Annotated[list[int] | None, Option(description="Overrides the protocol's seeds. Repeatable.")] = None,
    settings: o.Settings = None,
    as_json: o.Json = False,
    *,
    columns: Annotated[o.DataFlags, OptionGroup(omitted=("label_map", "one_row_per_patient", "site", "skip_bad_rows"))],
) -> None:
    """Run a paper's experiment, and write its table and plot beside the published figures."""
    if name is None:
        from wardround.papers.catalog import EXPERIMENTS

        print_table(
            ["name", "what it reproduces"], ([experiment.name, experiment.title] for experiment in EXPERIMENTS.values())
        )
        return
    if out is None:
        raise ConfigurationError("--out is required to run an experiment. Pass the output directory.")
    pages = wardround.reproduce(
        name,
        out,
        data=data,
        full=full,
        methods=methods or (),
        alpha=alpha or (),
        rows=rows or (),
        seed=seed or (),
        settings=o.parse_settings(settings),
        **columns,
    )
    if as_json:
        runs = [run for page in pages for run in json.loads(page.with_suffix(".json").read_bytes())["runs"]]
        print(json.dumps({"runs": runs}, indent=2))
        return
    for page in pages:
        print(page.read_text(encoding="utf-8"))
    print(f"The tables and plots are in {out}.")
