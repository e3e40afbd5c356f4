"""A proxy that routes by server name must see it in every TLS handshake."""

import socket
import ssl
import threading
from contextlib import suppress

import pytest

from wardround import network
from wardround.transports.network.cells import Connection
from wardround.transports.network.kits import Kit

pytestmark = pytest.mark.network


def test_first_handshake_sends_the_host_name(consortium, tmp_path):
    server_names, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _socket, server_name, _context: server_names.append(server_name)

    def accept_handshake():
        with listener.accept()[0] as connection, suppress(ssl.SSLError):  # this server has no certificate
            context.wrap_socket(connection, server_side=True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        kits = network.provision(consortium("open").study, tmp_path / "kits", host="localhost", port=port, sites="ash")
        server = threading.Thread(target=accept_handshake, daemon=True)
        server.start()
        with pytest.raises(OSError):
            Connection(Kit.load(kits["ash"], of_site=True))
        server.join(10)
    assert server_names == ["localhost"]
