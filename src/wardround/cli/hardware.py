import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_mapping, print_table
from wardround.errors import EncoderError

if TYPE_CHECKING:
    from wardround.encoders.hardware import EncoderTrial


def hardware(
    study: Annotated[
        Path | None, Option(description="Test this study's encoders.", show_default="the default ones")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Show the device and precision that encoding will use, check them against float32 on the CPU, and time them."""
    report = wardround.hardware(study)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print_mapping({"processor": report.processor, "device": report.device, "precision": report.precision})
        header = ["reads", "encoder", "records a second", "reference", "difference", "agrees"]
        print_table(header, map(_format_row, report.encoders))
        print(f"The reference is transformers in float32 on the CPU. Features may differ by {report.tolerance:.0%}.")
    if not report.agrees:
        raise EncoderError(
            "This machine's features differ from the reference, so other sites would refuse its updates. "
            "Set WARDROUND_PRECISION=float32 or WARDROUND_DEVICE=cpu, and try again."
        )


def _format_row(trial: "EncoderTrial") -> list[str]:
    rates = (f"{rate:,.1f}" for rate in (trial.per_second, trial.reference_per_second))
    return [trial.modality, trial.encoder, *rates, f"{trial.difference:.2%}", "yes" if trial.agrees else "NO"]
