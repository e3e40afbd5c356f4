"""Selecting the compute device and the floating-point precision."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from wardround.encoders.cache import get_requested_precision
from wardround.encoders.optimized.kernels import has_onednn
from wardround.errors import ConfigurationError

MAX_BATCH_SCALE = 32  # larger batches do not increase GPU utilization


@dataclass(frozen=True)
class DeviceConfig:
    """With `force_transformers`, no optimized model is used, which gives a reference for them.

    With `unbatched`, transformers gets one record at a time, so that rounding cannot depend on other records.
    """

    device: torch.device
    dtype: torch.dtype
    force_transformers: bool = False
    unbatched: bool = False

    @property
    def precision(self) -> str:
        """The name of `dtype`: "float32" or "bfloat16"."""
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> torch.autocast:
        """Run matrix products in `dtype`. Weights and the residual stream stay float32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def get_batch_scale(self) -> int:
        """Return the batch size as a multiple of a CPU's: on CUDA, the number of free GiB."""
        if self.device.type != "cuda":
            return 1 if self.device.type == "cpu" else 4
        return min(max(1, torch.cuda.mem_get_info(self.device)[0] >> 30), MAX_BATCH_SCALE)

    def transfer_batches(self, batches: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yield `batches` on the device. On CUDA, each copy overlaps with the computation on the previous batch."""
        if self.device.type != "cuda":
            yield from (batch.to(self.device) for batch in batches)
            return
        copy_stream, compute_stream = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)
        ready_batch = None
        for batch in batches:
            with torch.cuda.stream(copy_stream):
                pending_batch = batch.pin_memory().to(self.device, non_blocking=True)
            pending_batch.record_stream(compute_stream)
            if ready_batch is not None:
                yield ready_batch
            compute_stream.wait_stream(copy_stream)
            ready_batch = pending_batch
        if ready_batch is not None:
            yield ready_batch


def get_device_config() -> DeviceConfig:
    """Select CUDA, else MPS, else the CPU, with bfloat16 only where it is native, since emulation is slower."""
    device = _select_device()
    precision = get_requested_precision()
    use_bfloat16 = _has_bfloat16(device) if precision == "auto" else precision == "bfloat16"
    if device.type == "cuda" and not use_bfloat16:
        torch.backends.cudnn.allow_tf32 = False  # by default, float32 convolutions round their inputs to 10 bits
    return DeviceConfig(device, torch.bfloat16 if use_bfloat16 else torch.float32)


def _select_device() -> torch.device:
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device_types = [device_type for device_type, is_available in availability.items() if is_available]
    device_type = os.environ.get("WARDROUND_DEVICE") or device_types[0]
    if device_type not in device_types:
        raise ConfigurationError(
            f"WARDROUND_DEVICE is {device_type!r}, which is not available. Set it to {' or '.join(device_types)}."
        )
    return torch.device(device_type)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    is_native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return device.type == "cpu" and bool(is_native) and has_onednn(torch.bfloat16)
