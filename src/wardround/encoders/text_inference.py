"""Running a text model, on batches of notes of similar length to minimize padding."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

from wardround.encoders.device import DeviceConfig, get_device_config
from wardround.encoders.layout import detect_summary_token, get_max_length
from wardround.encoders.loading import load_frozen_encoder, load_tokenizer, wrap_forward_errors, wrap_loading_errors
from wardround.encoders.optimized.bert import Bert
from wardround.encoders.optimized.checkpoint import load_optimized_model
from wardround.encoders.pooling import pool_layers, select_layers
from wardround.encoders.pooling_config import PoolingConfig
from wardround.encoders.workers import OomBatchSplitter, map_on_cores
from wardround.errors import EncoderError
from wardround.study import TextSpec

MAX_WINDOW_TOKENS = 512
TOKENS_PER_THREAD = 768  # the activations fit in one core's cache
TOKENS_PER_BATCH = 2048  # the activations fit in a CPU's shared cache
SORT_BUFFER_SIZE = 1024

type Windows = list[list[int]]  # the token ids of each window
type Batch = list[tuple[int, Windows]]  # each note's index and windows


def encode_notes(
    notes: Sequence[str], spec: TextSpec, pooling: PoolingConfig, device_config: DeviceConfig | None = None
) -> Iterator[tuple[Sequence[int], np.ndarray]]:
    """Encode notes without the cache. A long note is split into windows, whose tokens are pooled together.

    Args:
        notes: Non-empty strings.
        spec: The model.
        pooling: The hidden states to pool.
        device_config: By default, the result of `get_device_config`.

    Returns:
        An iterator over indices into `notes` and their features, (batch, width) float32.
    """
    device_config = device_config or get_device_config()
    optimized = load_optimized_model(Bert, spec, device_config) if device_config.device.type == "cpu" else None
    model = optimized or _TransformersModel(spec, device_config)
    max_tokens = TOKENS_PER_THREAD if optimized else device_config.get_batch_scale() * TOKENS_PER_BATCH
    max_tokens = 1 if device_config.unbatched and not optimized else max_tokens
    split_encode = OomBatchSplitter(partial(_encode_batch, model, pooling, max_tokens))

    def run_batch(batch: Batch) -> tuple[Sequence[int], np.ndarray]:
        return [index for index, _ in batch], split_encode([windows for _, windows in batch])

    batches = _iter_batches(_iter_tokenized_notes(notes, model, pooling), max_tokens)
    return map_on_cores(run_batch, batches) if optimized else map(run_batch, batches)


class _TransformersModel:
    """Any text model of transformers, with the interface of `Bert`."""

    def __init__(self, spec: TextSpec, device_config: DeviceConfig) -> None:
        self._spec, self._device_config = spec, device_config
        self._model = load_frozen_encoder(spec, device_config.device)
        tokenizer = load_tokenizer(spec)
        with wrap_loading_errors(spec):
            self.tokenizer_json, self.pad_token_id = tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token_id or 0
        embedding_count = getattr(self._model.config, "vocab_size", None)
        if spec.feature_version > 1 and embedding_count and tokenizer.vocab_size > embedding_count:
            raise EncoderError(
                f"The tokenizer of the encoder {spec.encoder!r} has {tokenizer.vocab_size} tokens, but the model has "
                f"only {embedding_count} embeddings. Save the model's own tokenizer to its directory."
            )
        self.max_length = get_max_length(self._model, tokenizer)
        with wrap_forward_errors(spec, "text"):
            self.summary_token = detect_summary_token(self._model, tokenizer, spec)

    def compute_hidden_states(self, windows: Windows, pooling: PoolingConfig) -> list[torch.Tensor]:
        rows = [torch.tensor(ids) for ids in windows]
        ids = pad_sequence(rows, True, self.pad_token_id).to(self._device_config.device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], True).to(self._device_config.device)
        with wrap_forward_errors(self._spec, "text"), self._device_config.autocast():
            states = self._model(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
            return [layer[mask.bool()].cpu() for layer in select_layers(states, pooling)]


@torch.inference_mode()
def _encode_batch(
    model: Bert | _TransformersModel, pooling: PoolingConfig, max_tokens: int, notes: Sequence[Windows]
) -> np.ndarray:
    windows = [ids for note in notes for ids in note]
    step = max(1, max_tokens // max(map(len, windows)))  # only a very long note takes several steps
    parts = [
        model.compute_hidden_states(windows[start : start + step], pooling) for start in range(0, len(windows), step)
    ]
    lengths = [sum(map(len, note)) for note in notes]
    layers = [torch.cat(layer)[None].split(lengths, dim=1) for layer in zip(*parts, strict=True)]
    return np.concatenate([pool_layers(states, pooling, model.summary_token) for states in zip(*layers, strict=True)])


def _iter_tokenized_notes(
    notes: Sequence[str], model: Bert | _TransformersModel, pooling: PoolingConfig
) -> Iterator[tuple[int, Windows]]:
    """Yield each note's index and windows, sorted by length within each run of `SORT_BUFFER_SIZE` notes."""
    tokenizer = Tokenizer.from_str(model.tokenizer_json)
    tokenizer.no_padding()
    tokenizer.enable_truncation(min(pooling.max_tokens or MAX_WINDOW_TOKENS, model.max_length))
    for start in range(0, len(notes), SORT_BUFFER_SIZE):
        tokenized_notes = []
        for encoding in tokenizer.encode_batch_fast(list(notes[start : start + SORT_BUFFER_SIZE])):
            windows = [encoding] if pooling.max_tokens else [encoding, *encoding.overflowing]
            tokenized_notes.append([window.ids or [model.pad_token_id] for window in windows])
        yield from sorted(enumerate(tokenized_notes, start), key=lambda note: sum(map(len, note[1])))


def _iter_batches(notes: Iterator[tuple[int, Windows]], max_tokens: int) -> Iterator[Batch]:
    """Group notes so that a batch, padded to its longest note, has at most `max_tokens` tokens or only one note."""
    batch: Batch = []
    max_length = 0
    for index, windows in notes:
        length = len(windows) * len(windows[0])
        if batch and (len(batch) + 1) * max(max_length, length) > max_tokens:
            yield batch
            batch, max_length = [], 0
        batch.append((index, windows))
        max_length = max(max_length, length)
    if batch:
        yield batch
