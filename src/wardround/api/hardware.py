"""The `hardware` command."""

from wardround.api.arguments import resolve_study
from wardround.encoders.hardware import HardwareReport, measure_hardware
from wardround.storage import PathLike
from wardround.study import Study


def hardware(study: Study | PathLike | None = None) -> HardwareReport:
    """Time the encoders of `study`, or the default ones, and compare them with transformers in float32 on the CPU."""
    return measure_hardware(resolve_study(study) if study else None)
