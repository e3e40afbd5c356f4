"""Locating an encoder's files, and verifying them against the digest that a study pins. Imports no torch."""

from functools import lru_cache
from pathlib import Path

from wardround.data.digests import get_file_version
from wardround.data.images import compute_content_digest
from wardround.encoders.builtin import BUILTIN_ENCODER, get_builtin_directory
from wardround.encoders.cache import get_or_compute
from wardround.encoders.hub import get_snapshot
from wardround.encoders.offline_bundle import find_bundled_encoder
from wardround.errors import EncoderError
from wardround.study import EncoderSpec, Study, compute_json_digest

# Every file that can change a feature. Pickled weights are excluded: loading them could run code.
FILE_PATTERNS = (
    "config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.*",
    "merges.txt",
    "*.model",
)
# Only image encoders of `feature_version` 2 read this file, so only their digest covers it.
PROCESSOR_FILE = "processor_config.json"
ALL_FILE_PATTERNS = (*FILE_PATTERNS, PROCESSOR_FILE)

DEFAULT_IMAGE_WEIGHTS = "f52f389ee996d6b5340790ee91047ea2c30ac361fbd242e7b4d05d49ea2bfa5f"
DEFAULT_TEXT_WEIGHTS = "165af7472c9075cc1184c6a9720b79baf6da0082afa5d0de1d58da3b2c9a6a3a"


def get_encoder_directory(spec: EncoderSpec) -> Path:
    """Return the directory of the encoder's files. A hub name comes from the offline bundle or is downloaded once."""
    directory = get_builtin_directory() if spec.encoder == BUILTIN_ENCODER else Path(spec.encoder).expanduser()
    if not directory.is_dir():
        directory = _find_bundled_directory(spec) or _get_snapshot(spec)
    if not (directory / "config.json").is_file() or not any(directory.glob("model*.safetensors")):
        raise EncoderError(
            f"The encoder {spec.encoder!r} needs config.json and model.safetensors; pickled weights are never read. "
            "Choose another encoder, or write this one to a directory with transformers' `save_pretrained`."
        )
    return directory


def list_encoder_files(spec: EncoderSpec) -> set[Path]:
    """Return the encoder's files that can affect a feature."""
    return _list_files(get_encoder_directory(spec), ALL_FILE_PATTERNS)


def compute_weights_digest(spec: EncoderSpec) -> str:
    """Return the SHA-256 of the encoder's local files. Raises `EncoderError` if `spec.weights` pins another."""
    patterns = ALL_FILE_PATTERNS if spec.uses_processor_file else FILE_PATTERNS
    digest = _compute_directory_digest(get_encoder_directory(spec), patterns)
    if spec.weights is not None and spec.weights != digest:
        raise EncoderError(
            f"The encoder {spec.encoder!r} here has other weights ({digest[:12]}) than the study pins "
            f"({spec.weights[:12]}), so its features would not match. Get the encoder's directory from the study's "
            "author. If you meant to change the encoder, delete the study's `weights` line."
        )
    return digest


def pin_commit(spec: EncoderSpec) -> EncoderSpec:
    """Return `spec` with a hub name replaced by `name@commit`. A directory or a bundled encoder is unchanged."""
    is_local = spec.encoder == BUILTIN_ENCODER or Path(spec.encoder).expanduser().is_dir()
    if is_local or find_bundled_encoder(spec.encoder, spec.weights):
        return spec
    return spec.model_copy(update={"encoder": f"{spec.encoder.partition('@')[0]}@{_get_snapshot(spec).name}"})


def pin_encoder_weights(study: Study) -> Study:
    """Return `study` with each encoder's `weights` set to the digest of its local files."""
    for name, spec in study.encoders.items():
        study = study.replace(**{name: spec.model_copy(update={"weights": compute_weights_digest(spec)})})
    return study


def override_encoder_paths(study: Study, image_encoder: str | None, text_encoder: str | None) -> Study:
    """Return `study` with its encoders at other hub names or directories. None keeps one, and `weights` stay pinned."""
    overrides = {"image": image_encoder, "text": text_encoder}
    for name, spec in study.encoders.items():
        if override := overrides[name]:
            location = str(Path(override).resolve() if Path(override).is_dir() else override)
            study = study.replace(**{name: spec.model_copy(update={"encoder": location})})
    return study


def _list_files(directory: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {path for pattern in patterns for path in directory.glob(pattern)}


def _compute_directory_digest(directory: Path, patterns: tuple[str, ...]) -> str:
    return compute_json_digest({path.name: _compute_file_digest(path) for path in _list_files(directory, patterns)})


def _compute_file_digest(path: Path) -> str:
    """Hashing the weights takes longer than a short command, so the digest is cached for each version of a file."""
    version = get_file_version(path)
    return _get_cached_digest(path.resolve(), version) if version else compute_content_digest(path).hex()


@lru_cache(maxsize=256)
def _get_cached_digest(path: Path, version: tuple[int, ...]) -> str:
    return get_or_compute("file-digests", [str(path), version], lambda: compute_content_digest(path).hex())


def _find_bundled_directory(spec: EncoderSpec) -> Path | None:
    if not (match := find_bundled_encoder(spec.encoder, spec.weights)):
        return None
    directory, weights = match
    if all(weights != _compute_directory_digest(directory, names) for names in (FILE_PATTERNS, ALL_FILE_PATTERNS)):
        raise EncoderError(
            f"The files in {directory} are not those that were packed. Copy the output of `wardround prepare` again."
        )
    return directory


def _get_snapshot(spec: EncoderSpec) -> Path:
    if spec.feature_version == 1:
        # Without a manifest, only the pinned digest shows that a file was evicted.
        directory = get_snapshot(spec.encoder, ALL_FILE_PATTERNS, require_manifest=False)
        if spec.weights is None or spec.weights == _compute_directory_digest(directory, FILE_PATTERNS):
            return directory
    return get_snapshot(spec.encoder, ALL_FILE_PATTERNS)
