"""Accuracy and throughput of the encoders on this machine. The field names are the keys of `hardware --json`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from wardround.encoders.device import DeviceConfig, get_device_config
from wardround.encoders.pretrained import PROBE_TOLERANCE, PretrainedEncoder, build_pretrained_encoders
from wardround.study import ImageSpec, Study, TextSpec

REFERENCE_CONFIG = DeviceConfig(torch.device("cpu"), torch.float32, force_transformers=True)
SAMPLE_COUNT = 10
MIN_TIMED_SECONDS = 1.0
INSTRUCTION_SETS = ("avx2", "avx512_f", "avx512_bf16", "amx_bf16", "neon", "sve")


@dataclass(frozen=True)
class EncoderTrial:
    """One encoder, compared with `REFERENCE_CONFIG`.

    Attributes:
        difference: The maximum relative L2 distance between a record's features and the reference's.
        agrees: Whether `difference` is within the tolerance.
        per_second: The throughput, in records per second.
    """

    modality: str
    encoder: str
    difference: float
    agrees: bool
    per_second: float
    reference_per_second: float


@dataclass(frozen=True)
class HardwareReport:
    """The device and precision that encoding uses, and a trial of each encoder."""

    processor: str
    device: str
    precision: str
    tolerance: float
    encoders: tuple[EncoderTrial, ...]

    @property
    def agrees(self) -> bool:
        return all(trial.agrees for trial in self.encoders)


def measure_hardware(study: Study | None) -> HardwareReport:
    """Run the encoders of `study`, or the default ones, on synthetic records, bypassing the cache."""
    config = get_device_config()
    study = study or Study(labels=("a", "b"), image=ImageSpec(size=224), text=TextSpec())
    trials = tuple(_run_trial(encoder, config) for encoder in build_pretrained_encoders(study).values())
    return HardwareReport(
        describe_processor(), _describe_device(config.device), config.precision, PROBE_TOLERANCE, trials
    )


def describe_processor() -> str:
    """Return the CPU's name, the thread count, the relevant instruction sets and the torch version."""
    capabilities, thread_count = torch.cpu.get_capabilities(), torch.get_num_threads()
    threads = f"{thread_count} thread{'s' * (thread_count > 1)}"
    instruction_sets = filter(capabilities.get, INSTRUCTION_SETS)
    return ", ".join([capabilities.get("cpu_name") or "CPU", threads, *instruction_sets, f"torch {torch.__version__}"])


def _describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    return f"cuda ({properties.name}, {properties.total_memory / 2**30:.0f} GiB)"


def _run_trial(encoder: PretrainedEncoder, device_config: DeviceConfig) -> EncoderTrial:
    samples = encoder.create_samples(SAMPLE_COUNT)
    encode, encode_reference = (
        partial(encoder.encode_uncached, pooling=encoder.exact_pooling, device_config=config)
        for config in (device_config, REFERENCE_CONFIG)
    )
    actual, expected = encode(samples), encode_reference(samples)
    difference = float(np.max(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    rates = _measure_throughput(encode, samples), _measure_throughput(encode_reference, samples)
    return EncoderTrial(encoder.name, encoder.spec.encoder, difference, difference <= PROBE_TOLERANCE, *rates)


def _measure_throughput(encode: Callable[[list[Any]], np.ndarray], samples: list[Any]) -> float:
    """Return records per second, tripling `samples` until one call takes `MIN_TIMED_SECONDS`."""
    while True:
        start = time.perf_counter()
        encode(samples)
        if (seconds := time.perf_counter() - start) >= MIN_TIMED_SECONDS:
            return len(samples) / seconds
        samples = samples * 3
