"""The directory of encoders that `wardround prepare` writes for a machine without internet access."""

import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from wardround.errors import ConfigurationError, FileFormatError
from wardround.storage import ENCODER_INDEX_FILE, read_bytes
from wardround.study import FrozenConfig, check_format, validate_config

BUNDLE_VARIABLE = "WARDROUND_ENCODERS"


class BundleEntry(FrozenConfig):
    """An encoder's subdirectory, and the digest of its files when they were bundled. The field names are stored."""

    folder: str
    weights: str


class BundleIndex(FrozenConfig):
    """The content of `ENCODER_INDEX_FILE`: the entries by encoder name."""

    format: Literal[1] = 1
    encoders: dict[str, BundleEntry]


def get_bundle_directory() -> Path | None:
    """Return the directory that `BUNDLE_VARIABLE` names, or None if it is not set."""
    return Path(value).expanduser() if (value := os.environ.get(BUNDLE_VARIABLE)) else None


def find_bundled_encoder(name: str, weights: str | None = None) -> tuple[Path, str] | None:
    """Return the directory and digest of the bundled encoder with these `weights`, else of this `name`, else None."""
    if (root := get_bundle_directory()) is None:
        return None
    entries = _read_index(root).encoders
    # A study names its encoder as `name@commit`. The commit may be ignored where `weights` identifies the files.
    entries_by_name = {key.partition("@")[0]: entry for key, entry in entries.items()} | entries
    name_match = entries_by_name.get(name) or (entries_by_name.get(name.partition("@")[0]) if weights else None)
    entry = next((entry for entry in entries.values() if entry.weights == weights), name_match)
    return (root / entry.folder, entry.weights) if entry else None


def add_to_bundle(root: Path, name: str, weights: str, files: Iterable[Path]) -> BundleEntry:
    """Copy an encoder's `files`, following symbolic links, to a subdirectory of `root`, and return its entry."""
    directory = root / f"{re.sub(r'[^A-Za-z0-9._-]+', '-', Path(name).name.partition('@')[0])}-{weights[:12]}"
    directory.mkdir(exist_ok=True)
    for file in files:
        shutil.copyfile(file, directory / file.name)
    return BundleEntry(folder=directory.name, weights=weights)


def _read_index(root: Path) -> BundleIndex:
    path = root / ENCODER_INDEX_FILE
    if not path.is_file():
        raise ConfigurationError(
            f"{BUNDLE_VARIABLE} is {root}, which has no {ENCODER_INDEX_FILE}. "
            "Set it to the directory that `prepare` wrote."
        )
    try:
        fields = dict(json.loads(read_bytes(path, "list of encoders")))
    except (ValueError, TypeError):
        raise FileFormatError(f"{path} is damaged: it is not a JSON object. Copy the directory again.") from None
    check_format(fields.get("format"), 1, path)
    return validate_config(BundleIndex, fields, str(path))
