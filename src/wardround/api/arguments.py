"""Conversion of the arguments that several commands share."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

from wardround.data.options import DataKeywords, DataOptions
from wardround.errors import ConfigurationError
from wardround.log import get_logger
from wardround.storage import PathLike
from wardround.study import Study

if TYPE_CHECKING:
    from wardround.models.model import Model

logger = get_logger(__name__)


class EncoderKeywords(TypedDict, total=False):
    """The directories of a model's encoders, if they differ from those in its study. The files must be identical."""

    image_encoder: str | None
    text_encoder: str | None


class ModelKeywords(EncoderKeywords, DataKeywords):
    """The keywords of a command that applies a model to data."""


def split_keywords[Group](keywords: Mapping[str, Any], group: type[Group]) -> tuple[Group, DataKeywords]:
    """Return the non-empty `keywords` that belong to the TypedDict `group`, and the keywords that do not belong."""
    names = group.__annotations__
    members = {name: keywords[name] for name in names if keywords.get(name) or keywords.get(name) is False}
    others = {name: value for name, value in keywords.items() if name not in names}
    return cast("Group", members), cast("DataKeywords", others)


def resolve_study(study: Study | PathLike) -> Study:
    """Return `study`, loading it if it is a path."""
    return study if isinstance(study, Study) else Study.load(study)


def resolve_model(model: "Model | PathLike", keywords: ModelKeywords) -> tuple["Model", DataOptions]:
    """Return `model`, loading it if it is a path, and the options for reading its data."""
    from wardround.models.model import Model  # slow to import, and `init` does not need it

    encoders, data_keywords = split_keywords(keywords, EncoderKeywords)
    options = DataOptions.from_keywords(**data_keywords)
    return model if isinstance(model, Model) else Model.load(model, **encoders), options


def to_list[Item: PathLike](values: Item | Iterable[Item]) -> list[Item]:
    """Return one name or path, or an iterable of them, as a list."""
    return [cast("Item", values)] if isinstance(values, str | os.PathLike) else list(values)


def build_privacy_fields(level: str | None, epsilon: float | None) -> dict[str, Any]:
    """Return the `[privacy]` fields that the caller set. `epsilon` implies the `private` level."""
    if epsilon is None:
        return {"level": level} if level else {}
    if level not in (None, "private"):
        raise ConfigurationError(
            f"--epsilon {epsilon:g} has no effect at the {level} level. Leave out --epsilon, or use --privacy private."
        )
    return {"level": "private", "epsilon": epsilon}


def warn_relative_image_paths(data: object, out: PathLike, image_root: PathLike | None = None) -> None:
    """Warn if `out`, a copy of the table file `data`, is in a directory from which its image paths do not resolve."""
    if isinstance(data, str | os.PathLike) and Path(data).is_file():
        directory = Path(data).resolve().parent
        if Path(out).resolve().parent != directory:
            logger.warning(
                f"Image paths are unchanged, so use the new table with --image-root {image_root or directory}"
            )
