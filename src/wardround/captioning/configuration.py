"""Building a `ReportSpec`, and locating and verifying its model's files. Imports no torch."""

import hashlib
import os
from pathlib import Path

from wardround.captioning.prompts import DEFAULT_PROMPT, PROMPTS
from wardround.captioning.server_config import SERVER_VARIABLE
from wardround.encoders.hub import get_snapshot
from wardround.encoders.offline_bundle import find_bundled_encoder
from wardround.encoders.weights import FILE_PATTERNS, compute_weights_digest, get_encoder_directory
from wardround.errors import ConfigurationError, EncoderError, PrivacyError, format_list
from wardround.study import (
    DEFAULT_REPORT_MODEL,
    EncoderSpec,
    Privacy,
    ReportSpec,
    compute_json_digest,
    is_bare_name,
    validate_config,
)

MODEL_DIRECTORY_VARIABLE = "WARDROUND_REPORT_MODEL"
SMALL_IMAGE_REPORT_SIZE = 256
# The files that a report depends on, in addition to `FILE_PATTERNS`.
CHAT_FILES = (
    "chat_template.json",
    "chat_template.jinja",
    "processor_config.json",
    "generation_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
)
CHAT_MARKER_TAG = " chat"  # stored: hashed into the name of the download marker


def build_report_spec(
    model: str | None, prompt: str | None, *, tiny: bool, served: bool, **limits: int | None
) -> ReportSpec:
    """Build the spec of a data set's generated reports.

    Args:
        model: A hub name, a directory or a served model's name. None selects the default local model.
        prompt: A key of `PROMPTS` or the prompt's text. None selects `DEFAULT_PROMPT`.
        tiny: Whether the images are small, in which case `size` defaults to `SMALL_IMAGE_REPORT_SIZE`.
        served: Whether the model runs on a server.
        **limits: `max_tokens` and `size`. None keeps the default.

    Returns:
        The spec. A local model's files are pinned.
    """
    if served and not model:
        raise ConfigurationError("The report server has no default model. Specify which model it should run.")
    prompt = DEFAULT_PROMPT if prompt is None else prompt
    if is_bare_name(prompt) and prompt not in PROMPTS:
        raise ConfigurationError(
            f"There is no prompt {prompt!r}. Write a sentence, or choose from {format_list(PROMPTS, 50)}."
        )
    model = model or DEFAULT_REPORT_MODEL
    fields = {
        "model": str(Path(model).resolve()) if Path(model).is_dir() and not served else model,
        "prompt": PROMPTS.get(prompt, prompt),
        "served": served,
        **({"size": SMALL_IMAGE_REPORT_SIZE} if tiny else {}),
        **{name: limit for name, limit in limits.items() if limit is not None},
    }
    spec = validate_config(ReportSpec, fields, "The report configuration")
    return spec if served else spec.model_copy(update={"weights": compute_model_digest(spec)})


def check_report_privacy(reports: ReportSpec | None, privacy: Privacy) -> None:
    """Raise `PrivacyError` if `reports` come from a server and `privacy.level` is `private`."""
    if reports and reports.served and privacy.level == "private":
        raise PrivacyError(
            f"The reports of {reports.model!r} come from a server (`served = true`), which the level `private` does "
            "not allow: a server may batch requests, so one patient's image can change another's report, and ε would "
            f"not hold. Create a new study with `wardround init`: either with {SERVER_VARIABLE} unset, so that "
            "--reports runs a local model on one image at a time, or with --privacy masked."
        )


def get_model_directory(spec: ReportSpec) -> Path:
    """Return the directory of the model's files. If `spec` pins them, `MODEL_DIRECTORY_VARIABLE` overrides it."""
    name = (spec.weights and os.environ.get(MODEL_DIRECTORY_VARIABLE)) or spec.model
    directory = get_encoder_directory(EncoderSpec(encoder=name))
    if not Path(name).expanduser().is_dir() and not find_bundled_encoder(name):
        commit_name = f"{name.partition('@')[0]}@{directory.name}"  # a snapshot directory is named after its commit
        get_snapshot(commit_name, (*FILE_PATTERNS, *CHAT_FILES), tag=CHAT_MARKER_TAG)
    if not any((directory / file).is_file() for file in ("preprocessor_config.json", "processor_config.json")):
        raise create_unsupported_model_error(spec)
    return directory


def compute_model_digest(spec: ReportSpec) -> str:
    """Return the SHA-256 of the model's local files. Raises `EncoderError` if `spec.weights` pins another."""
    directory = get_model_directory(spec)
    chat_paths = [path for name in CHAT_FILES if (path := directory / name).is_file()]
    chat_digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in chat_paths}
    digest = compute_json_digest([compute_weights_digest(EncoderSpec(encoder=str(directory))), chat_digests])
    if spec.weights is not None and spec.weights != digest:
        raise EncoderError(
            f"The model {spec.model!r} has other files than the study pins (digest {digest[:12]}, expected "
            f"{spec.weights[:12]}), so its reports would differ. Get its directory from the study's author, and set "
            f"{MODEL_DIRECTORY_VARIABLE} to it."
        )
    return digest


def create_unsupported_model_error(spec: ReportSpec) -> EncoderError:
    """Return the error for a model that is not an image-text-to-text model."""
    return EncoderError(f"The model {spec.model!r} does not generate text from images. Name a vision-language model.")
