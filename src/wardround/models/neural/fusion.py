"""OmniMed-FL's eight rules for fusing a text vector and an image vector, and the classification head.

Softmax over a single key is 1, so attending to one pooled image vector is an affine map of it. `attention` is
therefore additive fusion, `attention-384` ignores the text, and only `token-encoder` attends across modalities.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, override

import torch
from torch import Tensor, nn

TEXT_WIDTH = 256
IMAGE_WIDTH = 512
DROPOUT = 0.1
ATTENTION_HEADS = 4
FEED_FORWARD_WIDTH = 512

FusionRule = Literal[
    "concat", "dual-projection", "gated", "attention", "attention-384", "decoder-a", "decoder-b", "token-encoder"
]


class Fusion(nn.Module):
    """Projects h_t (batch, 256) and h_v (batch, 512) to `token_width`, then fuses them into (batch, `width`)."""

    def __init__(self, token_width: int, width: int | None = None) -> None:
        super().__init__()
        self.width = width or token_width
        self.text = nn.Linear(TEXT_WIDTH, token_width)
        self.image = nn.Linear(IMAGE_WIDTH, token_width)

    def forward(self, text: Tensor, image: Tensor) -> Tensor:
        return self.fuse_tokens(self.text(text)[:, None], self.image(image)[:, None]).mean(dim=1)

    def fuse_tokens(self, text: Tensor, image: Tensor) -> Tensor:
        """Map two tokens (batch, 1, token_width) to tokens (batch, count, width) whose mean is the fused vector."""
        raise NotImplementedError


class Concatenation(Fusion):
    def __init__(self, token_width: int) -> None:
        super().__init__(token_width, 2 * token_width)

    @override
    def fuse_tokens(self, text: Tensor, image: Tensor) -> Tensor:
        return torch.cat([text, image], dim=-1)


class GatedResidual(Fusion):
    def __init__(self, token_width: int) -> None:
        super().__init__(token_width)
        self.gate = nn.Linear(2 * token_width, token_width)

    @override
    def fuse_tokens(self, text: Tensor, image: Tensor) -> Tensor:
        return text + self.gate(torch.cat([text, image], dim=-1)).sigmoid() * image


class CrossAttention(Fusion):
    def __init__(self, token_width: int, residual: bool) -> None:
        super().__init__(token_width)
        self.residual = residual
        self.attention = nn.MultiheadAttention(token_width, ATTENTION_HEADS, DROPOUT, batch_first=True)

    @override
    def fuse_tokens(self, text: Tensor, image: Tensor) -> Tensor:
        attended, _ = self.attention(text, image, image, need_weights=False)
        return text + attended if self.residual else attended


class Decoder(Fusion):
    """The text token, or learned queries plus the text token, cross-attend to the image token."""

    def __init__(self, token_width: int, layer_count: int, query_count: int = 0) -> None:
        super().__init__(token_width)
        self.queries = nn.Parameter(0.02 * torch.randn(query_count, token_width)) if query_count else None
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(token_width, ATTENTION_HEADS, FEED_FORWARD_WIDTH, DROPOUT, batch_first=True)
            for _ in range(layer_count)
        )

    @override
    def fuse_tokens(self, text: Tensor, image: Tensor) -> Tensor:
        tokens = text if self.queries is None else self.queries + text
        for layer in self.layers:
            tokens = layer(tokens, image)
        return tokens


class TokenEncoder(Fusion):
    def __init__(self, token_width: int, layer_count: int) -> None:
        super().__init__(token_width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(token_width, ATTENTION_HEADS, FEED_FORWARD_WIDTH, DROPOUT, batch_first=True)
                for _ in range(layer_count)
            )
        )

    @override
    def fuse_tokens(self, text: Tensor, image: Tensor) -> Tensor:
        return self.layers(torch.cat([text, image], dim=1))


FUSION_RULES: dict[FusionRule, Callable[[], Fusion]] = {
    "concat": partial(Concatenation, 384),
    "dual-projection": partial(Concatenation, 256),
    "gated": partial(GatedResidual, 256),
    "attention": partial(CrossAttention, 256, residual=True),
    "attention-384": partial(CrossAttention, 384, residual=False),
    "decoder-a": partial(Decoder, 256, layer_count=1),
    "decoder-b": partial(Decoder, 256, layer_count=2, query_count=2),
    "token-encoder": partial(TokenEncoder, 256, layer_count=2),
}


def build_mlp_head(width: int, label_count: int, input_dropout: float = DROPOUT) -> nn.Module:
    """Return the two-layer head from (batch, width) to logits (batch, label_count)."""
    return nn.Sequential(
        nn.Dropout(input_dropout),
        nn.Linear(width, width // 2),
        nn.GELU(),
        nn.Dropout(DROPOUT),
        nn.Linear(width // 2, label_count),
    )
