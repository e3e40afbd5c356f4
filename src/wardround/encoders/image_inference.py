"""Running an image model. Pillow resizes on every device, because another resampler would change the features."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from itertools import batched
from typing import Any

import numpy as np
import torch

from wardround.data.decoded_image_cache import DECODED_IMAGES
from wardround.data.images import load_image
from wardround.data.records import ImageSource
from wardround.encoders.device import DeviceConfig, get_device_config
from wardround.encoders.layout import ImageLayout, build_image_inputs, get_image_layout
from wardround.encoders.loading import load_frozen_encoder, wrap_forward_errors
from wardround.encoders.optimized.checkpoint import load_optimized_model
from wardround.encoders.optimized.dinov2 import Dinov2
from wardround.encoders.pooling import pool_layers, select_layers
from wardround.encoders.pooling_config import PoolingConfig
from wardround.encoders.preprocessing import get_pixel_transform
from wardround.encoders.stacking import load_stack
from wardround.encoders.workers import OomBatchSplitter, iter_in_background, map_on_cores, map_with_prefetch
from wardround.study import ImageSpec
from wardround.subprocesses import SubprocessExecutor, get_worker_count

PIXELS_PER_THREAD = 6 * 224 * 224  # the activations fit in one core's cache
PIXELS_PER_BATCH = 8 * 224 * 224  # the activations fit in a CPU's shared cache
MIN_IMAGES_FOR_PROCESSES = 1024  # threads decode fewer small images in the time that processes take to start
IMAGES_PER_TASK = 32

# Maps (batch, size, size, 3) uint8 to the hidden states that a pooling selects, or to all of them if it is None.
type ForwardFunction = Callable[[torch.Tensor, PoolingConfig | None], Sequence[torch.Tensor]]


def encode_images(
    sources: Sequence[ImageSource], spec: ImageSpec, pooling: PoolingConfig, device_config: DeviceConfig | None = None
) -> Iterator[tuple[Sequence[int], np.ndarray]]:
    """Encode images without the cache.

    Args:
        sources: Image files or arrays.
        spec: The model and the input size.
        pooling: The hidden states to pool.
        device_config: By default, the result of `get_device_config`.

    Yields:
        Indices into `sources` and their features, (batch, width) float32.
    """
    device_config = device_config or get_device_config()
    forward, is_optimized = _load_forward_function(spec, device_config)
    load = partial(load_image, size=spec.size)

    def encode_pixels(pixels: torch.Tensor) -> np.ndarray:
        return pool_layers(forward(pixels, pooling), pooling)

    batch_size = max(1, device_config.get_batch_scale() * PIXELS_PER_BATCH // spec.size**2)
    batch_size = 1 if device_config.unbatched else batch_size
    if device_config.device.type != "cpu":
        batches = iter_gpu_features(encode_pixels, load, sources, batch_size, device_config)
    elif is_optimized:
        tasks = batched(sources, max(1, PIXELS_PER_THREAD // spec.size**2))
        batches = map_on_cores(lambda task: encode_pixels(torch.from_numpy(load_stack(load, task))), tasks)
    else:
        batches = map(encode_pixels, iter_decoded_batches(sources, spec.size, batch_size))
    start = 0
    for features in batches:
        yield range(start, start + len(features)), features
        start += len(features)


def compute_hidden_states(pixels: torch.Tensor, spec: ImageSpec) -> list[torch.Tensor]:
    """Return the embedding and each layer's output, float32 on the CPU, for `pixels` (batch, size, size, 3) uint8."""
    device_config = get_device_config()
    forward, _ = _load_forward_function(spec, device_config)
    return [state.float().cpu() for state in forward(pixels.to(device_config.device), None)]


def normalize_pixels(pixels: torch.Tensor, spec: ImageSpec) -> torch.Tensor:
    """Convert (batch, height, width, 3) uint8 to the model's input, (batch, 3, height, width) float32."""
    channels = get_pixel_transform(spec).channels
    mean, std = _get_statistics(spec, pixels.device)
    if channels != (0, 1, 2):
        pixels = torch.stack([pixels[..., channel] for channel in channels], dim=-1)
    return (pixels.permute(0, 3, 1, 2).float() / 255).sub_(mean).div_(std)


def iter_decoded_batches(sources: Sequence[ImageSource], size: int, batch_size: int) -> Iterator[torch.Tensor]:
    """Yield (batch, size, size, 3) uint8, while threads decode the next two batches."""
    executor = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    with closing(map_with_prefetch(partial(load_image, size=size), sources, executor, 2 * batch_size)) as images:
        for batch in batched(images, batch_size):
            yield torch.from_numpy(np.stack(batch))


def iter_gpu_features(
    encode: Callable[[torch.Tensor], np.ndarray],
    load: Callable[[ImageSource], np.ndarray],
    sources: Sequence[ImageSource],
    batch_size: int,
    device_config: DeviceConfig,
) -> Iterator[np.ndarray]:
    """Run decoding, batch assembly, `encode` and the caller concurrently.

    Args:
        encode: Maps (batch, size, size, 3) uint8 on the device to (batch, width) features.
        load: Maps a source to (size, size, 3) uint8. It must be picklable.
        sources: Image files or arrays.
        batch_size: The maximum number of images in one call of `encode`.
        device_config: The device that `encode` runs on.

    Yields:
        The features of `sources` in order, (batch, width).
    """
    host_batches = _iter_host_batches(load, sources, batch_size, pin_memory=device_config.device.type == "cuda")
    with closing(iter_in_background(host_batches)) as batches:
        split_encode = OomBatchSplitter(encode)
        yield from iter_in_background(split_encode(batch) for batch in device_config.transfer_batches(batches))


def _iter_host_batches(
    load: Callable[[ImageSource], np.ndarray], sources: Sequence[ImageSource], batch_size: int, *, pin_memory: bool
) -> Generator[torch.Tensor]:
    worker_count = get_worker_count()
    # Images that validation has decoded are in `DECODED_IMAGES`, which only this process can read.
    use_processes = len(sources) >= MIN_IMAGES_FOR_PROCESSES and not DECODED_IMAGES
    executor = (SubprocessExecutor if use_processes else ThreadPoolExecutor)(worker_count)
    task_size = max(1, min(IMAGES_PER_TASK, batch_size, len(sources) // worker_count))
    results = map_with_prefetch(partial(load_stack, load), batched(sources, task_size), executor, 3 * worker_count)
    with closing(results):
        for stacks in batched(results, batch_size // task_size):
            shape = (sum(map(len, stacks)), *stacks[0].shape[1:])
            batch = torch.empty(shape, dtype=torch.uint8, pin_memory=pin_memory)
            np.concatenate(stacks, out=batch.numpy())
            yield batch


@cache
def _get_statistics(spec: ImageSpec, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Mean and standard deviation (1, 3, 1, 1). A copy to the device would block, and is illegal in a CUDA graph."""
    transform = get_pixel_transform(spec)
    with torch.inference_mode(False):
        return tuple(torch.tensor(row, device=device).view(1, -1, 1, 1) for row in (transform.mean, transform.std))


def _load_forward_function(spec: ImageSpec, device_config: DeviceConfig) -> tuple[ForwardFunction, bool]:
    """Return the model's forward function, and whether it is the optimized implementation."""
    if optimized := load_optimized_model(Dinov2, spec, device_config, spec.size):
        return lambda pixels, pooling: optimized.compute_hidden_states(normalize_pixels(pixels, spec), pooling), True
    model = load_frozen_encoder(spec, device_config.device)
    return partial(_run_transformers_model, model, get_image_layout(model, spec), spec, device_config), False


def _run_transformers_model(
    model: Any,
    layout: ImageLayout | None,
    spec: ImageSpec,
    device_config: DeviceConfig,
    pixels: torch.Tensor,
    pooling: PoolingConfig | None,
) -> Sequence[torch.Tensor]:
    pixel_values = normalize_pixels(pixels, spec)
    remedy = "Set `size` in the study's [image] section to the model's native size, or choose another encoder."
    with wrap_forward_errors(spec, f"colour images of {spec.size} px", remedy):
        with torch.no_grad(), device_config.autocast():
            states = model(**build_image_inputs(model, pixel_values), output_hidden_states=True).hidden_states
        states = select_layers(states, pooling) if pooling else states
        return [layout.convert_layer(state) for state in states] if layout else states
