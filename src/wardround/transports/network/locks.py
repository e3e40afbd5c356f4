"""File locks that allow one process per command and study. A lock is released however its process ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from wardround.errors import WardroundError

LOCK_TIMEOUT_SECONDS = 1.0  # `is_running` holds a free lock briefly


@contextmanager
def hold_command_lock(command: str, directory: Path) -> Iterator[None]:
    """Hold the lock of `command` in `directory`, or raise if another process holds it."""
    try:
        lock = _create_lock(command, directory).acquire(LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise WardroundError(
            f"`wardround network {command}` is already running for this study. Stop that process first."
        ) from None
    with lock:
        yield


def is_running(command: str, directory: Path) -> bool:
    """Return whether a process holds the lock of `command` in `directory`."""
    try:
        with _create_lock(command, directory).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _create_lock(command: str, directory: Path) -> FileLock:
    return FileLock(directory / f"{command}.lock")
