import hashlib
from pathlib import Path

import psutil
import pytest

from wardround.data import digests


def test_prefetch_digests_memoizes_readable_files_until_they_change(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(digests, "MIN_WORKERS", 2)
    monkeypatch.setattr(digests, "MIN_FILES_PER_WORKER", 1)
    monkeypatch.setattr(digests, "FILES_PER_TASK", 1)
    monkeypatch.setattr(digests, "_memo", {})
    old_paths = [Path(module.__file__) for module in (psutil, pytest)]
    (new_path := tmp_path / "new").write_bytes(b"first")
    digests.prefetch_digests([*old_paths, tmp_path / "absent", new_path])
    for path in old_paths:
        assert digests._memo[str(path)][1] == hashlib.sha256(path.read_bytes()).digest()
    new_path.write_bytes(b"other")
    assert digests.hash_file(new_path) == hashlib.sha256(b"other").digest()
    with pytest.raises(FileNotFoundError):
        digests.hash_file(tmp_path / "absent")
