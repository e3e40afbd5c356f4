"""NVFLARE's cells, restricted to one exchange: a site sends a string and a payload, and the server responds in kind.

NVFLARE's job runtime is not used. Its site process trusts the server on who is asking and on whether to apply the
site's policy at all, so no policy could exclude the coordinator's code and shell commands.
"""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cryptography import x509
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Header
from nvflare.fuel.f3.cellnet.defs import MessagePropKey, MessageType
from nvflare.fuel.f3.comm_config import CommConfigurator
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.stats_pool import StatsPoolManager

from wardround.errors import ConfigurationError
from wardround.log import get_logger
from wardround.transports.network.certificates import (
    CA_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    SERVER_IDENTITY,
    create_client_context,
    is_issued_for,
)
from wardround.transports.network.kits import Kit

logger = get_logger(__name__)

CHANNEL = MESSAGE_HEADER = "wardround"
HANDSHAKE = "hello"
CONNECT_TIMEOUT_SECONDS = 10.0

# Other headers would have NVFLARE build objects from the payload, connect to another address, or pass the message on.
_ALLOWED_HEADERS = (Header.MSG_TYPE, Header.REQ_ID, Header.REPLY_EXPECTED, Header.CHANNEL, Header.TOPIC, MESSAGE_HEADER)

# NVFLARE logs every lost connection as an error, under its own name or that of the cell's class.
for _name in ("nvflare", f"{__name__}._Cell"):
    logging.getLogger(_name).addHandler(logging.NullHandler())
    logging.getLogger(_name).propagate = False

# Otherwise NVFLARE searches the working directory recursively for a `comm_config` file, and applies it.
CommConfigurator._config_loaded = True


def unregister_cell(name: str) -> None:
    """Remove a cell from NVFLARE's global registries, where cells bypass TLS and their names are never freed."""
    del CoreCell.ALL_CELLS[name]
    for pool in [pool for pool in list(StatsPoolManager.pools) if pool.endswith(f"@{name}")]:
        StatsPoolManager.delete_pool(pool)


class _Cell(CoreCell):
    """Accepts messages of one type on `CHANNEL`, and drops all others without a response."""

    def __init__(self, kit: Kit, name: str, host: str, port: int) -> None:
        role = "server" if name == SERVER_IDENTITY else "client"
        files = {"ca_cert": CA_FILE, f"{role}_cert": CERTIFICATE_FILE, f"{role}_key": KEY_FILE}
        credentials = {key: str(kit.directory / file) for key, file in files.items()}
        super().__init__(name, f"https://{host}:{port}", secure=True, credentials=credentials)
        unregister_cell(name)
        self._accepted_type = MessageType.REQ if name == SERVER_IDENTITY else MessageType.REPLY
        self._has_refused = False

    def process_message(self, endpoint: Any, connection: Any, app_id: int, message: Message) -> None:
        if (message.get_header(Header.MSG_TYPE), message.get_header(Header.CHANNEL)) == (self._accepted_type, CHANNEL):
            headers = {key: message.get_header(key) for key in _ALLOWED_HEADERS}
            headers |= {Header.ORIGIN: endpoint.name, Header.DESTINATION: self.get_fqcn()}
            super().process_message(endpoint, connection, app_id, Message(headers, message.payload))
        elif not self._has_refused:
            self._has_refused = True
            logger.warning(
                "Refused a job or command from the other side. wardround runs only the rounds of its own study."
            )

    def get_transport_info(self, name: str) -> list[Any]:
        """Return asyncio's extra info `name`, such as "socket", for each open connection."""
        connections = list(self.communicator.conn_manager.sfm_conns.values())
        return [value for connection in connections if (value := connection.conn.websocket.get_extra_info(name))]

    @property
    def connector(self) -> Any:
        """The object that listens or connects, and retries until it is `stopped`."""
        return next(iter(self.communicator.conn_manager.connectors.values()))

    def abort(self) -> None:
        """Stop immediately. A graceful shutdown would wait for a peer that may be gone."""
        stop_thread = threading.Thread(target=self.communicator.stop, daemon=True)
        stop_thread.start()
        while stop_thread.is_alive():
            with suppress(AttributeError):  # asyncio raises it for a TLS transport that has just been closed
                for connection in self.get_transport_info("socket"):
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
            stop_thread.join(0.05)


@contextmanager
def listen(kit: Kit, host: str, port: int, handler: Callable[[str, str, bytes], tuple[str, bytes]]) -> Iterator[None]:
    """Run the NVFLARE server. `handler(site, message, payload)` is called from multiple threads."""
    try:
        socket.create_server((host, port)).close()  # NVFLARE would retry indefinitely, with no message
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"Nothing can listen at {host}:{port}: {error}. Stop the program that has the port, or correct --bind."
        ) from None
    sites = {kit.config.get_identity(site): site for site in kit.config.sites}

    def handle_request(request: Message) -> Message:
        site = sites[request.get_prop(MessagePropKey.COMMON_NAME)]
        if (message := request.get_header(MESSAGE_HEADER)) == HANDSHAKE:
            return Message({MESSAGE_HEADER: HANDSHAKE})
        message, payload = handler(site, message, request.payload or b"")
        return Message({MESSAGE_HEADER: message}, payload)

    cell = _Cell(kit, SERVER_IDENTITY, host, port)
    cell.register_request_cb(CHANNEL, CHANNEL, handle_request)
    try:
        cell.start()  # if a signal interrupts this, its threads would keep the process alive
        while not (cell.connector.driver.runner and cell.connector.driver.runner.addresses):
            time.sleep(0.01)
        yield
    finally:
        cell.abort()


class Connection:
    """One connection from a site to the server. It cannot be reused after a ConnectionError."""

    def __init__(self, kit: Kit) -> None:
        host, port = kit.config.host, kit.config.port
        # A separate handshake raises the reason for a failure, whereas NVFLARE only retries.
        with socket.create_connection((host, port), CONNECT_TIMEOUT_SECONDS) as raw_socket:
            create_client_context(kit.directory).wrap_socket(raw_socket, server_hostname=host).close()

        # The server may still hold a dead connection under the previous name, and would send it every other response.
        self._cell = _Cell(kit, f"{kit.config.identity}.{secrets.token_hex(4)}", host, port)
        connected, self._lost = threading.Event(), False
        self._cell.set_cell_connected_cb(lambda _: connected.set())
        self._cell.set_cell_disconnected_cb(self._handle_disconnect)
        try:
            self._cell.start()
            if not connected.wait(CONNECT_TIMEOUT_SECONDS):
                raise ConnectionError("it did not accept the connection")
            if not self._is_peer_coordinator(kit):
                raise ConnectionError("its certificate is not the coordinator's")
            self._send_handshake()
        except BaseException:
            self.close()
            raise

    def send_request(self, message: str, payload: bytes | memoryview, timeout: float) -> tuple[str, bytes]:
        """Send a message and a payload, and return those of the response. `timeout` is in seconds."""
        if not self._lost:
            response = self._cell.send_request(
                CHANNEL, CHANNEL, SERVER_IDENTITY, Message({MESSAGE_HEADER: message}, payload), timeout
            )
            if isinstance(response_message := response.get_header(MESSAGE_HEADER), str):
                return response_message, response.payload or b""
        raise ConnectionError("the connection was lost" if self._lost else "it does not answer")

    def close(self) -> None:
        """Close the connection immediately."""
        self._cell.abort()

    def _send_handshake(self) -> None:
        """Retry a first request: NVFLARE's server drops those that arrive just after it reports being ready."""
        for timeout in (0.25, 1, CONNECT_TIMEOUT_SECONDS):
            with suppress(ConnectionError):
                self.send_request(HANDSHAKE, b"", timeout)
                return
        raise ConnectionError("it does not answer")

    def _is_peer_coordinator(self, kit: Kit) -> bool:
        """Check the peer against the study's authority, since NVFLARE also trusts the operating system's."""
        peers = [
            x509.load_der_x509_certificate(tls.getpeercert(True)) for tls in self._cell.get_transport_info("ssl_object")
        ]
        return bool(peers) and all(is_issued_for(peer, SERVER_IDENTITY, kit.directory) for peer in peers)

    def _handle_disconnect(self, _: object) -> None:
        self._lost = True
        self._cell.connector.stopped.set()
        for waiter in list(self._cell.waiters.values()):
            waiter.set()
