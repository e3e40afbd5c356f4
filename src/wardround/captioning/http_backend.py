"""Reports from an OpenAI-compatible server, such as vLLM, Ollama, llama.cpp or `transformers serve`."""

import base64
import io
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

from PIL import Image
from pydantic import BaseModel, Field, ValidationError
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError, ReadTimeoutError

from wardround.captioning.prompts import strip_reasoning
from wardround.captioning.server_config import KEY_VARIABLE, TIMEOUT_VARIABLE, ServerConfig
from wardround.data.images import load_image
from wardround.data.records import ImageSource
from wardround.errors import EncoderError
from wardround.http_client import MAX_ATTEMPTS, TRANSIENT_STATUSES, create_pool, create_retry
from wardround.log import get_logger
from wardround.study import ReportSpec

logger = get_logger(__name__)

MAX_CONCURRENT_REQUESTS = 4
MAX_RESPONSE_BYTES = 2**20
REFUSAL_TEXT = "Sorry, I cannot answer."  # cached in place of a refusal that the server flags


class _ContentPart(BaseModel):
    type: str
    text: str = ""


class _Message(BaseModel):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


def request_reports(sources: Sequence[ImageSource], spec: ReportSpec, server: ServerConfig) -> Iterator[dict[int, str]]:
    """Request one report for each image. No image is sent after a failure, or after the generator is closed.

    Args:
        sources: At least one image.
        spec: The model, the prompt and the limits.
        server: The site's own server.

    Yields:
        Replies by index in `sources`, as they arrive. Those in flight at a failure are yielded before it is raised.
    """
    client = _ChatClient(spec, server)
    unsent = enumerate(sources)
    in_flight: dict[Future[str], int] = {}
    failure: BaseException | None = None
    with client.pool, ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
        try:
            # The first image is sent alone, so that a wrong key, model or limit costs one image.
            concurrency = 1
            while True:
                for index, source in islice(unsent, 0 if failure else concurrency - len(in_flight)):
                    in_flight[executor.submit(client.request_report, source)] = index
                if not in_flight:
                    break
                for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                    index = in_flight.pop(future)
                    if error := future.exception():
                        failure = failure or error
                        client.cancel_event.set()
                    else:
                        yield {index: future.result()}
                concurrency = MAX_CONCURRENT_REQUESTS
        finally:
            client.cancel_event.set()
    if failure:
        raise failure
    if client.truncated_count:
        logger.warning(
            f"{client.truncated_count:,} of {len(sources):,} reports were truncated at max_tokens = {spec.max_tokens}."
        )


class _ChatClient:
    """A chat completions client that is safe to share among threads."""

    def __init__(self, spec: ReportSpec, server: ServerConfig) -> None:
        self.spec, self.server = spec, server
        self.cancel_event = threading.Event()
        self.truncated_count = 0
        headers = {"Authorization": f"Bearer {server.key}"} if server.key else {}
        # A proxy would receive the images without the site's consent.
        self.pool = create_pool(
            server.url, use_proxy=False, headers=headers, maxsize=MAX_CONCURRENT_REQUESTS, timeout=server.timeout
        )
        self._parameters: dict[str, int] = {"max_tokens": spec.max_tokens, "temperature": 0}
        self._lock = threading.Lock()

    def request_report(self, source: ImageSource) -> str:
        """Return the model's answer for one image, "" if it wrote nothing, or `REFUSAL_TEXT`."""
        # Only pixels are sent: the file itself may carry the patient's name.
        png = io.BytesIO()
        Image.fromarray(load_image(source, self.spec.size)).save(png, "PNG")
        image = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": self.spec.prompt}]
        payload = {"model": self.spec.model, "messages": [{"role": "user", "content": content}], "stream": False}
        while True:
            parameters = self._parameters
            status, body = self._post_json(payload | parameters)
            if 200 <= status < 300:
                return self._parse_report(body)
            if status not in (400, 422) or not self._replace_rejected_parameter(parameters, body):
                raise self._create_status_error(status, body)

    def _post_json(self, payload: dict[str, Any]) -> tuple[int, bytes]:
        """Return the response's status and body, after any retries."""
        url, retry = self.server.endpoint, create_retry(self.cancel_event)
        try:
            while True:
                response = self.pool.request(
                    "POST", url, json=payload, retries=retry, redirect=False, preload_content=False
                )
                # The body is streamed to bound its size, so urllib3 does not retry a failure to read it.
                try:
                    with response:
                        return response.status, response.read(MAX_RESPONSE_BYTES)
                except (ProtocolError, ReadTimeoutError) as error:
                    retry = (response.retries or retry).increment("POST", url, error=error)
                    retry.sleep()
        except HTTPError as error:
            reason = error.reason if isinstance(error, MaxRetryError) else error
            if isinstance(reason, ReadTimeoutError):
                problem = f"did not answer in {self.server.timeout:g} s. If it is slow, raise {TIMEOUT_VARIABLE}."
            else:
                detail = self._redact_key(str(reason and (reason.__cause__ or reason)))
                problem = f"cannot be reached ({detail!r}). Start it, or check its address."
            raise self._create_error(problem) from None

    def _replace_rejected_parameter(self, parameters: dict[str, int], body: bytes) -> bool:
        """Adapt later requests to an error that names one of `parameters`. Return whether there was one to adapt.

        OpenAI's reasoning models reject `max_tokens` and `temperature`. Other servers ignore `max_completion_tokens`,
        so it cannot be the first choice.
        """
        replacement = dict(parameters)
        if "max_tokens" in parameters and b"max_completion_tokens" in body:
            replacement["max_completion_tokens"] = replacement.pop("max_tokens")
        elif "temperature" in parameters and b"temperature" in body and b"support" in body:
            del replacement["temperature"]
            logger.warning(
                f"{self.spec.model!r} rejects temperature = 0, so its reports are sampled and not reproducible."
            )
        else:
            return False
        self._parameters = replacement
        return True

    def _parse_report(self, body: bytes) -> str:
        try:
            choice = _Completion.model_validate_json(body).choices[0]
        except ValidationError:
            raise self._create_error("sent something other than a chat completion. Check its address.") from None
        message = choice.message
        if message.refusal or choice.finish_reason == "content_filter":
            return REFUSAL_TEXT
        if choice.finish_reason in ("error", "abort"):
            raise self._create_error(f"stopped with finish_reason = {choice.finish_reason!r}. Check its log.")
        parts = message.content or ""
        text = parts if isinstance(parts, str) else "".join(part.text for part in parts if part.type == "text")
        answer = strip_reasoning(text)
        is_truncated = choice.finish_reason == "length"
        has_reasoning = answer != text or message.reasoning or message.reasoning_content
        if (is_truncated or has_reasoning) and not any(map(str.isalnum, answer)):
            raise self._create_error(
                f"returned no answer from {self.spec.model!r} within max_tokens = {self.spec.max_tokens} "
                f"(finish_reason = {choice.finish_reason!r}). A model's reasoning counts towards that limit. Raise "
                "--max-tokens, or `max_tokens` under [text.reports] in the study, or turn reasoning off on the server."
            )
        with self._lock:
            self.truncated_count += is_truncated
        # Local servers take any placeholder as a key, and a word such as "none" must survive in a report.
        return self._redact_key(answer, min_key_length=8)

    def _create_status_error(self, status: int, body: bytes) -> EncoderError:
        if status in (401, 403):  # the body is omitted, since some servers quote a part of the key
            return self._create_error(f"refused access (HTTP {status}). Put a valid API key in {KEY_VARIABLE}.")
        if status < 400:
            return self._create_error(
                "redirects elsewhere, and images never follow a redirect. Give its final address."
            )
        detail = " ".join(self._redact_key(body.decode(errors="replace")).split())[:300]
        if status == 429:
            problem = f"limits the rate ({detail!r}). Try again later."
        else:
            problem = (
                f"answered HTTP {status} ({detail!r}). Check that it serves {self.spec.model!r}, and that this model "
                "takes images."
            )
        return self._create_error(problem + f" This was tried {MAX_ATTEMPTS} times." * (status in TRANSIENT_STATUSES))

    def _create_error(self, problem: str) -> EncoderError:
        return EncoderError(f"The report server at {self.server.url} {problem}")

    def _redact_key(self, text: str, min_key_length: int = 1) -> str:
        return text.replace(self.server.key, "[key]") if len(self.server.key) >= min_key_length else text
