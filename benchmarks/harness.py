"""Options, timers and process helpers for the benchmarks. Imports only the standard library."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

type Row = list[str]
type Table = Iterator[Row]

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Options:
    """The command-line options that every benchmark receives."""

    data_directory: Path
    quick: bool = False
    cpu_time: bool = False

    def get_repeat_count(self, full_count: int) -> int:
        return 1 if self.quick else full_count

    def select_cases[T](self, cases: dict[str, T]) -> dict[str, T]:
        """Return all cases, or only the first with `--quick`."""
        return dict(list(cases.items())[: 1 if self.quick else None])

    def measure_seconds(self, function: Callable[[], object]) -> float:
        clock = _read_cpu_clock if self.cpu_time else time.perf_counter
        start = clock()
        function()
        return clock() - start

    def measure_interleaved(self, *functions: Callable[[], object], repeat_count: int = 5) -> list[float]:
        """Return each function's median seconds. Calls alternate, so that other load slows all functions equally."""
        samples = [list(map(self.measure_seconds, functions)) for _ in range(self.get_repeat_count(repeat_count))]
        return [statistics.median(column) for column in zip(*samples, strict=True)]


@dataclass(frozen=True)
class ProcessResult:
    exit_code: int
    output: str
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def run_python(
    arguments: Sequence[object], directory: Path, *, check: bool = True, stdin: str = "", **environment: str
) -> ProcessResult:
    """Run Python in `directory`, which also holds the feature cache and the ledger unless `environment` moves them."""
    defaults = {"WARDROUND_CACHE": str(directory / "cache"), "WARDROUND_HOME": str(directory / "home")}
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as log,
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=directory,
            env=os.environ | defaults | environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        assert process.stdin
        process.stdin.write(stdin.encode())
        process.stdin.close()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if check and process.returncode:
        raise RuntimeError(f"{arguments} exited with {process.returncode}:\n{output}")
    return ProcessResult(process.returncode, output, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def _read_cpu_clock() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
