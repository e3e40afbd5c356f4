import os

import numpy as np
import pytest

from tests.support.servers import mock_server
from wardround import http_client


@pytest.fixture(autouse=True)
def isolate_site(tmp_path, monkeypatch):
    """Use an empty cache, no report server and a short backoff."""
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
    for name in [name for name in os.environ if name.startswith("WARDROUND_REPORT")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(http_client, "BACKOFF_FACTOR_SECONDS", 0.001)


@pytest.fixture
def server():
    with mock_server() as server:
        yield server


@pytest.fixture
def archive(tmp_path):
    """Nine different images: red, green, blue, red, …"""
    images = np.stack([np.full((8, 8, 3), 200 * np.eye(3)[n % 3] + n, np.uint8) for n in range(9)])
    np.savez(tmp_path / "tints.npz", train_images=images, train_labels=np.arange(9) % 3)
    return tmp_path / "tints.npz"
