"""Downloading an encoder from the Hugging Face Hub. A marker file per name lets later runs work offline."""

from collections.abc import Sequence
from pathlib import Path

from wardround.encoders.offline_bundle import BUNDLE_VARIABLE, get_bundle_directory
from wardround.errors import EncoderError, summarize_error
from wardround.storage import create_private_directory, get_cache_directory, write_text
from wardround.study import compute_json_digest


def get_snapshot(name: str, patterns: Sequence[str], *, require_manifest: bool = True, tag: str = "") -> Path:
    """Return a complete local snapshot of a hub repository. Evicted files are downloaded again, at the same commit.

    Args:
        name: `repository` or `repository@revision`.
        patterns: Glob patterns of the files to download.
        require_manifest: Whether to complete a download by wardround 0.1, which fetched fewer files and listed none.
        tag: Distinguishes the markers of one repository's downloads with different `patterns`.

    Returns:
        The snapshot directory, whose name is the commit hash.
    """
    repository, _, revision = name.partition("@")
    directory, manifest = _read_marker(name + tag)
    if directory and (manifest or not require_manifest) and _is_complete(directory, manifest):
        return directory
    if root := get_bundle_directory():
        raise EncoderError(
            f"The encoder {name!r} is not in {root}, and nothing is downloaded while {BUNDLE_VARIABLE} is set. "
            "On a connected machine, run `wardround prepare` with --study, --encoder or --reports."
        )

    from huggingface_hub import snapshot_download

    revision = directory.name if directory else revision
    try:
        snapshot = snapshot_download(
            repository, revision=revision or None, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
        directory = Path(str(snapshot))
        for file_name in manifest:  # offline, the hub client may return a partial snapshot
            (directory / file_name).stat()
    except Exception as error:  # the hub client raises many unrelated types
        raise EncoderError(
            f"The encoder {name!r} is not a local directory and could not be downloaded ({summarize_error(error)}). "
            "Check the name and the connection. For a gated or private model, request access on its hub page and set "
            "HF_TOKEN to your access token. For a machine without internet, see `wardround prepare`."
        ) from error
    file_names = sorted({path.name for pattern in patterns for path in directory.glob(pattern)})
    for alias in {name, f"{repository}@{directory.name}"}:
        write_text(_get_marker_path(alias + tag), "\n".join([str(directory), *file_names]))
    return directory


def _get_marker_path(name: str) -> Path:
    return create_private_directory(get_cache_directory() / "encoders") / compute_json_digest(name)


def _read_marker(name: str) -> tuple[Path | None, list[str]]:
    """Return the snapshot directory and its file names, or (None, []) if the marker is absent or damaged."""
    path = _get_marker_path(name)
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    directory, *manifest = text.split("\n")
    return (Path(directory), manifest) if Path(directory).parent.name == "snapshots" else (None, [])


def _is_complete(directory: Path, manifest: Sequence[str]) -> bool:
    """A snapshot holds links to blobs, and cache eviction may remove either."""
    if not manifest:
        manifest = ["config.json", *(path.name for path in directory.glob("*"))]
        if not any(directory.glob("model*.safetensors")):
            return False
    return all((directory / file_name).is_file() for file_name in manifest)


def get_public_name(name: str) -> str:
    """Return a hub name unchanged, or an absolute path's last component, since a path may identify a site or user."""
    return Path(name).name if Path(name).is_absolute() else name
