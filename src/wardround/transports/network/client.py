"""A site's client for the coordinator's server. It reconnects indefinitely, and resumes interrupted transfers."""

import ssl
import time
from collections.abc import Iterator

from pydantic import ValidationError

from wardround.errors import ProtocolError, format_list
from wardround.log import get_logger
from wardround.serialization import TensorFile, check_size
from wardround.study import format_fingerprint
from wardround.transports.network.cells import Connection
from wardround.transports.network.certificates import check_credentials
from wardround.transports.network.kits import Kit
from wardround.transports.network.messages import (
    CHUNK_BYTES,
    DownloadRequest,
    PollRequest,
    Request,
    Response,
    RoundTask,
    UploadRequest,
)

logger = get_logger(__name__)

POLL_TIMEOUT_SECONDS = 30.0
CHUNK_TIMEOUT_SECONDS = 120.0  # enough at 0.25 Mbit/s
MAX_BACKOFF_SECONDS = 2.0


class TaskSupersededError(Exception):
    """The coordinator has replaced the task that a download or upload belongs to."""


def iter_backoff() -> Iterator[None]:
    """Yield immediately, then sleep for a tenth of the elapsed time between yields, up to `MAX_BACKOFF_SECONDS`."""
    start_time = time.monotonic()
    while True:
        yield
        time.sleep(min(MAX_BACKOFF_SECONDS, 0.02 + (time.monotonic() - start_time) / 10))


class CoordinatorClient:
    """Sends the requests of the site that holds `kit`."""

    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._connection: Connection | None = None
        self._last_error: str | None = ""  # the last one logged; None while connected

    def wait_for_task(self) -> RoundTask:
        """Wait for a task for which this site has uploaded no update."""
        responses = (self._send_request(PollRequest())[0] for _ in iter_backoff())
        return next(response.call for response in responses if response.call and not response.delivered)

    def download_file(self, checksum: str, kind: str) -> TensorFile:
        """Download the file of the current task that has this `checksum` and `kind`."""
        source, chunks, offset = f"The coordinator's {kind}", [], 0
        while True:
            response, chunk = self._send_request(DownloadRequest(checksum=checksum, offset=offset))
            if response.size is None:
                raise TaskSupersededError
            check_size(response.size, source)
            chunks.append(chunk)
            offset += len(chunk)
            if offset >= response.size or not chunk:
                break
        content = b"".join(chunks)
        chunks.clear()
        file = TensorFile.from_bytes(content, kind, source)
        if file.checksum != checksum:
            raise ProtocolError(f"{source} does not have the checksum that the task names. Tell the coordinator.")
        return file

    def upload_update(self, task: RoundTask, update: TensorFile) -> None:
        """Upload `update` for `task`, and return once the server has all of it."""
        content, offset = memoryview(update.to_bytes()), 0
        while offset < len(content):
            request = UploadRequest(call=task.key, checksum=update.checksum, offset=offset, size=len(content))
            response, _ = self._send_request(request, content[offset : offset + CHUNK_BYTES])
            if response.too_large:
                raise ProtocolError(
                    f"The update ({len(content):,} bytes) is larger than the coordinator expects. Everyone in a study "
                    "must install the same release of wardround."
                )
            if response.size is None:
                raise TaskSupersededError
            offset = response.size

    def close(self) -> None:
        """Close the connection. The next request opens a new one."""
        if self._connection:
            self._connection.close()
            self._connection = None

    def _send_request(self, request: Request, chunk: bytes | memoryview = b"") -> tuple[Response, bytes]:
        timeout = POLL_TIMEOUT_SECONDS if isinstance(request, PollRequest) else CHUNK_TIMEOUT_SECONDS
        attempts = (self._try_request(request.model_dump_json(), chunk, timeout) for _ in iter_backoff())
        message, payload = next(filter(None, attempts))
        try:
            response = Response.model_validate_json(message)
        except ValidationError as error:
            fields = format_list(".".join(map(str, detail["loc"]))[:50] or "(root)" for detail in error.errors())
            raise ProtocolError(
                f"Invalid coordinator response: unknown or invalid field {fields}. Everyone in a study must install "
                "the same release of wardround."
            ) from None
        if response.study != self._kit.config.study:
            raise ProtocolError(
                f"The coordinator runs the study {format_fingerprint(response.study)}, and this site approved "
                f"{format_fingerprint(self._kit.config.study)}, so it is refused. Ask the coordinator what has changed."
            )
        return response, payload

    def _try_request(self, message: str, chunk: bytes | memoryview, timeout: float) -> tuple[str, bytes] | None:
        address = self._kit.config.address
        try:
            self._connection = self._connection or Connection(self._kit)
            response = self._connection.send_request(message, chunk, timeout)
        except ssl.SSLCertVerificationError:
            check_credentials(self._kit.directory, self._kit.config.identity)  # all kits expire together
            raise ProtocolError(
                f"The server at {address} and the kit {self._kit.directory} were not provisioned together, so each "
                "refuses the other. Ask the coordinator for the newest kit. If this is the newest, a proxy is "
                "intercepting TLS: have IT exempt that address."
            ) from None
        except OSError as error:
            self.close()
            if (reason := str(error.strerror or error)) != self._last_error:
                logger.info("Waiting for the coordinator at %s: %s.", address, reason)
            self._last_error = reason
            return None
        if self._last_error is not None:
            logger.info("Connected to the coordinator at %s.", address)
        self._last_error = None
        return response
