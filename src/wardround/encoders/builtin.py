"""The built-in image encoder: one residual block with fixed random weights, generated without a download.

A network that is trained from scratch takes only its pixel statistics, mean 0.5 and standard deviation 0.5. Its
features serve the probes and the out-of-distribution check.
"""

import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy

from wardround.seeds import generate_shared_signs
from wardround.storage import create_private_directory, get_cache_directory, write_atomically

BUILTIN_ENCODER = "builtin:random-features"
CHANNEL_COUNT = 32
# Each convolution's name, input channels and kernel size. These and the configurations determine the pinned digest.
CONVOLUTIONS = (
    ("embedder.embedder", 3, 7),
    ("encoder.stages.0.layers.0.layer.0", CHANNEL_COUNT, 3),
    ("encoder.stages.0.layers.0.layer.1", CHANNEL_COUNT, 3),
)
MODEL_CONFIG = {
    "model_type": "resnet",
    "layer_type": "basic",
    "embedding_size": CHANNEL_COUNT,
    "hidden_sizes": [CHANNEL_COUNT],
    "depths": [1],
}
PROCESSOR_CONFIG = {"image_processor_type": "ViTImageProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def get_builtin_directory() -> Path:
    """Return the cache directory with the encoder's files, which are identical on every machine."""
    directory = create_private_directory(get_cache_directory() / "builtin-random-features")
    if not (directory / "model.safetensors").is_file():
        for name, content in (
            ("config.json", json.dumps(MODEL_CONFIG).encode()),
            ("preprocessor_config.json", json.dumps(PROCESSOR_CONFIG).encode()),
            ("model.safetensors", safetensors.numpy.save(_create_weights(), {"format": "pt"})),
        ):
            with write_atomically(directory / name) as path:
                path.write_bytes(content)
    return directory


def _create_weights() -> dict[str, np.ndarray]:
    weights = {}
    for name, input_channels, kernel_size in CONVOLUTIONS:
        signs = generate_shared_signs(
            (CHANNEL_COUNT, input_channels, kernel_size, kernel_size), 0, "builtin encoder", name
        )
        weights[f"{name}.convolution.weight"] = (signs * math.sqrt(2 / signs[0].size)).astype(np.float32)
        for key, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{name}.normalization.{key}"] = np.full(CHANNEL_COUNT, value, np.float32)
    return weights
