from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o
from wardround.cli.parsing import OptionGroup

# The ignored options let a site pass the same columns to every command.
_DATA_OPTIONS = OptionGroup(
    omitted=("label_map", "text", "one_row_per_patient", "site"), ignored=("label", "uncertain", "patient", "split")
)
_SERVER_PANEL = "An OpenAI-compatible server (its key goes in WARDROUND_REPORT_KEY)"


def describe(
    data: o.Data,
    out: o.OutputFile,
    model: Annotated[
        str | None,
        Option(description="A vision-language model: name or directory.", show_default="SmolVLM-256M-Instruct"),
    ] = None,
    prompt: o.Prompt = None,
    max_tokens: Annotated[int | None, Option(description="The token limit of a report.", show_default="64")] = None,
    size: Annotated[int | None, Option(description="The model's input size, in pixels.")] = None,
    server: Annotated[
        str | None, Option(description="Such as http://localhost:8000/v1.", rich_help_panel=_SERVER_PANEL)
    ] = None,
    allow_host: Annotated[
        str | None,
        Option(description="Consent to send the images to this other machine.", rich_help_panel=_SERVER_PANEL),
    ] = None,
    timeout: Annotated[
        float | None,
        Option(description="Seconds to wait for a reply.", show_default="120", rich_help_panel=_SERVER_PANEL),
    ] = None,
    *,
    columns: Annotated[o.DataFlags, _DATA_OPTIONS],
    overwrite: o.Overwrite = False,
) -> None:
    """Add a column of reports that a vision-language model writes about the images."""
    table = wardround.describe(
        data,
        out,
        model=model,
        prompt=prompt,
        max_tokens=max_tokens,
        size=size,
        server=server,
        allow_host=allow_host,
        timeout=timeout,
        overwrite=overwrite,
        **columns,
    )
    print(f"Wrote {(table['report'] != '').sum():,} generated reports on {len(table):,} images to {out}.")
