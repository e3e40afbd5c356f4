"""Batches of decoded images for tuned encoders."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from wardround.encoders.dataset import EncodedDataset

MAX_CACHED_BYTES = 2**31
DECODE_BATCH_SIZE = 256

# Each live dataset's images (records, size, size, 3), by size and device. Rounds and validation share them.
_cache: "WeakKeyDictionary[EncodedDataset, dict[tuple[int, torch.device], Tensor]]" = WeakKeyDictionary()


def create_image_loader(dataset: EncodedDataset, size: int, device: torch.device) -> Callable[[np.ndarray], Tensor]:
    """Decode a dataset's images once and keep them on `device`, or decode per batch above `MAX_CACHED_BYTES` in total.

    Args:
        dataset: The records.
        size: The side length that images are resized to.
        device: The device of the returned batches.

    Returns:
        A function from record indices (batch,) to uint8 images (batch, size, size, 3).
    """
    from wardround.encoders.image_inference import iter_decoded_batches

    sources = dataset.load_values("image")

    def decode_images(indices: np.ndarray) -> Tensor:
        batches = iter_decoded_batches(list(sources[indices]), size, DECODE_BATCH_SIZE)
        return torch.cat([batch.to(device, non_blocking=device.type == "cuda") for batch in batches])

    cached = _cache.setdefault(dataset, {})
    if (size, device) not in cached:
        used_bytes = sum(images.nbytes for entry in _cache.values() for images in entry.values())
        if not len(dataset) or used_bytes + 3 * size**2 * len(dataset) > MAX_CACHED_BYTES:
            return decode_images
        cached[size, device] = decode_images(np.arange(len(dataset)))
    images = cached[size, device]
    return lambda indices: select_rows(images, indices)


def select_rows(tensor: Tensor, indices: np.ndarray) -> Tensor:
    """Return `tensor[indices]` without waiting for the device, as indexing by a host array would."""
    return tensor[torch.from_numpy(indices).to(tensor.device, non_blocking=tensor.is_cuda)]
