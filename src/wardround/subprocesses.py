"""An executor whose tasks run in worker processes.

`ProcessPoolExecutor` does not fit: forking is unsafe once CUDA or other threads run, spawning re-executes a user's
script that has no `__main__` guard, and all its results share one pipe, which is too slow for decoded images.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from wardround.errors import WardroundError

PIPE_BYTES = 2**20  # the limit for unprivileged processes on Linux
MAX_WORKERS = 16  # the parent cannot consume the results of more


def get_worker_count() -> int:
    """Return OMP_NUM_THREADS if it is a number, else the number of logical CPUs, and at most `MAX_WORKERS`."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(requested) if requested.isdecimal() else os.cpu_count() or 1, MAX_WORKERS))


class SubprocessExecutor(ThreadPoolExecutor):
    """Each thread forwards its tasks to one worker process. Tasks and results must be picklable."""

    def __init__(self, worker_count: int) -> None:
        super().__init__(worker_count)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def submit[Result](self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        """Schedule `function(*args, **kwargs)`. `function` must be importable, so not defined in `__main__`."""
        return super().submit(self._run_task, partial(function, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Wait for the running tasks, whatever `wait` is, then terminate the worker processes."""
        super().shutdown(cancel_futures=cancel_futures)
        processes, self._processes = self._processes.values(), {}
        for process in processes:
            process.kill()
        for process in processes:
            with suppress(OSError), process:  # closes the pipes and reaps the process
                pass

    def _run_task[Result](self, task: Callable[[], Result]) -> Result:
        thread_id = threading.get_ident()
        if thread_id not in self._processes:
            self._processes[thread_id] = _start_worker()
        process = self._processes[thread_id]
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps(task, pickle.HIGHEST_PROTOCOL))
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            process.kill()
            raise WardroundError(
                f"A worker process exited unexpectedly with status {process.wait()}. "
                "If memory ran out, set OMP_NUM_THREADS to a lower number of workers."
            ) from None
        if error is not None:
            raise error
        return result


def _start_worker() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pipesize=PIPE_BYTES,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C interrupts only the parent, which then calls `shutdown`
    )


def _serve_tasks() -> None:
    """Run tasks from stdin until the parent closes it or exits."""
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # a library that prints must not corrupt the results
        while True:
            task = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Exception | None]
            try:
                reply = task(), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, results, pickle.HIGHEST_PROTOCOL)
            results.flush()


if __name__ == "__main__":
    _serve_tasks()
