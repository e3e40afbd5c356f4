"""Optimized generation for SmolVLM and Idefics3, whose default processing enlarges any image to seventeen tiles."""

from functools import cached_property
from typing import Any, override

import torch
from PIL import Image
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from wardround.captioning.generator import ReportGenerator
from wardround.study import ReportSpec

SMOLVLM_MODEL_TYPES = ("idefics3", "smolvlm")
PATCHES_PER_BATCH = 1024  # the vision tower's activations fit in a CPU's cache


class SmolVlmGenerator(ReportGenerator):
    """Uses one tile of at most `spec.size`. The prompt precedes the image, so its keys and values are shared."""

    cpu_batch_size = 64

    def __init__(self, model: Any, processor: Any, spec: ReportSpec) -> None:
        super().__init__(model, processor, spec)
        self.eos_token_ids = torch.tensor(model.generation_config.eos_token_id, device=model.device)
        self._vision_model = model.model.vision_model
        config = self._vision_model.config
        self._native_grid_size = config.image_size // config.patch_size
        self._grid_size = min(spec.size // config.patch_size, self._native_grid_size)
        self._tile_size = self._grid_size * config.patch_size

    @override
    def generate_replies(self, images: list[Image.Image]) -> list[str]:
        inputs = self._build_tile_inputs(images)
        prefix_length, prefix_cache = self._prefix
        capacity, cache = inputs["input_ids"].shape[1] + self.spec.max_tokens, DynamicCache()
        cache.layers = [
            PreallocatedCacheLayer(layer.keys, layer.values, len(images), capacity) for layer in prefix_cache.layers
        ]
        embeddings = self._embed_inputs(inputs["input_ids"][:, prefix_length:], inputs["pixel_values"])
        return self.processor.batch_decode(self._decode_greedily(embeddings, cache), skip_special_tokens=True)

    def _build_tile_inputs(self, images: list[Image.Image]) -> Any:
        options = {"do_image_splitting": False, "do_resize": False, "max_image_size": {"longest_edge": self._tile_size}}
        return self.build_inputs(images, {"type": "text", "text": self.spec.prompt}, {"type": "image"}, **options)

    @cached_property
    def _prefix(self) -> tuple[int, DynamicCache]:
        """The number of tokens before the image, and their keys and values."""
        ids = self._build_tile_inputs([Image.new("RGB", (self._tile_size, self._tile_size))])["input_ids"]
        length, cache = ids[0].tolist().index(self.model.config.image_token_id), DynamicCache()
        self._run_text_model(self.model.get_input_embeddings()(ids[:, :length]), cache)
        return length, cache

    def _embed_inputs(self, ids: Tensor, pixels: Tensor) -> Tensor:
        """Return the token embeddings (images, tokens, width), with the image features at the image tokens."""
        batches = pixels[:, 0].split(max(1, self.batch_scale * PATCHES_PER_BATCH // self._grid_size**2))
        embeddings = self.model.get_input_embeddings()(ids)
        image_features = torch.cat([self._encode_images(batch) for batch in batches])
        embeddings[ids == self.model.config.image_token_id] = image_features.flatten(0, 1)
        return embeddings

    def _encode_images(self, pixels: Tensor) -> Tensor:
        """Return (images, image tokens, width). A small image's features are upsampled instead of its pixels.

        The language model needs the full grid that it was trained on: given fewer tokens, it describes a chest X-ray
        as a photograph of a person.
        """
        model, embeddings = self._vision_model, self._vision_model.embeddings
        positions = _resample_grid(embeddings.position_embedding.weight[None], self._native_grid_size, self._grid_size)
        patches = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2) + positions
        features = model.post_layernorm(model.encoder(inputs_embeds=patches).last_hidden_state)
        return self.model.model.connector(_resample_grid(features, self._grid_size, self._native_grid_size))

    def _run_text_model(self, embeddings: Tensor, cache: DynamicCache) -> Tensor:
        """Append these tokens to `cache`, and return the last one's hidden state, (rows, width)."""
        # The arguments are positional, because the cache's keyword differs between versions of transformers.
        return self.model.model.text_model(None, None, None, cache, embeddings, use_cache=True).last_hidden_state[:, -1]

    def _decode_greedily(self, embeddings: Tensor, cache: DynamicCache) -> list[list[int]]:
        """Return each row's token ids. A finished row is removed from the batch."""
        outputs: list[list[int]] = [[] for _ in embeddings]
        rows = torch.arange(len(embeddings), device=embeddings.device)
        for _ in range(self.spec.max_tokens):
            tokens = self.model.lm_head(self._run_text_model(embeddings, cache)).argmax(dim=1)
            is_active = ~torch.isin(tokens, self.eos_token_ids)
            if not is_active.any():
                break
            if not is_active.all():
                indices = _get_compaction_indices(is_active)
                rows, tokens = rows[indices], tokens[indices]
                cache.batch_select_indices(indices)
            for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
                outputs[row].append(token)
            embeddings = self.model.get_input_embeddings()(tokens[:, None])
        return outputs


class PreallocatedCacheLayer(DynamicLayer):
    """Keys and values (rows, heads, tokens, width) as views of one buffer. `DynamicLayer` copies them at every step."""

    def __init__(self, keys: Tensor, values: Tensor, row_count: int, capacity: int) -> None:
        """Allocate `capacity` tokens, and start every row with `keys` and `values` (1, heads, tokens, width)."""
        super().__init__()
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self._buffer, self._length = keys.new_empty(2, row_count, keys.shape[1], capacity, keys.shape[3]), 0
        self.update(keys, values)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Append tokens, and return all keys and values."""
        start, self._length = self._length, self._length + keys.shape[2]
        self._buffer[0, :, :, start : self._length], self._buffer[1, :, :, start : self._length] = keys, values
        return self._refresh_views()

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keep the rows at `indices`. Only rows whose index changes are copied."""
        (moved_rows,) = torch.where(indices != torch.arange(len(indices), device=indices.device))
        self._buffer[:, moved_rows] = self._buffer[:, indices[moved_rows]]
        self._buffer = self._buffer[:, : len(indices)]
        self._refresh_views()

    def _refresh_views(self) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._buffer[:, :, :, : self._length]
        return self.keys, self.values


def _get_compaction_indices(mask: Tensor) -> Tensor:
    """Return the indices where `mask` is true, in the order that moves the fewest rows: the last ones fill the gaps."""
    count = int(mask.sum())
    indices = torch.arange(count, device=mask.device)
    indices[~mask[:count]] = count + mask[count:].nonzero()[:, 0]
    return indices


def _resample_grid(tokens: Tensor, size: int, new_size: int) -> Tensor:
    """Resample (batch, size², width) to (batch, new_size², width) by nearest neighbour."""
    nearest = ((torch.arange(new_size, device=tokens.device) + 0.5) * size / new_size).long()
    return tokens[:, (nearest[:, None] * size + nearest).flatten()]
