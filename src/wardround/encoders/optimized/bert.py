"""BERT (Devlin et al. 2019), the architecture of the default text encoder."""

import json
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.encoders.layout import SummaryToken
from wardround.encoders.optimized.checkpoint import Checkpoint
from wardround.encoders.optimized.kernels import Linear, compute_attention, fuse_projections
from wardround.encoders.pooling_config import PoolingConfig

ROW_ALIGNMENT = 64  # oneDNN compiles a kernel for each row count, so row counts are padded to a multiple of this


class Bert:
    """Runs on concatenated token windows, which avoids padding them to one length."""

    summary_token: SummaryToken = "first"

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        checkpoint.require_config(
            model_type="bert", hidden_act="gelu", position_embedding_type="absolute", is_decoder=False
        )
        self._word_embeddings, positions, token_types = (
            checkpoint.load_tensor(f"embeddings.{name}_embeddings.weight")
            for name in ("word", "position", "token_type")
        )
        self._position_embeddings = positions + token_types[0]
        self._norm = (*checkpoint.load_affine("embeddings.LayerNorm"), checkpoint.config["layer_norm_eps"])
        layer_count = checkpoint.config["num_hidden_layers"]
        self._layers = [_Layer(checkpoint, f"encoder.layer.{index}", dtype) for index in range(layer_count)]

        self.tokenizer_json = (checkpoint.directory / "tokenizer.json").read_text(encoding="utf-8")
        tokenizer_config = json.loads((checkpoint.directory / "tokenizer_config.json").read_bytes())
        self.pad_token_id = checkpoint.config["pad_token_id"]
        self.max_length = min(len(positions), tokenizer_config.get("model_max_length", len(positions)))
        normalizer = json.loads(self.tokenizer_json)["normalizer"] or {}
        if normalizer.get("lowercase") != tokenizer_config.get("do_lower_case", True):
            raise NotImplementedError("transformers would override `lowercase` in tokenizer.json")

    def compute_hidden_states(self, windows: Sequence[list[int]], pooling: PoolingConfig) -> list[Tensor]:
        """Return (tokens of all `windows`, channels) at each of `pooling.depths`."""
        lengths = [len(window) for window in windows]
        tokens = torch.cat(
            [self._word_embeddings[torch.tensor(ids)] + self._position_embeddings[: len(ids)] for ids in windows]
        )
        tokens = F.layer_norm(F.pad(tokens, (0, 0, 0, -len(tokens) % ROW_ALIGNMENT)), tokens.shape[1:], *self._norm)
        indices, states = pooling.get_layer_indices(len(self._layers)), {}
        for index, layer in enumerate(self._layers[: max(indices)], start=1):
            tokens = layer(tokens, lengths)
            if index in indices:
                states[index] = tokens[: sum(lengths)]
        return [states[index] for index in indices]


class _Layer:
    def __init__(self, checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> None:
        load_affine = checkpoint.load_affine
        self._head_count, self._epsilon = checkpoint.config["num_attention_heads"], checkpoint.config["layer_norm_eps"]
        self._norms = [load_affine(f"{name}.{part}.LayerNorm") for part in ("attention.output", "output")]
        query, key, value = (load_affine(f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
        self._qkv = Linear(*fuse_projections(query, key, value, self._head_count), dtype)
        self._attention_output = Linear(*load_affine(f"{name}.attention.output.dense"), dtype)
        self._mlp_input = Linear(*load_affine(f"{name}.intermediate.dense"), dtype, gelu=True)
        self._mlp_output = Linear(*load_affine(f"{name}.output.dense"), dtype)

    def __call__(self, tokens: Tensor, lengths: list[int]) -> Tensor:
        # Attention is float32: with narrow heads and many distinct lengths, bfloat16 is no faster.
        *windows, padding = self._qkv(tokens).float().split([*lengths, len(tokens) - sum(lengths)])
        contexts = [compute_attention(window[None], self._head_count)[0] for window in windows]
        tokens = tokens + self._attention_output(torch.cat([*contexts, padding.chunk(3, 1)[0]]))
        tokens = F.layer_norm(tokens, tokens.shape[1:], *self._norms[0], self._epsilon)
        tokens = tokens + self._mlp_output(self._mlp_input(tokens))
        return F.layer_norm(tokens, tokens.shape[1:], *self._norms[1], self._epsilon)
