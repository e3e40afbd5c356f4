"""Studies on loopback, over real NVFLARE connections: parties as threads, or as the commands' own processes."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
from nvflare.fuel.f3.cellnet.core_cell import CoreCell

from wardround import Study, network
from wardround.transports.network.cells import unregister_cell
from wardround.transports.network.job_store import JobStore
from wardround.transports.network.kits import Kit, KitConfig
from wardround.transports.network.server import start_server

TIMEOUT = 300  # seconds


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@contextmanager
def start_stock_cell(kit):
    """Start an NVFLARE cell with its default configuration and the certificate of `kit`."""
    config = KitConfig.model_validate_json((kit / "kit.json").read_bytes())
    role = "client" if config.site else "server"
    files = {"ca_cert": "authority.crt", f"{role}_cert": "own.crt", f"{role}_key": "own.key"}
    credentials = {key: str(kit / name) for key, name in files.items()}
    cell = CoreCell(config.identity, f"https://127.0.0.1:{config.port}", secure=True, credentials=credentials)
    unregister_cell(config.identity)
    cell.start()
    try:
        yield cell
    finally:
        cell.stop()


class Federation(ExitStack):
    """The kits of a `Consortium`. On exit, it stops every party that it started."""

    def __init__(self, parties, **options):
        super().__init__()
        self.parties, self.port, self.out = parties, find_free_port(), parties.directory / "networked"
        self.provision(**options)

    def provision(self, **options):
        site_options = {} if Study.load(self.parties.study).roster else {"sites": self.parties.names}
        options = {"host": "localhost", "port": self.port, "overwrite": True} | site_options | options
        self.kits = network.provision(self.parties.study, self.parties.directory / "kits", **options)
        self.kit = Kit.load(self.kits[None], of_site=False)
        self.job_store = JobStore(self.kit)

    @property
    def call(self):
        return self.job_store.read_journal().call

    def has_delivered(self, *names):
        return all(self.job_store.get_update_path(name, self.call).exists() for name in names)


class ThreadFederation(Federation):
    """Runs the parties as threads. Setting `stop_event` interrupts the sites that are still waiting."""

    def __init__(self, parties, stop_event, **options):
        super().__init__(parties, **options)
        self.pool = self.enter_context(ThreadPoolExecutor(20))
        self.callback(stop_event.set)

    def serve(self, **options):
        """Start the server, and return a function that stops it."""
        server = self.enter_context(ExitStack())
        server.enter_context(start_server(self.kit, **options))
        return server.close

    def join(self, name, **options):
        options = {"kit": self.kits[name], "home": self.parties.homes / name, "yes": True} | options
        return self.pool.submit(network.join, self.parties.tables[name], **options)

    def join_all(self, names=None):
        sites = [self.join(name) for name in names or self.parties.names]
        heartbeat_checks = [
            lambda name=name: self.job_store.get_heartbeat_age(name) is not None for name in names or self.parties.names
        ]
        wait_until(
            lambda: all(check() for check in heartbeat_checks) or [site.result() for site in sites if site.done()]
        )
        return sites

    def run(self, **options):
        return network.run(self.kits[None], self.out, **{"timeout": TIMEOUT, "overwrite": True} | options)


class Command:
    """`wardround network …` in a subprocess."""

    def __init__(self, log, *arguments, **environment):
        self.log = log
        with log.open("w") as file:
            self.process = psutil.Popen(
                [sys.executable, "-m", "wardround", "network", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"} | environment,
            )

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8")

    def wait_for_output(self, text):
        wait_until(lambda: self.process.poll() is not None or text in self.output)
        assert text in self.output

    def wait_for_exit(self, status=0):
        assert subprocess.Popen.wait(self.process, TIMEOUT) == status, self.output
        assert "Traceback" not in self.output

    def list_listening_addresses(self):
        return [
            tuple(connection.laddr)
            for connection in self.process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


class ProcessFederation(Federation):
    def start_command(self, *arguments, **environment):
        log = self.parties.directory / f"{arguments[0]}-{len(list(self.parties.directory.glob('*.log')))}.log"
        command = Command(log, *arguments, **environment)
        self.callback(command.kill)
        return command

    def serve(self):
        return self.start_command("serve", "--kit", self.kits[None])

    def join(self, name, *arguments, kit=None, home=None):
        table = self.parties.directory / f"{name}.csv"
        if not table.exists():
            self.parties.tables[name].to_csv(table, index=False)
        home = str(home or self.parties.homes / name)
        return self.start_command(
            "join", table, "--kit", kit or self.kits[name], "--yes", *arguments, WARDROUND_HOME=home
        )

    def run(self, *arguments):
        return self.start_command("run", "--kit", self.kits[None], "--out", self.out, *arguments)


class Relay(ExitStack):
    """A TCP proxy between two loopback ports, whose first `failures` connections fail after `limit` bytes.

    A failing connection is closed or, if `should_stall`, stops forwarding without being closed.
    """

    def __init__(self, port, target, limit, failures, should_stall=False):
        super().__init__()
        self.target, self.limit, self.failures, self.should_stall, self.forwarded_bytes = (
            target,
            limit,
            failures,
            should_stall,
            0,
        )
        self.listener = self._close_on_exit(socket.create_server(("127.0.0.1", port)))
        threading.Thread(target=self._accept, daemon=True).start()

    def _close_on_exit(self, connection):
        self.callback(connection.close)
        self.callback(self._shutdown_socket, connection)
        return connection

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._close_on_exit(self.listener.accept()[0])
                upstream, count = self._close_on_exit(socket.create_connection(("127.0.0.1", self.target))), [0]
                for pair in ((client, upstream), (upstream, client)):
                    threading.Thread(target=self._forward_data, args=(*pair, count), daemon=True).start()

    def _forward_data(self, source, sink, count):
        with suppress(OSError):
            while data := source.recv(2**16):
                count[0] += len(data)
                if count[0] > self.limit and self.failures:
                    self.failures -= 1
                    if self.should_stall:
                        return
                    break
                self.forwarded_bytes += len(data)
                sink.sendall(data)
        self._shutdown_socket(source)
        self._shutdown_socket(sink)

    @staticmethod
    def _shutdown_socket(connection):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
