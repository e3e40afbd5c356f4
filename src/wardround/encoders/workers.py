"""Running batches concurrently, with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count
from typing import Any

import numpy as np
import torch

from wardround.errors import EncoderError

MAX_THREADS = 16  # more would contend for the GIL, so further cores are shared out among these threads


def map_with_prefetch[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], executor: ThreadPoolExecutor, prefetch_count: int
) -> Generator[Result]:
    """Like `executor.map`, but at most `prefetch_count` tasks ahead of the caller. Shuts `executor` down at the end."""
    futures: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            futures.append(executor.submit(function, task))
            if len(futures) > prefetch_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def iter_in_background[Result](results: Generator[Result], prefetch_count: int = 2) -> Generator[Result]:
    """Yield `results`, none of which may be None, while another thread computes up to `prefetch_count` more."""
    prefetched = map_with_prefetch(lambda _: next(results, None), count(), ThreadPoolExecutor(1), prefetch_count)
    with closing(results), closing(prefetched):
        while (result := next(prefetched)) is not None:
            yield result


def map_on_cores[Task, Result](function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """Yield the results in order. Each core runs whole tasks, so its data stays in its cache and no core waits."""
    core_count = torch.get_num_threads()
    thread_count = min(core_count, MAX_THREADS)
    # Freeing a block of this size raises glibc's mmap threshold, so smaller blocks are reused without page faults.
    torch.empty(31 * 2**20, dtype=torch.uint8)

    def initialize_thread() -> None:
        torch.get_num_threads()  # a thread's first use of torch would reset the value that the next line sets
        torch.set_num_threads(core_count // thread_count)

    try:
        executor = ThreadPoolExecutor(thread_count, initializer=initialize_thread)
        yield from map_with_prefetch(torch.inference_mode()(function), tasks, executor, 4 * thread_count)
    finally:
        torch.set_num_threads(core_count)  # the workers' setting is also the default of every later thread


class OomBatchSplitter:
    """Calls `encode` on a batch. If the GPU runs out of memory, halves the batch size for this and later calls."""

    def __init__(self, encode: Callable[..., np.ndarray]) -> None:
        self._encode = encode
        self._max_batch_size: int | None = None

    def __call__(self, batch: Any) -> np.ndarray:
        while True:
            size = min(len(batch), self._max_batch_size or len(batch))
            try:
                parts = (batch[start : start + size] for start in range(0, len(batch), size))
                return np.concatenate([self._encode(part) for part in parts])
            except torch.OutOfMemoryError:
                if size == 1:
                    raise EncoderError(
                        "The GPU has too little free memory for one record. "
                        "Close other programs that use it, or set WARDROUND_DEVICE=cpu."
                    ) from None
                self._max_batch_size = size // 2
            torch.cuda.empty_cache()  # outside the handler, whose traceback references the failed batch's tensors
