import base64
import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from wardround import http_client as http_retry
from wardround.data import downloads
from wardround.data.reader import read_records
from wardround.errors import DataError

pytestmark = pytest.mark.network


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_paths.append(self.path)
        self.server.proxy_authorization = self.headers["Proxy-Authorization"]
        self.send_response(self.server.first_statuses.pop(0) if self.server.first_statuses else self.server.status)
        self.send_header("Location", "/moved")
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body[: self.server.truncated_length])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """A loopback server with a small chestmnist, and an empty cache."""
    archive = io.BytesIO()
    np.savez(archive, train_images=np.zeros((3, 4, 4), np.uint8), train_labels=[[0, 1, 1], [0, 0, 0], [1, 0, 0]])
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.request_paths, server.status, server.body, server.truncated_length = [], 200, archive.getvalue(), None
        server.first_statuses = []
        monkeypatch.setattr(http_retry, "BACKOFF_FACTOR_SECONDS", 0.001)
        monkeypatch.setitem(downloads.MD5_BY_NAME, "chestmnist", hashlib.md5(server.body).hexdigest())
        monkeypatch.setenv("WARDROUND_MEDMNIST_URL", f"http://127.0.0.1:{server.server_port}/files/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_download_medmnist_caches_the_archive(mirror):
    for name in ("chestmnist", "ChestMNIST"):
        assert read_records(name).labels.tolist() == ["1|2", "none", "0"]
    assert mirror.request_paths == ["/files/chestmnist.npz?download=1"]


def test_download_medmnist_retries_a_transient_status_and_follows_a_redirect(mirror):
    mirror.first_statuses = [503, 302]
    assert len(read_records("chestmnist")) == 3
    assert mirror.request_paths == ["/files/chestmnist.npz?download=1"] * 2 + ["/moved"]


def test_download_medmnist_uses_the_environment_proxy_and_its_credentials(mirror, monkeypatch):
    address = f"127.0.0.1:{mirror.server_port}"  # the test's server is its own proxy
    monkeypatch.setenv("http_proxy", f"http://user:a%40b@{address}")
    monkeypatch.setenv("no_proxy", "")
    assert len(read_records("chestmnist")) == 3
    assert mirror.request_paths == [f"http://{address}/files/chestmnist.npz?download=1"]
    assert mirror.proxy_authorization == f"Basic {base64.b64encode(b'user:a@b').decode()}"


@pytest.mark.slow
def test_download_medmnist_accepts_the_official_archive(mirror, shared_data):
    mirror.body = (shared_data / "retinamnist.npz").read_bytes()
    assert len(read_records("retinamnist")) == 1600


@pytest.mark.parametrize(
    ("server_overrides", "message"),
    [
        ({"body": b"<html>Log in</html>"}, "published checksum"),
        ({"truncated_length": 100}, "again"),
        ({"status": 503}, "503"),
    ],
)
def test_download_medmnist_leaves_no_file_after_a_failure(mirror, tmp_path, server_overrides, message):
    vars(mirror).update(server_overrides)
    with pytest.raises(DataError, match=message):
        read_records("chestmnist")
    assert list((tmp_path / "cache/medmnist").iterdir()) == []


def test_download_medmnist_sends_no_request_for_volumes_unknown_names_or_local_paths(mirror, write_images):
    for name, message in (("organmnist3d", "volumes"), ("bludmnist", "'bloodmnist'"), ("data/bloodmnist", "no file")):
        with pytest.raises(DataError, match=message):
            read_records(name)
    write_images("bloodmnist/mine/a.png")
    assert read_records("bloodmnist").labels.tolist() == ["mine"]
    assert mirror.request_paths == []
