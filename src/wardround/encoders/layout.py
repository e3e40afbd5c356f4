"""The token layouts of transformers models, converted to the layouts that `pooling` reads.

An image layer becomes either (batch, 1 + patches, channels), with the class token first and the patches in row-major
order, or a feature map (batch, channels, rows, columns) if the model has no class token.
"""

import inspect
from dataclasses import dataclass
from math import isqrt
from typing import Any, Literal

import torch
from torch import Tensor

from wardround.study import EncoderSpec, ImageSpec

# The names that transformers gives to the learned tokens that precede the patches.
CLASS_TOKEN_NAMES = ("cls_token", "class_embedding")
AUXILIARY_TOKEN_NAMES = ("distillation_token", "register_tokens")

# The token that represents a whole text. "mean" is for a bidirectional model without a class token.
SummaryToken = Literal["first", "last", "mean"]


@dataclass(frozen=True)
class ImageLayout:
    """The tokens before the patches: a class token, then `auxiliary_count` register or distillation tokens."""

    has_class_token: bool = True
    auxiliary_count: int = 0

    def drop_auxiliary_tokens(self, layer: Tensor) -> Tensor:
        """Return (batch, tokens, channels) without the auxiliary tokens. A feature map is returned unchanged."""
        if layer.ndim == 4 or not self.auxiliary_count:
            return layer
        start = int(self.has_class_token)
        return torch.cat([layer[:, :start], layer[:, start + self.auxiliary_count :]], dim=1)

    def convert_layer(self, layer: Tensor) -> Tensor:
        """Convert a hidden state to one of the two layouts in the module docstring.

        Args:
            layer: (batch, tokens, channels) or (batch, channels, rows, columns).

        Returns:
            (batch, 1 + patches, channels) or (batch, channels, rows, columns).

        Raises:
            ValueError: The patch tokens do not form a square grid.
        """
        if layer.ndim == 4:
            return layer
        layer = self.drop_auxiliary_tokens(layer)
        patch_count = layer.shape[1] - self.has_class_token
        side = isqrt(patch_count)
        if side**2 != patch_count:
            raise ValueError(f"unsupported token layout: {patch_count} patch tokens do not form a square grid")
        return layer if self.has_class_token else layer.unflatten(1, (side, side)).permute(0, 3, 1, 2)


def get_image_layout(model: Any, spec: ImageSpec) -> ImageLayout | None:
    """Read the layout from the model's learned tokens. Returns None for `feature_version` 1, which converts nothing."""
    if spec.feature_version == 1:
        return None
    parameters = {
        name.rpartition(".")[2]: parameter
        for name, parameter in model.named_parameters()
        if not name.startswith("head.")  # AIMv2's `head.cls_token` is a pooling query, and is in no hidden state
    }
    return ImageLayout(
        has_class_token=any(name in parameters for name in CLASS_TOKEN_NAMES),
        auxiliary_count=sum(parameters[name].shape[-2] for name in AUXILIARY_TOKEN_NAMES if name in parameters),
    )


def build_image_inputs(model: Any, pixel_values: Tensor) -> dict[str, Any]:
    """Build the keyword arguments of an image model's `forward`.

    Args:
        model: A transformers vision model.
        pixel_values: (batch, 3, size, size), normalised. `size` may differ from the model's native size.

    Returns:
        The arguments, on the device of `pixel_values`.
    """
    parameters = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {"pixel_values": pixel_values}
    if "interpolate_pos_encoding" in parameters:
        inputs["interpolate_pos_encoding"] = True
    if "noise" in parameters or "spatial_shapes" in parameters:
        patch_size, batch_size, device = model.config.patch_size, len(pixel_values), pixel_values.device
        side = pixel_values.shape[-1] // patch_size
        if "noise" in parameters:  # ViT-MAE sorts the patches by `noise`, which is random by default
            inputs["noise"] = torch.arange(side**2, dtype=torch.float32, device=device).expand(batch_size, -1)
        else:  # SigLIP 2 NaFlex takes flattened patches
            patches = pixel_values.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
            inputs["pixel_values"] = patches.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
            inputs["pixel_attention_mask"] = torch.ones(batch_size, side**2, dtype=torch.long, device=device)
            inputs["spatial_shapes"] = torch.full((batch_size, 2), side, device=device)
    return inputs


@torch.no_grad()
def detect_summary_token(model: Any, tokenizer: Any, spec: EncoderSpec) -> SummaryToken:
    """Find the token that stands in for a text model's class token.

    Args:
        model: A transformers text model in eval mode.
        tokenizer: Its tokenizer.
        spec: With `feature_version` 1, the result is always "first".

    Returns:
        "last" if attention is causal, else "first" if the tokenizer prepends a special token, else "mean".
    """
    if spec.feature_version == 1:
        return "first"
    # Configurations do not reliably declare causal attention, so test whether token 0 depends on token 1.
    first, second = (
        model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state[0, 0]
        for ids in torch.tensor([[[4, 5]], [[4, 6]]], device=next(model.parameters()).device)
    )
    if (first - second).norm() <= 1e-5 * first.norm():
        return "last"
    return "first" if tokenizer.backend_tokenizer.encode("a").special_tokens_mask[0] else "mean"


def get_max_length(model: Any, tokenizer: Any) -> int:
    """Return the most tokens that a text model accepts. RoBERTa and MPNet number positions from `padding_idx + 1`."""
    embedding = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(embedding, "padding_idx", None)
    position_count = getattr(model.config, "max_position_embeddings", None) or -1
    if position_count < 0:  # XLNet declares no limit as -1
        return int(tokenizer.model_max_length)
    return min(tokenizer.model_max_length, position_count - (0 if padding_index is None else padding_index + 1))
