"""Pooling an encoder's hidden states into one vector per record."""

from collections.abc import Sequence

import numpy as np
import torch

from wardround.encoders.layout import SummaryToken
from wardround.encoders.pooling_config import Pool, PoolingConfig


def select_layers(hidden_states: Sequence[torch.Tensor], pooling: PoolingConfig) -> list[torch.Tensor]:
    """Return the layers at `pooling.depths`. Entry 0 of `hidden_states` is the embedding, not a layer."""
    return [hidden_states[index] for index in pooling.get_layer_indices(len(hidden_states) - 1)]


def pool_layers(
    layers: Sequence[torch.Tensor], pooling: PoolingConfig, summary_token: SummaryToken = "first"
) -> np.ndarray:
    """Apply `pool_layer` to each layer and pool, and concatenate the blocks to (batch, width) float32."""
    blocks = [pool_layer(layer.float(), pool, summary_token) for layer in layers for pool in pooling.pools]
    if pooling.unit:
        blocks = [torch.nn.functional.normalize(block, dim=1) for block in blocks]
    return torch.cat(blocks, dim=1).cpu().numpy()


def pool_layer(layer: torch.Tensor, pool: Pool, summary_token: SummaryToken = "first") -> torch.Tensor:
    """Reduce one layer over its tokens or positions.

    Args:
        layer: (batch, tokens, channels) without padding, or (batch, channels, height, width).
        pool: The reduction, as defined in `PoolingConfig`.
        summary_token: The token that stands in for the class token.

    Returns:
        (batch, channels).
    """
    if layer.ndim == 4:
        return layer.amax(dim=(2, 3)) if pool == "first" else layer.mean(dim=(2, 3))
    if pool != "all" and summary_token != "mean":
        summary, others = (layer[:, 0], layer[:, 1:]) if summary_token == "first" else (layer[:, -1], layer[:, :-1])
        if pool == "first":
            return summary
        layer = others
    return layer.sum(dim=1) / max(1, layer.shape[1])


def pool_padded_summary(layer: torch.Tensor, mask: torch.Tensor, summary_token: SummaryToken) -> torch.Tensor:
    """Compute the pool `first` of a right-padded batch of texts.

    Args:
        layer: (batch, tokens, channels).
        mask: (batch, tokens), 1 for a token and 0 for padding.
        summary_token: The token that stands in for the class token.

    Returns:
        (batch, channels).
    """
    if summary_token == "first":
        return layer[:, 0]
    lengths = mask.sum(dim=1, keepdim=True)
    if summary_token == "last":
        return layer.take_along_dim(lengths[..., None] - 1, dim=1)[:, 0]
    return (layer * mask[..., None]).sum(dim=1) / lengths
