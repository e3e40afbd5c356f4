from pathlib import Path
from typing import Annotated

from typer import Argument

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_mapping


def inspect(
    file: Annotated[Path, Argument(description="A study, card, update, evaluation, state or model.")],
    as_json: o.Json = False,
) -> None:
    """Show what is in a file."""
    print_mapping(wardround.inspect(file), as_json)
