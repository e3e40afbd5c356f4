"""Image encoding on a CUDA device against stock transformers."""

import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor

from benchmarks.harness import Options, Table
from benchmarks.performance.encoding import encode_with_empty_cache
from wardround.data import digests
from wardround.data.options import Purpose
from wardround.data.reader import read_records
from wardround.encoders.device import get_device_config
from wardround.encoders.image_inference import encode_images, normalize_pixels
from wardround.encoders.loading import load_encoder
from wardround.encoders.optimized.checkpoint import load_optimized_model
from wardround.encoders.optimized.dinov2 import Dinov2
from wardround.encoders.pooling import pool_layers
from wardround.encoders.pooling_config import IMAGE_POOLING
from wardround.encoders.weights import get_encoder_directory
from wardround.study import ImageSpec
from wardround.subprocesses import get_worker_count
from wardround.synthetic.notes import CLASSES
from wardround.synthetic.xrays import draw_xray

TEMPLATE_COUNT = 20


def write_image(templates: list[np.ndarray], directory: Path, index: int) -> Path:
    pixels = np.roll(templates[index % len(templates)], index // len(templates), axis=1)
    Image.fromarray(pixels).save(path := directory / f"{index}.jpg", quality=90, comment=str(index))
    return path


def write_images(directory: Path, image_count: int, side: int) -> list[Path]:
    rng = np.random.default_rng(0)
    drawn = [draw_xray(CLASSES[index % len(CLASSES)], rng).image for index in range(TEMPLATE_COUNT)]
    templates = [np.array(Image.fromarray(pixels).resize((side, side))) for pixels in drawn]
    with multiprocessing.get_context("fork").Pool() as pool:
        return pool.map(partial(write_image, templates, directory), range(image_count))


def run_stock(
    model: Any, collate: Callable[..., torch.Tensor], paths: list[Path], batch_size: int, worker_count: int
) -> torch.Tensor:
    """Return the class tokens. `collate` gives normalised floats, or uint8 that is normalised on the device."""
    loader = DataLoader(
        paths, batch_size, num_workers=worker_count, collate_fn=collate, pin_memory=True, multiprocessing_context="fork"
    )
    outputs = []
    with torch.inference_mode():
        for batch in loader:
            batch = batch.to(model.device, non_blocking=True)
            if batch.dtype == torch.uint8:
                batch = batch.permute(0, 3, 1, 2).to(model.dtype).sub_(114).div_(58)
            outputs.append(model(pixel_values=batch.to(model.dtype)).pooler_output.clone())
    return torch.cat(outputs).cpu()


def measure_gpu_encoding(options: Options) -> Table:
    """Encoding on a GPU.

    Images a second from 40,000 distinct synthetic JPEG files of 224 px to features, over three runs. Stock transformers
    uses bfloat16 behind the fastest of several `DataLoader` settings. Weights are loaded beforehand. Every time
    includes starting the worker processes; wardround's also includes hashing the files and filling an empty cache.
    """
    image_count, batch_sizes = (8, (4,)) if options.quick else (40_000, (64, 256))
    spec = ImageSpec(encoder=str(get_encoder_directory(ImageSpec())))

    with tempfile.TemporaryDirectory() as directory:
        paths = write_images(Path(directory), image_count, spec.size)
        records = read_records(
            pd.DataFrame({"image": map(str, paths)}), purpose=Purpose.PREDICTION, images="required", notes="ignored"
        )
        device = get_device_config().device
        model = load_encoder(spec).to(device, torch.bfloat16)
        preprocess = AutoImageProcessor.from_pretrained(spec.encoder)

        def collate_processed(batch: list[Path]) -> torch.Tensor:
            images = [Image.open(path).convert("RGB") for path in batch]
            return preprocess(images=images, return_tensors="pt")["pixel_values"].bfloat16()

        def collate_uint8(batch: list[Path]) -> torch.Tensor:
            images = [Image.open(path).resize((spec.size, spec.size)).convert("RGB") for path in batch]
            return torch.from_numpy(np.stack(images))

        def run_wardround() -> None:
            digests._memo.clear()
            encode_with_empty_cache(spec, records.images, IMAGE_POOLING)

        list(encode_images(paths[:512], spec, IMAGE_POOLING))
        variants: dict[str, Callable[[], object]] = {"wardround": run_wardround}
        core_count = get_worker_count()
        settings = list(product(batch_sizes, {max(1, core_count // 2), core_count}))
        sample = paths[: len(paths) // 4 + 1]
        for name, collate in (("its image processor", collate_processed), ("uint8 from Pillow", collate_uint8)):
            for batch_size in batch_sizes:
                run_stock(model, collate, paths[:batch_size], batch_size, 1)
            best = min(
                settings,
                key=lambda setting, collate=collate: options.measure_seconds(
                    partial(run_stock, model, collate, sample, *setting)
                ),
            )
            label = f"stock, {name} (batches of {best[0]}, {best[1]} workers)"
            variants[label] = partial(run_stock, model, collate, paths, *best)
        batch_size = min(len(paths), 256)
        pixels = collate_uint8(paths[:batch_size]).to(device)
        optimized_model = load_optimized_model(Dinov2, spec, get_device_config(), spec.size)

        @torch.no_grad()
        def run_model_only() -> None:
            for start in range(0, len(paths), batch_size):
                inputs = normalize_pixels(pixels[: len(paths) - start], spec)
                pool_layers(optimized_model.hidden_states(inputs, IMAGE_POOLING), IMAGE_POOLING)

        variants["wardround's encoder alone, on pixels already on the device"] = run_model_only
        repeats = [
            [len(paths) / options.measure_seconds(function) for function in variants.values()]
            for _ in range(options.get_repeat_count(3))
        ]

    yield ["", "Images a second", "Range", "wardround's ratio"]
    rates = dict(zip(variants, zip(*repeats, strict=True), strict=True))
    for label, samples in rates.items():
        median = statistics.median(samples)
        ratio = statistics.median(rates["wardround"]) / median
        yield [label, f"{median:,.0f}", f"{min(samples):,.0f}–{max(samples):,.0f}", f"{ratio:.2f}×"]
