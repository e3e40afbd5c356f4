"""CUDA graph capture and replay for training steps, whose time is otherwise dominated by kernel launches."""

import os
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from wardround.encoders.device import get_device_config

# Eager calls before a capture. They create the optimiser's state and initialise cuDNN and cuBLAS.
WARMUP_CALLS = 2


def are_graphs_enabled() -> bool:
    """Return whether the device is CUDA and `WARDROUND_CUDA_GRAPHS` is 1."""
    return os.environ.get("WARDROUND_CUDA_GRAPHS") == "1" and get_device_config().device.type == "cuda"


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    output: Tensor


class GraphRunner:
    """Runs one step function, through one CUDA graph per combination of input shapes.

    Every `run` executes the step exactly once, so warm-up and capture do not change the sequence of updates.

    Args:
        enabled: Whether to capture. Requires a CUDA device and a step that never synchronises with the host.
    """

    def __init__(self, enabled: bool) -> None:
        self._stream = torch.cuda.Stream() if enabled else None
        self._memory_pool = torch.cuda.graph_pool_handle() if enabled else None
        self._call_counts: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, _Capture] = {}

    def run(self, step: Callable[..., Tensor], learning_rate: float = 0.0, /, **inputs: Tensor) -> Tensor:
        """Execute `step(**inputs)`.

        Args:
            step: The same function on every call. It must update its state in place.
            learning_rate: The rate that `step` applies, if it varies. A graph stores it as a constant.
            **inputs: Tensors on the device.

        Returns:
            The output of `step`, which later calls do not overwrite.
        """
        if self._stream is None:
            return step(**inputs)
        key = (learning_rate, *((name, tensor.shape) for name, tensor in inputs.items()))
        self._call_counts[key] += 1
        if self._call_counts[key] <= WARMUP_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                output = step(**inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return output.clone()
        if key not in self._captures:
            graph, static_inputs = torch.cuda.CUDAGraph(), {name: tensor.clone() for name, tensor in inputs.items()}
            with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
                self._captures[key] = _Capture(graph, static_inputs, step(**static_inputs))
        capture = self._captures[key]
        for name, tensor in inputs.items():
            capture.inputs[name].copy_(tensor)
        capture.graph.replay()
        return capture.output.clone()
