"""Rejection of invalid peers and messages, and the data that a site must not transmit."""

import pickle
import shutil
import socket
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Header
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils import fobs

from tests.support.datasets import CLINICS
from tests.support.network import TIMEOUT, find_free_port, start_stock_cell, wait_until
from wardround import Study, WardroundError, network
from wardround.errors import ConfigurationError, DataError, PrivacyError, ProtocolError
from wardround.federation import holdout
from wardround.federation import site as site_module
from wardround.federation.client import SiteClient
from wardround.federation.phases import TrainingPhase
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.registry import build_method
from wardround.serialization import TensorFile
from wardround.transports.network import cells, server
from wardround.transports.network.client import CoordinatorClient
from wardround.transports.network.job_store import Journal
from wardround.transports.network.kits import Kit
from wardround.transports.network.messages import PollRequest, Response, RoundTask

pytestmark = pytest.mark.network

THREE_SITES = CLINICS[:3]


@contextmanager
def serve_fixed_response(federation, response):
    """Run a server with a valid kit that returns `response` to every request."""
    with cells.listen(federation.kit, "127.0.0.1", federation.port, lambda *_: (response, b"")):
        yield


@pytest.fixture
def decoded_payloads(monkeypatch):
    """The payloads passed to NVFLARE's object deserializer."""
    payloads = []
    monkeypatch.setattr(fobs, "loads", lambda payload, **_: payloads.append(payload))
    return payloads


def test_server_rejects_peer_without_site_certificate(consortium, create_federation):
    parties = consortium("open", THREE_SITES)
    federation = create_federation(parties)
    federation.serve()
    foreign_kit = network.provision(parties.study, parties.directory / "other", host="localhost", sites=THREE_SITES)[
        "ash"
    ]

    def is_answered(kit):
        context = ssl.create_default_context(cafile=federation.kit.directory / "authority.crt")
        context.check_hostname = False
        if kit:
            context.load_cert_chain(kit / "own.crt", kit / "own.key")
        with (
            suppress(OSError),
            context.wrap_socket(socket.create_connection(("127.0.0.1", federation.port))) as connection,
        ):
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.recv(4) == b"HTTP"
        return False

    kits = [federation.kits["ash"], foreign_kit, federation.kit.directory, None]
    assert [is_answered(kit) for kit in kits] == [True, False, False, False]


def test_server_rejects_site_impersonation(consortium, create_federation, monkeypatch):
    federation = create_federation(consortium("open", THREE_SITES))
    federation.serve()
    monkeypatch.setattr(cells, "CONNECT_TIMEOUT_SECONDS", 2)
    birch_kit = replace(Kit.load(federation.kits["birch"], of_site=True), directory=federation.kits["ash"])
    with pytest.raises(OSError), closing(cells.Connection(birch_kit)) as connection:
        connection.send_request(PollRequest().model_dump_json(), b"", 2)
    assert federation.job_store.get_heartbeat_age("birch") is None


def test_connection_trusts_only_study_authority(consortium, create_federation, monkeypatch):
    """Simulates a server with a system-trusted certificate that binds the port after the first handshake."""
    parties = consortium("open", THREE_SITES)
    federation, create_context = create_federation(parties), cells.create_client_context
    other_kits = network.provision(parties.study, parties.directory / "other", host="localhost", sites=THREE_SITES)
    shutil.copy(federation.kit.directory / "authority.crt", parties.directory / "ours.crt")
    trusted_certificates = (other_kits[None] / "authority.crt").read_bytes() + (
        parties.directory / "ours.crt"
    ).read_bytes()
    (other_kits[None] / "authority.crt").write_bytes(trusted_certificates)
    monkeypatch.setenv("SSL_CERT_FILE", str(other_kits[None] / "authority.crt"))
    monkeypatch.setattr(cells, "create_client_context", lambda _: create_context(other_kits["ash"]))

    with (
        cells.listen(replace(federation.kit, directory=other_kits[None]), "127.0.0.1", federation.port, print),
        pytest.raises(ConnectionError, match="certificate is not the coordinator's"),
    ):
        cells.Connection(Kit.load(federation.kits["ash"], of_site=True))


def test_server_deserializes_no_objects_and_forwards_nothing(consortium, create_federation, decoded_payloads):
    federation, forwarded = create_federation(consortium("open", THREE_SITES)), []
    federation.serve()
    ash_cell, birch_cell = (
        federation.enter_context(start_stock_cell(federation.kits[name])) for name in THREE_SITES[:2]
    )
    birch_cell.register_request_cb("*", "*", lambda request: forwarded.append(request))
    wait_until(lambda: ash_cell.agents and birch_cell.agents)

    for channel, topic in [
        ("cellnet.channel", "bulk"),
        ("credential_manager", "key_exchange"),
        ("_net_manager", "cells"),
    ]:
        assert (
            ash_cell.send_request(channel, topic, "server", Message({}, [{}]), 0.3).get_header(Header.RETURN_CODE)
            == "timeout"
        )
    for target in (birch_cell.get_fqcn(), "server"):
        request = Message({cells.MESSAGE_HEADER: PollRequest().model_dump_json()}, {"an": "object"})
        response = ash_cell.send_request(cells.CHANNEL, cells.CHANNEL, target, request, 3)
    assert Response.model_validate_json(response.get_header(cells.MESSAGE_HEADER)).call is None
    assert not forwarded
    assert not decoded_payloads


def test_client_deserializes_no_objects_and_follows_no_redirect(consortium, create_federation, decoded_payloads):
    federation = create_federation(consortium("open", THREE_SITES))
    coordinator = federation.enter_context(start_stock_cell(federation.kit.directory))
    redirect_headers = {Header.CONN_URL: f"tcp://127.0.0.1:{find_free_port()}", cells.MESSAGE_HEADER: "message"}

    def respond(request):
        response = Message(dict(redirect_headers), {"an": "object"})
        response.add_headers({key: request.get_header(key) for key in (Header.CHANNEL, Header.REQ_ID)})
        response.add_headers({Header.MSG_TYPE: "reply", Header.FROM_CELL: "server", Header.ORIGIN: "third"})
        response.set_header(Header.DESTINATION, site := request.get_header(Header.ORIGIN))
        coordinator._send_to_endpoint(coordinator.agents[site].endpoint, response)

    coordinator.register_request_cb(cells.CHANNEL, cells.CHANNEL, respond)
    client = federation.enter_context(closing(CoordinatorClient(Kit.load(federation.kits["ash"], of_site=True))))
    with pytest.raises(ProtocolError, match="Invalid coordinator response"):
        client.wait_for_task()
    assert not client._connection._cell.adhoc_connectors
    assert not decoded_payloads


@pytest.mark.parametrize("task", ['{"step": "shell"}', '{"code": "print(1)"}', '{"privacy": {"level": "open"}}'])
def test_join_rejects_task_with_unknown_fields(consortium, create_federation, task):
    federation = create_federation(consortium("masked", THREE_SITES))
    with (
        serve_fixed_response(federation, f'{{"study": "{federation.kit.config.study}", "call": {task}}}'),
        pytest.raises(ProtocolError, match="Invalid coordinator response"),
    ):
        federation.join("ash").result()


def test_join_rejects_lowered_privacy_level(consortium, create_federation):
    parties = consortium("private", THREE_SITES)
    text = parties.study.read_text().replace('level = "private"', 'level = "open"')
    parties.study.write_text(text[: text.index("[[roster]]")])
    with pytest.raises(PrivacyError, match="this copy has been lowered to open"):
        create_federation(parties).join("ash").result()


def test_join_sends_nothing_without_consent_or_with_bad_rows(consortium, create_federation):
    parties = consortium("open", THREE_SITES)
    federation = create_federation(parties)
    federation.serve()
    with pytest.raises(PrivacyError, match="Not approved"):
        federation.join("ash", yes=False).result()
    parties.tables["ash"] = parties.tables["ash"].assign(image="missing.png")
    with pytest.raises(DataError, match=r"missing\.png"):
        federation.join("ash").result()
    assert federation.job_store.get_heartbeat_age("ash") is None


def test_join_sends_no_error_path_id_or_note(consortium, create_federation, monkeypatch):
    parties, received, compute_update = consortium("open", THREE_SITES), [], ClosedForm.compute_update
    for name, table in parties.tables.items():
        parties.tables[name] = table.assign(patient="canary-" + table["patient"], note=table["note"] + " canary")
    federation, process_message, failure_event = (
        create_federation(parties),
        cells._Cell.process_message,
        threading.Event(),
    )

    def record_message(self, endpoint, connection, app_id, message):
        if self.get_fqcn() == "server":
            received.append(repr((endpoint.properties, message.headers)).encode() + bytes(message.payload or b""))
        process_message(self, endpoint, connection, app_id, message)

    def fail_once(self, state, site, release):
        if site.name == "ash" and not failure_event.is_set():
            failure_event.set()
            raise RuntimeError(f"canary in {parties.tables['ash']['image'].iloc[0]}")
        compute_update(self, state, site, release)

    monkeypatch.setattr(cells._Cell, "process_message", record_message)
    monkeypatch.setattr(ClosedForm, "compute_update", fail_once)
    federation.serve()
    ash_future, *_ = federation.join_all()
    running = federation.pool.submit(federation.run)
    with pytest.raises(RuntimeError, match="canary"):
        ash_future.result()
    federation.join("ash")
    assert running.result().evaluation

    traffic = b"".join(received)
    assert traffic.count(b"released/") > 6
    assert not [canary for canary in (b"canary", b".png", b"RuntimeError", bytes(parties.homes)) if canary in traffic]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda update: replace(update, header=update.header | {"site": "birch"}), "another site's name"),
        (
            lambda update: replace(
                update, tensors={n: t * np.nan if "released" in n else t for n, t in update.tensors.items()}
            ),
            "NaN",
        ),
        (lambda update: SimpleNamespace(checksum="0" * 64, to_bytes=lambda: pickle.dumps(print)), "not a wardround"),
    ],
)
def test_run_rejects_invalid_update_and_can_continue(consortium, create_federation, monkeypatch, corrupt, message):
    federation, update = create_federation(consortium("open", THREE_SITES)), SiteClient.create_update
    monkeypatch.setattr(
        SiteClient, "create_update", lambda s, *a: corrupt(update(s, *a)) if s.name == "ash" else update(s, *a)
    )
    federation.serve()
    federation.join_all()
    with pytest.raises(ProtocolError, match=rf"update of 'ash' for round 1 is refused.*{message}"):
        federation.run()
    assert federation.run(without="ash").sites == THREE_SITES[1:]


def test_join_evaluates_one_model_of_own_study_after_training(consortium, create_federation):
    parties, other_parties = consortium("open", THREE_SITES), consortium("open", THREE_SITES)
    federation, foreign_model = create_federation(parties), other_parties.run_all_rounds()
    federation.serve()

    def assert_refused(model, message):
        task = RoundTask(step="evaluation", model=federation.job_store.publish_file(model.serialize()))
        federation.job_store.write_journal(Journal(call=task, posted=True, largest=2**30))
        with pytest.raises(PrivacyError, match=message):
            federation.join("ash").result()

    assert_refused(foreign_model, "is of another study")
    assert_refused(replace(foreign_model, study=Study.load(parties.study)), "before the last round")
    federation.job_store.write_journal(Journal())
    sites = [federation.join(name) for name in THREE_SITES]
    calibrated = federation.run()
    assert {site.result().checksum for site in sites} == {calibrated.checksum}
    assert_refused(calibrated, "of a second model")


def test_start_server_binds_loopback_for_loopback_kit(consortium, create_federation, monkeypatch):
    bound = []
    monkeypatch.setattr(server, "listen", contextmanager(lambda kit, host, *_: iter([bound.append(host)])))
    federation = create_federation(consortium("open", THREE_SITES))
    for host in ("localhost", "127.0.0.2", "coordinator.example.org"):
        federation.provision(host=host)
        federation.serve()()
    assert bound == ["127.0.0.1", "127.0.0.2", "0.0.0.0"]


def test_join_rejects_second_process(consortium, create_federation):
    federation = create_federation(consortium("private", THREE_SITES))
    federation.serve()
    create_context, *_ = federation.join_all()
    with pytest.raises(WardroundError, match="join` is already running"):
        federation.join("ash").result(TIMEOUT)
    assert federation.run(evaluate=False).checksum == create_context.result().checksum


def test_join_rejects_initial_state_from_coordinator(consortium, create_federation):
    parties = consortium("private", THREE_SITES)
    federation, study = create_federation(parties), Study.load(parties.study)
    method, epsilon_spent = build_method(study), parties.get_epsilon_spent("ash")
    state = federation.job_store.publish_file(
        TensorFile(
            "state",
            {"study": study.fingerprint, "method_version": method.version, "round": 0}
            | {"info": {}, "sites": THREE_SITES, "absent": [], "updates": []},
            TrainingPhase(method, study).create_initial_state().state.tensors,
        )
    )
    federation.job_store.write_journal(Journal(call=RoundTask(state=state), posted=True, largest=2**30))
    federation.serve()
    with pytest.raises(ConfigurationError, match=r"(?s)The coordinator's state.*round"):
        federation.join("ash").result(TIMEOUT)
    assert parties.get_epsilon_spent("ash") == epsilon_spent


def test_join_validates_data_once_and_evaluates_the_approved_records(consortium, create_federation, monkeypatch):
    parties, reads, load_records = consortium("masked", THREE_SITES), [], site_module.load_validated_records

    def count_read(data, *arguments, **options):
        reads.append(data)
        return load_records(data, *arguments, **options)

    for module in (site_module, holdout):
        monkeypatch.setattr(module, "load_validated_records", count_read)
    federation = create_federation(parties)
    federation.serve()
    federation.join_all()
    expected = sum((table["split"] == "test").sum() for table in parties.tables.values())
    assert federation.run().evaluation["scores"]["records"] == expected
    assert len(reads) == 3
