"""DINOv2 (Oquab et al. 2023), the architecture of the default image encoder."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.encoders.optimized.checkpoint import Checkpoint
from wardround.encoders.optimized.kernels import Linear, compute_attention, fuse_projections
from wardround.encoders.pooling_config import PoolingConfig


class Dinov2:
    """Runs on images of one `size`.

    The patch embedding and the residual stream are float32 at every precision. So is the class token in the first half
    of the layers, where bfloat16's rounding error would exceed its variation between images.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, size: int) -> None:
        checkpoint.require_config(model_type="dinov2", hidden_act="gelu", use_swiglu_ffn=False, num_channels=3)
        weight, bias = checkpoint.load_affine("embeddings.patch_embeddings.projection")
        self._patch_size = weight.shape[-1]
        if not (grid_size := size // self._patch_size):
            raise ValueError(f"size = {size} is less than patch_size = {self._patch_size}")
        self._patch_embedding = Linear(weight.flatten(1), bias, torch.float32)
        [positions] = checkpoint.load_tensor("embeddings.position_embeddings")
        self._class_token = checkpoint.load_tensor("embeddings.cls_token") + positions[0]
        grid = positions[1:].T.unflatten(1, (math.isqrt(len(positions) - 1), -1))
        self._position_embeddings = F.interpolate(grid[None], grid_size, mode="bicubic").flatten(2).mT.contiguous()
        names = [f"encoder.layer.{index}" for index in range(checkpoint.config["num_hidden_layers"])]
        early_names = [] if dtype == torch.float32 else names[: len(names) // 2]
        self._layers = [
            (_Layer(checkpoint, name, dtype), _Layer(checkpoint, name, torch.float32) if name in early_names else None)
            for name in names
        ]

    def compute_hidden_states(self, inputs: Tensor, pooling: PoolingConfig | None) -> list[Tensor]:
        """Map (batch, 3, size, size) to (batch, tokens, channels) at each of `pooling.depths`, or at every depth."""
        patches = inputs.unfold(2, self._patch_size, self._patch_size).unfold(3, self._patch_size, self._patch_size)
        tokens = self._patch_embedding(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
        tokens = torch.cat([self._class_token.expand(len(inputs), 1, -1), tokens.add_(self._position_embeddings)], 1)
        indices = pooling.get_layer_indices(len(self._layers)) if pooling else range(len(self._layers) + 1)
        states = {0: tokens}
        for index, (layer, float32_layer) in enumerate(self._layers[: max(indices)], start=1):
            tokens = layer(tokens, float32_layer)
            if index in indices:
                states[index] = tokens
        return [states[index] for index in indices]


class _Layer:
    def __init__(self, checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> None:
        load_affine = checkpoint.load_affine

        def load_scaled_linear(part: str, scale_name: str) -> Linear:
            weight, bias = load_affine(f"{name}.{part}")
            scale = checkpoint.load_tensor(f"{name}.{scale_name}.lambda1")
            return Linear(weight * scale[:, None], bias * scale, dtype)

        self._head_count, self._epsilon = checkpoint.config["num_attention_heads"], checkpoint.config["layer_norm_eps"]
        self._norms = load_affine(f"{name}.norm1"), load_affine(f"{name}.norm2")
        query, key, value = (load_affine(f"{name}.attention.attention.{part}") for part in ("query", "key", "value"))
        self._qkv = Linear(*fuse_projections(query, key, value, self._head_count), dtype)
        self._attention_output = load_scaled_linear("attention.output.dense", "layer_scale1")
        self._mlp_input = Linear(*load_affine(f"{name}.mlp.fc1"), dtype, gelu=True)
        self._mlp_output = load_scaled_linear("mlp.fc2", "layer_scale2")

    def __call__(self, tokens: Tensor, float32_layer: "_Layer | None") -> Tensor:
        """`float32_layer`, if given, is a float32 copy of this layer that recomputes the class token."""
        projected = self._project_tokens(tokens)
        output = self._apply_residuals(tokens, compute_attention(projected, self._head_count))
        if float32_layer:
            class_token, projected = tokens[:, :1], projected.float()
            projected[:, :1] = float32_layer._project_tokens(class_token)
            context = compute_attention(projected, self._head_count, query_count=1)
            output[:, :1] = float32_layer._apply_residuals(class_token, context)
        return output

    def _project_tokens(self, tokens: Tensor) -> Tensor:
        return self._qkv(F.layer_norm(tokens, tokens.shape[2:], *self._norms[0], self._epsilon))

    def _apply_residuals(self, tokens: Tensor, context: Tensor) -> Tensor:
        tokens = self._attention_output(context).float().add_(tokens)
        normalized = F.layer_norm(tokens, tokens.shape[2:], *self._norms[1], self._epsilon)
        return tokens.add_(self._mlp_output(self._mlp_input(normalized)))
