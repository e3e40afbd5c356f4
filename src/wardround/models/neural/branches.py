"""A network's encoder for each input: frozen and read from the feature cache, tuned with LoRA, or tuned in full."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, Self, override

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.device import DeviceConfig, get_device_config
from wardround.encoders.layout import (
    ImageLayout,
    SummaryToken,
    build_image_inputs,
    detect_summary_token,
    get_image_layout,
    get_max_length,
)
from wardround.encoders.pooling import pool_padded_summary
from wardround.encoders.pooling_config import PoolingConfig
from wardround.encoders.pretrained import PretrainedEncoder
from wardround.encoders.weights import compute_weights_digest
from wardround.errors import ConfigurationError
from wardround.log import get_logger
from wardround.models.neural.image_loader import create_image_loader, select_rows
from wardround.study import EncoderSpec, FrozenConfig, ImageSpec

logger = get_logger(__name__)

MAX_TOKENS = 128
MEAN_POOLING = PoolingConfig(depths=(1.0,), pools=("all",))
CLASS_TOKEN_POOLING = PoolingConfig(depths=(1.0,), pools=("first",), max_tokens=MAX_TOKENS)
# Architectures whose training step is captured in a CUDA graph. Others may synchronise with the host.
CAPTURABLE_MODEL_TYPES = ("resnet", "vit", "distilbert")

# Maps record indices (batch,) to the named input tensors of those records, on the device.
type InputLoader = Callable[[np.ndarray], dict[str, Tensor]]


class TuningConfig(FrozenConfig):
    """How the encoders are trained.

    Attributes:
        start: Whether the encoders start from their pretrained weights or from random ones.
        mixed_precision: Run tuned encoders in bfloat16 if the hardware supports it.
    """

    tuning: Literal["frozen", "lora", "full"] = "frozen"
    start: Literal["public", "random"] = "public"
    lora_rank: int = Field(8, ge=1, le=256)
    mixed_precision: bool = True

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.start == "random" and self.tuning != "full":
            raise ValueError(f'start = "random" needs tuning = "full", not "{self.tuning}"')
        return self

    def create_branch(self, backend: PretrainedEncoder, study_format: int) -> "Branch":
        """Create the branch for the input that `backend` encodes."""
        if self.tuning == "frozen":
            return FrozenBranch(backend)
        return TunedImageBranch(backend, self) if backend.name == "image" else TunedTextBranch(backend, self)

    def resolve_device_config(self) -> DeviceConfig:
        """Return the device and precision of a tuned encoder."""
        default = get_device_config()
        return default if self.mixed_precision else DeviceConfig(default.device, torch.float32)


class Branch(nn.Module):
    """One input's encoder. It outputs the last layer's token mean for an image, and its class token for a note."""

    def __init__(self, backend: PretrainedEncoder, max_tokens: int = MAX_TOKENS) -> None:
        super().__init__()
        self.input_name, self.spec, self.max_tokens = backend.name, backend.spec, max_tokens
        self.pooling = replace(CLASS_TOKEN_POOLING, max_tokens=max_tokens) if backend.name == "text" else MEAN_POOLING
        self.width = backend.get_feature_width(self.pooling)

    @property
    def is_capturable(self) -> bool:
        """Whether `encode` can be captured in a CUDA graph."""
        return True

    def create_loader(self, dataset: EncodedDataset) -> InputLoader:
        """Preprocess `dataset` once, and return the loader of the inputs of `encode`."""
        if self.input_name == "text":
            max_word_count = max((len(note.split()) for note in dataset.load_values("text")), default=0)
            if max_word_count > self.max_tokens // 2:  # a clinical word takes up to about two tokens
                _log_truncation(dataset.study.method.name, self.max_tokens)
        return self._create_loader(dataset)

    def encode(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return the features (batch, width) of a loaded batch, with zeros for a record that lacks the input."""
        raise NotImplementedError

    def _create_loader(self, dataset: EncodedDataset) -> InputLoader:
        raise NotImplementedError


class FrozenBranch(Branch):
    """Reads precomputed features, and has no parameters."""

    @override
    def encode(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs[f"{self.input_name}_features"]

    @override
    def _create_loader(self, dataset: EncodedDataset) -> InputLoader:
        # Cached features have unit norm, and a newly initialised layer expects entries of unit variance.
        scaled = dataset.get_features(self.input_name, self.pooling) * math.sqrt(self.width)
        features = torch.from_numpy(scaled).to(get_device_config().device)
        return lambda indices: {f"{self.input_name}_features": select_rows(features, indices)}


class TunedBranch(Branch):
    """Holds a trainable copy of the pretrained model."""

    def __init__(self, backend: PretrainedEncoder, config: TuningConfig) -> None:
        super().__init__(backend)
        self.device_config = config.resolve_device_config()
        template = _load_template(self.spec, compute_weights_digest(self.spec))
        self.encoder = type(template)(deepcopy(template.config)) if config.start == "random" else deepcopy(template)
        if self.device_config == DeviceConfig(torch.device("cpu"), torch.bfloat16):
            self.encoder.set_attn_implementation("eager")  # on a CPU, torch's fused kernel is slower in bfloat16
        if config.tuning == "lora":
            _add_lora_adapters(self.encoder, config.lora_rank)

    @property
    @override
    def is_capturable(self) -> bool:
        return self.encoder.config.model_type in CAPTURABLE_MODEL_TYPES

    def forward(self, **inputs: Any) -> Tensor:
        """Return the last hidden state in float32: (batch, tokens, width) or (batch, width, rows, columns)."""
        with self.device_config.autocast():
            return self.encoder(**inputs).last_hidden_state.float()


class TunedImageBranch(TunedBranch):
    spec: ImageSpec

    def __init__(self, backend: PretrainedEncoder, config: TuningConfig) -> None:
        super().__init__(backend, config)
        if self.spec.feature_version > 1:
            self.width = _measure_output_width(self.spec, compute_weights_digest(self.spec))

    @cached_property
    def _layout(self) -> ImageLayout | None:
        return get_image_layout(self.encoder, self.spec)

    @override
    def encode(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.extract_features(self.normalize_pixels(inputs["pixels"]))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert `pixels` (batch, size, size, 3) in [0, 255] to the encoder's input (batch, 3, size, size)."""
        from wardround.encoders.image_inference import normalize_pixels

        return normalize_pixels(pixels, self.spec)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the features (batch, width) of normalised `images` (batch, 3, size, size)."""
        # cuDNN's tensor-core convolutions are channels-last. On a CPU, that layout can crash the backward pass
        # through a narrow convolution (torch 2.13).
        images = images.contiguous(memory_format=torch.channels_last if images.is_cuda else torch.contiguous_format)
        hidden = self(**build_image_inputs(self.encoder, images))
        hidden = self._layout.drop_auxiliary_tokens(hidden) if self._layout else hidden
        return hidden.mean(dim=1 if hidden.ndim == 3 else (2, 3))

    @override
    def _create_loader(self, dataset: EncodedDataset) -> InputLoader:
        load_images = create_image_loader(dataset, self.spec.size, self.device_config.device)
        return lambda indices: {"pixels": load_images(indices)}


class TunedTextBranch(TunedBranch):
    def __init__(self, backend: PretrainedEncoder, config: TuningConfig) -> None:
        super().__init__(backend, config)
        self._summary_token: SummaryToken = "first"
        if self.spec.feature_version > 1:
            self._summary_token = _detect_template_summary_token(self.spec, compute_weights_digest(self.spec))

    @override
    def encode(self, inputs: dict[str, Tensor]) -> Tensor:
        features = torch.zeros(len(inputs["has_note"]), self.width, device=self.device_config.device)
        if "note_rows" not in inputs:
            return features
        hidden = self(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        summaries = pool_padded_summary(hidden, inputs["attention_mask"], self._summary_token)
        return features.index_copy(0, inputs["note_rows"], summaries)

    @override
    def _create_loader(self, dataset: EncodedDataset) -> InputLoader:
        has_note, device = dataset.get_presence("text"), self.device_config.device
        if not has_note.any():
            return lambda _: {}
        tokenizer = _load_shared_tokenizer(self.spec, compute_weights_digest(self.spec))
        max_length = min(MAX_TOKENS, get_max_length(self.encoder, tokenizer))
        notes = dataset.load_values("text").tolist()
        tokens = tokenizer(notes, padding="longest", truncation=True, max_length=max_length, return_tensors="pt")
        lengths = tokens["attention_mask"].sum(dim=1).numpy()
        tensors = {name: tokens[name].to(device) for name in ("input_ids", "attention_mask")}

        def load_tokens(indices: np.ndarray) -> dict[str, Tensor]:
            rows = np.flatnonzero(has_note[indices])
            if not len(rows):
                return {}
            # On CUDA all batches are padded to one length, so that they share one graph.
            length = None if device.type == "cuda" else lengths[indices[rows]].max()
            inputs = {name: select_rows(tensor, indices[rows])[:, :length] for name, tensor in tensors.items()}
            return inputs | {"note_rows": select_rows(torch.arange(len(indices), device=device), rows)}

        return load_tokens


@lru_cache(maxsize=2)
def _load_template(spec: EncoderSpec, _weights_digest: str) -> Any:
    """Load an encoder once per process and digest. Every site and round trains a copy."""
    from wardround.encoders.loading import load_encoder

    return load_encoder(spec)


@lru_cache(maxsize=2)
def _load_shared_tokenizer(spec: EncoderSpec, _weights_digest: str) -> Any:
    from wardround.encoders.loading import load_tokenizer

    return load_tokenizer(spec)


@cache
def _measure_output_width(spec: ImageSpec, weights_digest: str) -> int:
    """MobileViT and others widen their output after the last hidden state, which `get_feature_width` reads."""
    template = _load_template(spec, weights_digest)
    with torch.no_grad():
        hidden = template(**build_image_inputs(template, torch.zeros(1, 3, spec.size, spec.size))).last_hidden_state
    return hidden.shape[2 if hidden.ndim == 3 else 1]


@cache
def _detect_template_summary_token(spec: EncoderSpec, weights_digest: str) -> SummaryToken:
    template, tokenizer = _load_template(spec, weights_digest), _load_shared_tokenizer(spec, weights_digest)
    return detect_summary_token(template, tokenizer, spec)


@cache
def _log_truncation(method_name: str, max_tokens: int) -> None:
    logger.warning(
        f"Some notes may be truncated: {method_name} reads only the first {max_tokens} tokens of each, about "
        f"{round(0.7 * max_tokens, -1):.0f} words. closed-form reads whole notes."
    )


def _add_lora_adapters(encoder: nn.Module, rank: int) -> None:
    """Freeze `encoder`, and add LoRA factors to its linear layers or, if it has none, to its convolutions."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer, with a transposed weight

    layers = {name: layer for name, layer in encoder.named_modules() if not name.startswith("pooler")}
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D)]
    convolutions = [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
    if not linear and not convolutions:
        raise ConfigurationError(
            'tuning = "lora" needs a linear or convolutional layer, and this encoder has none. '
            'Set tuning to "frozen" or "full".'
        )
    is_transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=linear or convolutions, fan_in_fan_out=is_transposed
    )
    inject_adapter_in_model(config, encoder)
