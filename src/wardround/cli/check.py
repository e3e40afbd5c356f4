import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import wardround
from wardround.cli import options as o
from wardround.cli.parsing import OptionGroup


def check(
    data: o.Data,
    study: Annotated[
        Path | None, Option(description="The study whose labels and modalities the data must fit.")
    ] = None,
    multi_label: o.MultiLabel = None,
    *,
    columns: Annotated[o.DataFlags, OptionGroup(omitted=("skip_bad_rows",))],
    as_json: o.Json = False,
) -> None:
    """List every problem in the data, with its remedy. Exits with 1 if any is an error."""
    findings = wardround.check(data, study, multi_label=multi_label, **columns)
    if as_json:
        print(json.dumps(findings.summary() | {"problems": list(map(asdict, findings.problems))}, indent=2))
    else:
        print(findings)
    if findings.errors:
        raise Exit(1)
