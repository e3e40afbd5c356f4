"""The default encoders against stock transformers on a CPU."""

import os
from collections.abc import Callable
from itertools import batched
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import BitImageProcessorPil, PretrainedConfig

from benchmarks.datasets import DATASETS
from benchmarks.harness import Options, Table, create_temporary_directory
from wardround.data.options import DataOptions
from wardround.data.reader import read_records
from wardround.encoders.device import get_device_config
from wardround.encoders.loading import load_encoder, load_tokenizer
from wardround.encoders.optimized.kernels import Linear
from wardround.encoders.pooling_config import EXACT_TEXT_POOLING, IMAGE_POOLING, PoolingConfig
from wardround.encoders.pretrained import build_standalone_encoder
from wardround.encoders.weights import get_encoder_directory
from wardround.study import EncoderSpec, ImageSpec, TextSpec

BATCH_SIZE, STOCK_TOKEN_COUNT, MATRIX_SIZE = 16, 128, 1536


def measure_encoding(options: Options) -> Table:
    """Encoding.

    Records a second with the default encoders and loaded weights, as medians of five alternating runs. wardround's time
    includes hashing, decoding and filling an empty cache. Stock transformers uses float32 in batches of 16. Images are
    chest5's. Notes are covid-notes': wardround reads each whole note up to the middle layer, which the default method
    uses, and stock transformers reads 128 tokens with all layers. The arithmetic limit is the rate of large matrix
    products divided by an image's 12.2 GFLOP.
    """
    yield ["", "wardround", "Against", "Ratio"]
    yield from _compare_images(options)
    yield from _compare_notes(options)


def encode_with_empty_cache(spec: EncoderSpec, values: np.ndarray, pooling: PoolingConfig) -> None:
    with create_temporary_directory() as cache, mock.patch.dict(os.environ, WARDROUND_CACHE=str(cache)):
        build_standalone_encoder(spec).encode(values, pooling)


def _compare_images(options: Options) -> Table:
    spec = ImageSpec(encoder=str(get_encoder_directory(ImageSpec())))
    images = read_records(options.data_directory / DATASETS["chest5, images"].path).images
    stock_count = 1 if options.quick else BATCH_SIZE * torch.get_num_threads()
    images = images[np.random.default_rng(0).permutation(len(images))[: 6 * stock_count]]
    model, processor = load_encoder(spec), BitImageProcessorPil.from_pretrained(spec.encoder)

    @torch.inference_mode()
    def run_stock() -> None:
        for paths in batched(images[:stock_count], BATCH_SIZE):
            model(**processor(images=[Image.open(path).convert("RGB") for path in paths], return_tensors="pt"))

    encode_with_empty_cache(spec, images[:1], IMAGE_POOLING)
    product_count = options.get_repeat_count(30)
    seconds, stock_seconds, *product_seconds = options.measure_interleaved(
        lambda: encode_with_empty_cache(spec, images, IMAGE_POOLING), run_stock, *_build_products(product_count)
    )
    rate, stock_rate = len(images) / seconds, stock_count / stock_seconds
    flops = 2 * MATRIX_SIZE**3 * product_count / min(product_seconds)
    max_rate = flops / _count_operations(model.config, spec.size)
    title, cell = f"Encoding {spec.size} px images, from files to features", f"{rate:.1f} a second"
    yield [title, cell, f"stock transformers: {stock_rate:.1f}", f"{rate / stock_rate:.1f}×"]
    limit = f"what {flops / 1e9:.0f} GFLOP/s in {get_device_config().precision} allows: {max_rate:.1f}"
    yield ["The same", cell, limit, f"{rate / max_rate:.0%}"]


def _compare_notes(options: Options) -> Table:
    spec = TextSpec(encoder=str(get_encoder_directory(TextSpec())))
    path = options.data_directory / DATASETS["covid-notes"].path
    notes = np.unique(read_records(path, DataOptions.from_keywords(text="clinical_notes")).notes)
    notes = notes[notes != ""][: 4 if options.quick else None]
    stock_notes = list(notes[: 3 * BATCH_SIZE * torch.get_num_threads()])  # padded, so every note costs the same
    model, tokenizer = load_encoder(spec), load_tokenizer(spec)
    padding = {"padding": "max_length", "truncation": True, "max_length": STOCK_TOKEN_COUNT, "return_tensors": "pt"}

    @torch.inference_mode()
    def run_stock() -> None:
        for batch in batched(stock_notes, BATCH_SIZE):
            model(**tokenizer(list(batch), **padding))

    encode_with_empty_cache(spec, notes[:1], EXACT_TEXT_POOLING)
    seconds, stock_seconds = options.measure_interleaved(
        lambda: encode_with_empty_cache(spec, notes, EXACT_TEXT_POOLING), run_stock
    )
    rate, stock_rate = len(notes) / seconds, len(stock_notes) / stock_seconds
    baseline = f"stock transformers at {STOCK_TOKEN_COUNT} tokens: {stock_rate:.1f}"
    yield ["Encoding real notes, whole", f"{rate:.0f} a second", baseline, f"{rate / stock_rate:.1f}×"]


def _build_products(product_count: int) -> list[Callable[[], None]]:
    """Return two functions that each compute `product_count` matrix products: by torch, and with packed weights."""
    inputs, weight = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE).to(get_device_config().dtype)
    packed = Linear(weight.float(), torch.zeros(MATRIX_SIZE), inputs.dtype)

    def repeat_product(multiply: Callable[[torch.Tensor], object]) -> None:
        for _ in range(product_count):
            multiply(inputs)

    return [lambda: repeat_product(lambda rows: rows @ weight), lambda: repeat_product(packed)]


def _count_operations(config: PretrainedConfig, size: int) -> int:
    """Return the floating-point operations of one image's patch embedding, linear layers and attention."""
    patch_count, width = (size // config.patch_size) ** 2, config.hidden_size
    per_token = (4 + 2 * config.mlp_ratio) * width**2 + 2 * (patch_count + 1) * width
    embedding = patch_count * 3 * config.patch_size**2 * width
    return 2 * (embedding + config.num_hidden_layers * (patch_count + 1) * per_token)
