"""The `inspect` command."""

from pathlib import Path
from typing import Any

from wardround.federation.inspection import describe_file
from wardround.storage import PathLike


def inspect(file: PathLike) -> dict[str, Any]:
    """Check the integrity of a study, card, withdrawal, update, evaluation, state or model, and describe it."""
    return describe_file(Path(file).expanduser())
