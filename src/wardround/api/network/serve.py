"""The `network serve` command."""

import time

from wardround.storage import PathLike
from wardround.transports.network.kits import Kit
from wardround.transports.network.server import start_server


def serve(kit: PathLike, *, bind: str | None = None, port: int | None = None) -> None:
    """Accept the sites' connections until interrupted. `bind` and `port` override the kit's, for port forwarding."""
    with start_server(Kit.load(kit, of_site=False), bind, port):
        while True:
            time.sleep(3600)
