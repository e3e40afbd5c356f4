"""The JSON header of a model file. Every field name is a stored key."""

from typing import Any

from pydantic import Field

from wardround.models.calibration import CalibrationHeader
from wardround.study import FrozenConfig, Study


class ModelHeader(FrozenConfig):
    """`classifier` is the classifier's kind and `config` its JSON part. The other fields are those of `Model`."""

    study: Study
    classifier: str
    config: dict[str, Any]
    sites: tuple[str, ...]
    drowned: tuple[str, ...]
    shareable: bool
    calibration: CalibrationHeader | None = None
    evaluation: dict[str, Any] | None = None
    simulated: bool = Field(default=False, exclude_if=lambda simulated: not simulated)
