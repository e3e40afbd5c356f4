"""The `prepare` command."""

from collections.abc import Iterable
from pathlib import Path

from wardround.api.arguments import resolve_study, to_list
from wardround.errors import ConfigurationError
from wardround.models.model import Model
from wardround.outputs.directories import ENCODERS_LAYOUT, check_output_directory
from wardround.outputs.encoder_bundle import write_encoder_bundle
from wardround.storage import PathLike
from wardround.study import Study


def prepare(
    out: PathLike,
    study: Study | PathLike | None = None,
    *,
    model: Model | PathLike | None = None,
    encoders: str | Iterable[str] = (),
    reports: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Download encoders into a directory that an offline machine names in WARDROUND_ENCODERS.

    Args:
        out: The output directory.
        study: Include this study's encoders. Without `study` or `model`, the default encoders are included.
        model: Include this model's encoders.
        encoders: The hub names or directories of further encoders.
        reports: A vision-language model to include.
        overwrite: Replace an earlier output.

    Returns:
        `out`, with `~` expanded.
    """
    if study and model:
        raise ConfigurationError("--study and --model both select the encoders. Leave out --study, or --model.")
    directory = check_output_directory(out, ENCODERS_LAYOUT, overwrite)
    if model:
        study = (model if isinstance(model, Model) else Model.load(model)).study
    write_encoder_bundle(directory, resolve_study(study) if study else None, to_list(encoders), reports)
    return directory
