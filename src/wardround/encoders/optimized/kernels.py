"""Linear layers and attention, through oneDNN where torch provides it."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.log import get_logger

logger = get_logger(__name__)

type Affine = tuple[Tensor, Tensor]  # a weight and a bias

CENTERING_STRIDE = 8
MAX_WEIGHT_SUM = 2.0**100  # leaves headroom for the values that the attention weights multiply
# `torch.ops.mkldnn._*` is private: an operator may be missing (AttributeError), have another signature, or fail.
OPERATOR_ERRORS = (AttributeError, RuntimeError, TypeError)


def has_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN supports `dtype`. Torch's default for float32 is MKL, at half the rate on AMD CPUs."""
    if torch.cpu.get_capabilities().get("architecture") != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    try:
        return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    except OPERATOR_ERRORS:
        return False


class Linear:
    """A frozen linear layer with optional GELU. Its weight is cast and packed once, not at every call.

    If a oneDNN operator is missing or fails, the layer falls back to `torch.nn.functional.linear`.
    """

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype, *, gelu: bool = False) -> None:
        self._dtype, self._gelu = dtype, gelu
        weight = weight.to(dtype)
        self._parameters = weight, bias.to(dtype)  # one attribute, so that a fallback is atomic across threads
        if weight.is_cpu and has_onednn(dtype):
            try:
                self._parameters = torch.ops.mkldnn._reorder_linear_weight(weight, 512), bias
            except OPERATOR_ERRORS:
                _warn_about_fallback("_reorder_linear_weight")

    def __call__(self, rows: Tensor) -> Tensor:
        """Map (..., input channels) to (..., output channels) in the layer's dtype."""
        if rows.numel() == rows.shape[-1]:  # a single row would be accumulated in another order than a row of a batch
            return self(torch.cat([rows, rows]))[:1]
        rows = rows.to(self._dtype)
        weight, bias = self._parameters
        if weight.is_mkldnn:
            activation = "gelu" if self._gelu else "none"
            try:
                return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, activation, [], "none")
            except OPERATOR_ERRORS:
                _warn_about_fallback("_linear_pointwise")
                self._parameters = weight, bias = weight.to_dense(), bias.to(self._dtype)
        rows = F.linear(rows, weight, bias)
        return F.gelu(rows) if self._gelu else rows


def fuse_projections(query: Affine, key: Affine, value: Affine, head_count: int) -> Affine:
    """Concatenate the three projections for `compute_attention`. Queries are scaled so that scores are in base 2."""
    scale = math.log2(math.e) / math.sqrt(len(query[1]) // head_count)
    return torch.cat([query[0] * scale, key[0], value[0]]), torch.cat([query[1] * scale, key[1], value[1]])


def compute_attention(projected: Tensor, head_count: int, query_count: int | None = None) -> Tensor:
    """Compute multi-head self-attention.

    Args:
        projected: (batch, tokens, 3 × channels), the output of a `fuse_projections` layer.
        head_count: The number of heads.
        query_count: If set, only this many leading tokens are queries. All tokens are keys.

    Returns:
        (batch, queries, channels).
    """
    parts = projected.unflatten(2, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    if projected.dtype == torch.float32 or not projected.is_cpu:
        queries, keys, values = parts
        context = F.scaled_dot_product_attention(queries[:, :, :query_count], keys, values, scale=math.log(2))
        return context.transpose(1, 2).flatten(2)

    # Torch's own kernel multiplies bfloat16 at a sixth of the rate, unless the CPU has AMX.
    queries, keys, values = parts.clone(memory_format=torch.contiguous_format)
    queries = queries[:, :, :query_count]
    # Softmax is invariant to centering the keys on a subsample's mean. Scores become small, which reduces rounding
    # error, and each query's maximum is at least 0, so it has to be subtracted only if the sum overflows.
    keys -= keys[:, :, ::CENTERING_STRIDE].mean(dim=2, keepdim=True)
    weights = (queries @ keys.mT).exp2_()
    sums = weights.sum(dim=3, keepdim=True)
    if sums.max() > MAX_WEIGHT_SUM:
        scores = queries @ keys.mT
        weights = torch.where(sums > MAX_WEIGHT_SUM, (scores - scores.amax(dim=3, keepdim=True)).exp2_(), weights)
        sums = weights.sum(dim=3, keepdim=True)
    return (weights @ values).div_(sums).transpose(1, 2).flatten(2)


@cache
def _warn_about_fallback(operator_name: str) -> None:
    logger.warning(
        f"torch.ops.mkldnn.{operator_name} is missing or fails in torch {torch.__version__}, so encoding falls back "
        "to standard kernels and may be slower."
    )
