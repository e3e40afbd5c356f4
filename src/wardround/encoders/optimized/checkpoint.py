"""Reading a model's files without transformers, which takes seconds to import."""

import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from wardround.encoders.device import DeviceConfig
from wardround.encoders.optimized.kernels import Affine
from wardround.encoders.weights import compute_weights_digest, get_encoder_directory
from wardround.study import EncoderSpec


class Checkpoint:
    """The config.json and model.safetensors of `directory`. Tensors are loaded onto `device`."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        self.directory, self.device = directory, device
        self.config: dict[str, Any] = json.loads((directory / "config.json").read_bytes())
        self._file = safe_open(directory / "model.safetensors", "pt")

    def require_config(self, **expected: object) -> None:
        """Raise `NotImplementedError` if the configuration sets one of these keys to another value."""
        if mismatched_keys := [key for key, value in expected.items() if self.config.get(key, value) != value]:
            raise NotImplementedError(mismatched_keys)

    def load_tensor(self, name: str) -> torch.Tensor:
        """Return a float32 copy of the tensor `name`."""
        return self._file.get_tensor(name).to(self.device, torch.float32, copy=True)

    def load_affine(self, name: str) -> Affine:
        """Return the weight and the bias of the module `name`."""
        return self.load_tensor(f"{name}.weight"), self.load_tensor(f"{name}.bias")


def load_optimized_model[Model](
    model_class: Callable[..., Model], spec: EncoderSpec, device_config: DeviceConfig, *arguments: object
) -> Model | None:
    """Return a shared `model_class(checkpoint, dtype, *arguments)`, or None if it does not support the files."""
    if device_config.force_transformers:
        return None
    directory, weights = get_encoder_directory(spec), compute_weights_digest(spec)
    return _build_model(model_class, directory, weights, device_config, *arguments)


@lru_cache(maxsize=3)
def _build_model(
    model_class: Callable[..., Any], directory: Path, _weights: str, device_config: DeviceConfig, *arguments: object
) -> Any:
    try:
        return model_class(Checkpoint(directory, device_config.device), device_config.dtype, *arguments)
    except (NotImplementedError, KeyError, OSError, ValueError, SafetensorError):
        return None  # transformers then loads the model, or reports the error
