"""SHA-256 of files, memoized per process. Only the standard library is imported, so worker processes start quickly."""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import batched
from pathlib import Path

from wardround.subprocesses import SubprocessExecutor, get_worker_count

TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # on the coarsest file systems
MAX_MEMO_ENTRIES = 2**18
MIN_WORKERS = 4  # with fewer, transferring the digests costs more than it saves
MIN_FILES_PER_WORKER = 2048  # hashing this many small files takes about as long as starting a process
FILES_PER_TASK = 256

# The version and digest of a file, by its path.
type Memo = dict[str, tuple[tuple[int, ...], bytes]]

_memo: Memo = {}


def get_file_version(path: Path | str) -> tuple[int, ...]:
    """Return the (change time, size, inode) of a file, or () if it is too recent for a change to alter these."""
    status = os.stat(path)  # noqa: PTH116
    change_time = max(status.st_mtime_ns, status.st_ctime_ns)
    return (
        () if time.time_ns() - change_time < TIMESTAMP_RESOLUTION_NS else (change_time, status.st_size, status.st_ino)
    )


def hash_file(path: Path | str) -> bytes:
    """Return the SHA-256 of the file at `path`. The file is read again only if `get_file_version` has changed."""
    version = get_file_version(path)
    memoized_version, memoized_digest = _memo.get(str(path), (None, b""))
    if version == memoized_version:
        return memoized_digest
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(2**16):
            digest.update(block)
    if len(_memo) >= MAX_MEMO_ENTRIES:
        _memo.clear()
    if version:
        _memo[str(path)] = version, digest.digest()
    return digest.digest()


def prefetch_digests(paths: Iterable[Path]) -> None:
    """Memoize the digests of `paths` in worker processes, if there are enough files to gain from that."""
    missing = [name for name in dict.fromkeys(map(str, paths)) if name not in _memo]
    del missing[max(0, MAX_MEMO_ENTRIES - len(_memo)) :]
    if (worker_count := min(get_worker_count(), len(missing) // MIN_FILES_PER_WORKER)) < MIN_WORKERS:
        return
    tasks = batched(missing, FILES_PER_TASK)
    with SubprocessExecutor(worker_count) as executor:
        for entries in executor.map(_hash_files, tasks):
            _memo.update(entries)


def _hash_files(paths: Iterable[str]) -> Memo:
    _memo.clear()
    for path in paths:
        with suppress(OSError, ValueError):  # raised again, with a message for the user, when the parent reads the file
            hash_file(path)
    return _memo
