"""The cost of a run in bytes, time and memory."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

SAMPLE_INTERVAL_SECONDS = 0.02


@dataclass
class Costs:
    """Serialized bytes over all sites and rounds, wall time, and this process's peak RSS. Field names are stored."""

    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0
    peak_memory_bytes: int = 0

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Add the block's wall time, and sample memory while it runs."""
        process, finished = psutil.Process(), threading.Event()

        def sample_memory() -> None:
            while True:
                self.peak_memory_bytes = max(self.peak_memory_bytes, process.memory_info().rss)
                if finished.wait(SAMPLE_INTERVAL_SECONDS):
                    return

        sampler = threading.Thread(target=sample_memory, daemon=True)
        start_time = time.perf_counter()
        sampler.start()
        try:
            yield
        finally:
            finished.set()
            sampler.join()
            self.seconds += time.perf_counter() - start_time
