"""The coordinator's server. It serves the current task and its files, and stores updates without parsing them."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter
from rich.filesize import decimal

from wardround.log import get_logger
from wardround.transports.network.cells import listen
from wardround.transports.network.job_store import JobStore
from wardround.transports.network.kits import Kit
from wardround.transports.network.locks import hold_command_lock
from wardround.transports.network.messages import (
    CHUNK_BYTES,
    DownloadRequest,
    Request,
    Response,
    RoundTask,
    UploadRequest,
)

logger = get_logger(__name__)

_REQUEST_ADAPTER: TypeAdapter[Request] = TypeAdapter(Request)


class RequestHandler:
    """Handles the sites' requests from the job store of `kit`, one request per site at a time."""

    def __init__(self, kit: Kit) -> None:
        self._study, self.store = kit.config.study, JobStore(kit)
        self._site_locks = {site: threading.Lock() for site in kit.config.sites}

    def handle_request(self, site: str, request: Request, chunk: bytes) -> tuple[Response, bytes]:
        """Return the response and its payload. `site` must come from the peer's certificate."""
        with self._site_locks[site]:
            self.store.record_heartbeat(site)
            journal = self.store.read_journal()
            task = journal.call if journal.posted else None
            try:
                if task and site not in task.absent and isinstance(request, DownloadRequest):
                    return self._read_chunk(task, request)
                if task and site not in task.absent and isinstance(request, UploadRequest):
                    return self._write_chunk(site, task, request, chunk, journal.largest), b""
            except FileNotFoundError:  # the scheduler has just replaced the task
                return Response(study=self._study), b""
            delivered = task is not None and self.store.get_update_path(site, task).exists()
            return Response(study=self._study, call=task, delivered=delivered), b""

    def _read_chunk(self, task: RoundTask, request: DownloadRequest) -> tuple[Response, bytes]:
        if request.checksum not in (task.state, task.model):
            return Response(study=self._study), b""
        path = self.store.get_published_path(request.checksum)
        with path.open("rb") as file:
            file.seek(request.offset)
            return Response(study=self._study, size=path.stat().st_size), file.read(CHUNK_BYTES)

    def _write_chunk(
        self, site: str, task: RoundTask, request: UploadRequest, chunk: bytes, max_bytes: int
    ) -> Response:
        path = self.store.get_update_path(site, task)
        if request.call != task.key:
            return Response(study=self._study)
        if path.exists():  # the response to the last chunk was lost
            return Response(study=self._study, size=request.size)
        if request.size > max_bytes or request.offset + len(chunk) > request.size:
            return Response(study=self._study, too_large=True)
        partial_path = _prepare_partial_path(path, request.checksum)
        with partial_path.open("ab") as file:
            if file.tell() == request.offset:  # otherwise the response gives the site the offset to resume from
                file.write(chunk)
            received_bytes = file.tell()
        if received_bytes == request.size:
            partial_path.replace(path)
            logger.info("%s has delivered %s for %s.", site, decimal(received_bytes), task)
        return Response(study=self._study, size=received_bytes)


def _prepare_partial_path(path: Path, checksum: str) -> Path:
    """Return where an incomplete upload is stored, and delete the site's other incomplete uploads."""
    partial_path = path.with_name(f"{path.name}.{checksum}")
    if not partial_path.exists():
        for abandoned in path.parent.glob(f"{path.name}.*"):
            abandoned.unlink()
    return partial_path


@contextmanager
def start_server(kit: Kit, bind: str | None = None, port: int | None = None) -> Iterator[None]:
    """Serve for the duration of the block.

    Args:
        kit: The coordinator's kit.
        bind: The local address. By default loopback if the kit's host is loopback, otherwise every interface.
        port: The local port; by default the kit's.
    """
    handler, connected_sites, port = RequestHandler(kit), set(), port or kit.config.port
    directory = handler.store.directory
    handler.store.read_journal()  # report a damaged journal now, to the operator
    kit_host = "127.0.0.1" if kit.config.host.casefold() == "localhost" else kit.config.host
    host = bind or (kit_host if re.fullmatch(r"127(\.\d+){3}", kit_host) else "0.0.0.0")

    def handle_message(site: str, message: str, payload: bytes) -> tuple[str, bytes]:
        if site not in connected_sites:
            connected_sites.add(site)
            logger.info("%s has connected.", site)
        try:
            response, payload = handler.handle_request(site, _REQUEST_ADAPTER.validate_json(message), payload)
        except OSError as error:
            logger.warning("%s cannot be used: %s. Check the disk; %s will try again.", directory, error.strerror, site)
            raise
        return response.model_dump_json(), payload

    with hold_command_lock("serve", directory), listen(kit, host, port, handle_message):
        logger.info("Listening at %s:%d for %d sites.", host, port, len(kit.config.sites))
        yield
