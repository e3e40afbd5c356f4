"""Generating one report per image, through a cache. A model is loaded or a server called only on a cache miss."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from wardround.captioning.configuration import compute_model_digest
from wardround.captioning.prompts import is_refusal, strip_reasoning
from wardround.captioning.server_config import SERVER_VARIABLE, ServerConfig
from wardround.data.images import compute_content_digest
from wardround.data.records import ImageSource
from wardround.data.values import normalize_text, to_object_array
from wardround.encoders.cache import PREPROCESSING_VERSION, KeyValueCache, get_requested_precision
from wardround.encoders.hub import get_public_name
from wardround.errors import ConfigurationError, EncoderError, WardroundError
from wardround.log import get_logger
from wardround.progress import track_progress
from wardround.study import ReportSpec, compute_json_digest

logger = get_logger(__name__)

# Increment this whenever a change in how an image and a prompt reach the model changes its reply.
GENERATION_VERSION = 1
CACHE_TABLE, CACHE_COLUMN = "reports", "reply"  # stored
SERVED_TAG, UNBATCHED_TAG = "served", "alone"  # stored: hashed into the name of the cache file

MIN_REPLIES_FOR_FAILURE = 5  # fewer replies may all be refusals by chance
MAX_REQUESTS_WITHOUT_REPORT = 8  # a server that has given no report after this many replies gets no more images


@dataclass(frozen=True)
class GeneratedReports:
    """`texts` is (images,), with "" for a refusal or an empty reply. `refused` and `empty` count those."""

    texts: np.ndarray
    refused: int
    empty: int


def generate_reports(
    images: Sequence[ImageSource], spec: ReportSpec, server: ServerConfig | None = None, *, unbatched: bool = False
) -> GeneratedReports:
    """Generate a report for each image, or read it from the cache.

    Args:
        images: Image files or arrays.
        spec: The model, the prompt and the limits.
        server: The server of a served model. By default, the one that the environment names.
        unbatched: Whether a local model takes one image at a time, so that no report depends on another image.

    Returns:
        The reports in the order of `images`.
    """
    keys = [compute_content_digest(image) for image in images]
    replies = _get_replies(dict(zip(keys, images, strict=True)), spec, server, unbatched)
    texts = [normalize_text(strip_reasoning(replies[key])) for key in keys]
    is_refused, is_empty = list(map(is_refusal, texts)), list(map(_is_empty, texts))
    reports = GeneratedReports(to_object_array(texts), sum(is_refused), sum(is_empty))
    reports.texts[np.logical_or(is_refused, is_empty)] = ""
    if reports.refused or reports.empty:
        logger.warning(
            f"Of {len(texts):,} images, {get_model_name(spec)} refused {reports.refused:,} and wrote nothing for "
            f"{reports.empty:,}. Their reports are empty. A prompt that asks only for a description is refused less."
        )
    return reports


def get_model_name(spec: ReportSpec) -> str:
    """Return the model's name without any local path."""
    return get_public_name(spec.model)


def _open_cache(spec: ReportSpec, unbatched: bool) -> KeyValueCache:
    if spec.served:
        model_key = [SERVED_TAG, spec.model]
    else:
        model_key = [compute_model_digest(spec), get_requested_precision(), *[UNBATCHED_TAG] * unbatched]
    key = [GENERATION_VERSION, PREPROCESSING_VERSION, [model_key, spec.prompt, spec.max_tokens, spec.size]]
    return KeyValueCache(CACHE_TABLE, compute_json_digest(key)[:32], CACHE_COLUMN)


def _get_replies(
    images: dict[bytes, ImageSource], spec: ReportSpec, server: ServerConfig | None, unbatched: bool
) -> dict[bytes, str]:
    """Return the raw reply for each key. Replies, refusals included, are committed to the cache as they arrive."""
    with closing(_open_cache(spec, unbatched)) as cache:
        replies = {key: data.decode(errors="replace") for key in images if (data := cache.get(key)) is not None}
        if not (missing_keys := [key for key in images if key not in replies]):
            return replies
        if spec.served:
            missing_keys.sort()  # by digest, so the first replies are a random sample even of a table sorted by label
        has_report = any(map(_is_report, replies.values()))
        batches = _iter_new_replies([images[key] for key in missing_keys], spec, server, unbatched)
        logger.warning(
            f"{get_model_name(spec)} is writing {len(missing_keys):,} reports. "
            "Generated text can be wrong, however fluent."
        )
        try:
            with track_progress("Writing reports", len(missing_keys)) as advance:
                for batch in batches:
                    new_replies = {missing_keys[index]: reply for index, reply in batch.items()}
                    cache.put((key, reply.encode()) for key, reply in new_replies.items())
                    replies |= new_replies
                    advance(len(new_replies))
                    has_report = has_report or any(map(_is_report, new_replies.values()))
                    if spec.served and not has_report and len(replies) >= MAX_REQUESTS_WITHOUT_REPORT:
                        break
        except WardroundError as error:
            if replies:
                hint = f"The {len(replies):,} reports so far are cached; run the same command again to resume."
                error.args = (f"{error} {hint}",)
            raise
        # A model that does not receive the images gives no usable reply. Cached, those replies would outlast the fix.
        if len(replies) >= MIN_REPLIES_FOR_FAILURE and not has_report:
            cache.delete(replies)
            raise EncoderError(
                f"{get_model_name(spec)} refused or wrote nothing for all {len(replies):,} images. Check that the "
                "model and its server take images, or try a prompt that asks only for a description. A model that "
                f"reasons before it answers needs more than max_tokens = {spec.max_tokens}."
            )
    return replies


def _is_report(reply: str) -> bool:
    answer = strip_reasoning(reply)
    return not (_is_empty(answer) or is_refusal(answer))


def _is_empty(reply: str) -> bool:
    return not any(map(str.isalnum, reply))


def _iter_new_replies(
    images: list[ImageSource], spec: ReportSpec, server: ServerConfig | None, unbatched: bool
) -> Iterator[dict[int, str]]:
    if not spec.served:
        from wardround.captioning.local_backend import iter_local_replies

        return iter_local_replies(images, spec, unbatched)

    from wardround.captioning.http_backend import request_reports

    if not (server := server or ServerConfig.resolve()):
        raise ConfigurationError(
            f"The model {spec.model!r} runs on each site's own server (`served = true`). Give its address in "
            f"{SERVER_VARIABLE}, such as http://localhost:8000/v1."
        )
    if not server.is_loopback:
        logger.warning(f"Images are sent to {server.host}{'' if server.url.startswith('https') else ', unencrypted'}.")
    return request_reports(images, spec, server)
