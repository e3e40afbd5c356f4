"""Transfers between a site and the server: interrupted, stalled, repeated, too large or corrupt."""

import socket
import threading
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.datasets import CLINICS
from tests.support.network import TIMEOUT, Relay, find_free_port
from wardround import WardroundError
from wardround.errors import ConfigurationError, FileFormatError, ProtocolError
from wardround.serialization import TensorFile
from wardround.transports.network import cells
from wardround.transports.network import client as client_module
from wardround.transports.network.client import CoordinatorClient, TaskSupersededError
from wardround.transports.network.job_store import Journal
from wardround.transports.network.kits import Kit
from wardround.transports.network.locks import hold_command_lock
from wardround.transports.network.messages import CHUNK_BYTES, DownloadRequest, PollRequest, RoundTask, UploadRequest
from wardround.transports.network.server import RequestHandler

pytestmark = pytest.mark.network

VALUES = np.random.default_rng(0).random(2_500_000)  # seven chunks


@pytest.fixture
def federation(consortium, create_federation):
    """A federation with a posted task that names a large state."""
    federation = create_federation(consortium("open", CLINICS[:2]))
    state = federation.job_store.publish_file(TensorFile("state", {}, {"numbers": VALUES}))
    federation.job_store.write_journal(
        Journal(call=RoundTask(round=2, state=state), posted=True, largest=2 * VALUES.nbytes)
    )
    return federation


def create_client(federation, name="ash"):
    return federation.enter_context(closing(CoordinatorClient(Kit.load(federation.kits[name], of_site=True))))


@pytest.mark.parametrize("should_stall", [False, True])
def test_interrupted_transfer_resumes_at_offset(federation, monkeypatch, should_stall):
    server_port, failures = find_free_port(), 1 if should_stall else 4
    federation.serve(port=server_port)
    relay = federation.enter_context(Relay(federation.port, server_port, 2.5 * CHUNK_BYTES, failures, should_stall))
    if should_stall:
        monkeypatch.setattr(client_module, "CHUNK_TIMEOUT_SECONDS", 3)
    client = create_client(federation)
    task = client.wait_for_task()

    state = client.download_file(task.state, "state")
    update = TensorFile("update", {}, state.tensors)
    client.upload_update(task, update)

    np.testing.assert_array_equal(state.tensors["numbers"], VALUES)
    assert federation.job_store.get_update_path("ash", task).read_bytes() == update.to_bytes()
    assert relay.failures == 0
    assert should_stall or relay.forwarded_bytes < 2 * VALUES.nbytes + (failures + 1) * CHUNK_BYTES


def test_connection_retries_lost_handshake(federation, monkeypatch):
    process_message, dropped = cells._Cell.process_message, []
    monkeypatch.setattr(
        cells._Cell,
        "process_message",
        lambda *arguments: process_message(*arguments) if dropped else dropped.append(arguments),
    )
    federation.serve()
    with closing(cells.Connection(Kit.load(federation.kits["ash"], of_site=True))) as connection:
        assert federation.call.state in connection.send_request(PollRequest().model_dump_json(), b"", TIMEOUT)[0]


def test_upload_update_counts_once_and_only_for_its_task(federation):
    federation.serve()
    client, (first, second) = (
        create_client(federation),
        (TensorFile("update", {}, {"n": np.full(1, n)}) for n in (1, 2)),
    )
    task = client.wait_for_task()
    with pytest.raises(TaskSupersededError):
        client.upload_update(RoundTask(), second)
    assert not federation.has_delivered("ash")

    client.upload_update(task, first)
    client.upload_update(task, second)
    assert federation.job_store.get_update_path("ash", task).read_bytes() == first.to_bytes()
    assert not federation.has_delivered("birch")


def test_handle_request_assembles_update_from_chunks_in_any_order(federation):
    handler, task = RequestHandler(federation.kit), federation.call
    path, contents = (
        federation.job_store.get_update_path("ash", task),
        {"a" * 64: bytes(range(12)), "b" * 64: b"x" * 13},
    )

    def upload_chunk(checksum, offset, length):
        request = UploadRequest(call=task.key, checksum=checksum, offset=offset, size=len(contents[checksum]))
        return handler.handle_request("ash", request, contents[checksum][offset : offset + length])[0].size

    @given(st.lists(st.tuples(st.sampled_from(list(contents)), st.integers(0, 11), st.integers(1, 12)), max_size=30))
    def check_chunks(chunks):
        for stale in path.parent.iterdir():
            stale.unlink()
        for checksum, offset, length in chunks:
            upload_chunk(checksum, offset, length)
            assert len(list(path.parent.iterdir())) == 1
            if path.exists():
                break
        else:  # resuming from the reported offset must complete the update
            checksum = "a" * 64
            upload_chunk(checksum, min(upload_chunk(checksum, 0, 1), 11), 12)
        assert path.read_bytes() == contents[checksum]

    check_chunks()


def test_upload_update_rejects_oversized_update_at_first_chunk(federation):
    federation.serve()
    client = create_client(federation)
    with pytest.raises(ProtocolError, match="larger than the coordinator expects"):
        client.upload_update(client.wait_for_task(), TensorFile("update", {}, {"numbers": np.tile(VALUES, 3)}))
    assert not any(federation.job_store.get_update_path("ash", federation.call).parent.iterdir())


@pytest.mark.parametrize("corruption", [lambda content: content[:-1000], lambda content: content[:-1] + b"\x00"])
def test_download_file_rejects_corrupt_state(federation, corruption):
    path = federation.job_store.get_published_path(federation.call.state)
    path.write_bytes(corruption(path.read_bytes()))
    federation.serve()
    with pytest.raises(FileFormatError, match=r"truncated|checksum fails"):
        create_client(federation).download_file(federation.call.state, "state")


def test_download_file_serves_only_files_of_current_task(federation):
    unrelated_file = federation.job_store.publish_file(TensorFile("state", {}, {}))
    federation.serve()
    with pytest.raises(TaskSupersededError):
        create_client(federation).download_file(unrelated_file, "state")
    with pytest.raises(ValueError, match="should match pattern"):
        DownloadRequest(checksum="../../own.key", offset=0)


def test_start_server_rejects_used_port_and_second_process(federation):
    with (
        socket.create_server(("127.0.0.1", federation.port)),
        pytest.raises(ConfigurationError, match="Nothing can listen"),
    ):
        federation.serve()
    federation.serve()
    with pytest.raises(WardroundError, match="serve` is already running"):
        federation.serve(port=find_free_port())
    with (
        hold_command_lock("run", federation.job_store.directory),
        pytest.raises(WardroundError, match="run` is already"),
    ):
        federation.run()


@pytest.mark.parametrize("party", ["server", "site"])
def test_interrupt_during_cell_start_leaves_no_thread(federation, monkeypatch, party):
    start, existing_threads = cells._Cell.start, set()

    def start_and_interrupt(cell):
        existing_threads.update(threading.enumerate())
        federation.callback(cell.abort)
        start(cell)
        raise KeyboardInterrupt

    if party == "site":
        federation.serve()
    monkeypatch.setattr(cells._Cell, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        create_client(federation).wait_for_task() if party == "site" else federation.serve()
    assert not [
        thread for thread in set(threading.enumerate()) - existing_threads if thread.name.startswith("conn_mgr")
    ]


def test_start_server_rejects_corrupt_journal(federation):
    (federation.job_store.directory / "journal.json").write_text("{")
    with pytest.raises(FileFormatError, match=r"journal\.json is damaged"):
        federation.serve()
