"""Validation of output files.

A protected file is never replaced, even with `overwrite`. It is recognized by name, location and content, so the rule
also covers inputs that a command finds only while it runs: a table's images, a study's encoders, and the ledger.
"""

import filecmp
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from wardround.errors import ConfigurationError
from wardround.storage import (
    ENCODER_INDEX_FILE,
    KIT_FILE,
    KIT_FILES,
    KIT_STATE_DIRECTORY,
    LEDGER_DIRECTORY,
    LEDGER_FILE,
    MODEL_FILE,
    MODEL_FILES,
    PathLike,
    write_atomically,
)

MAX_HEADER_BYTES = 2**20


def check_output(path: PathLike, overwrite: bool, inputs: Iterable[object] = ()) -> Path:
    """Validate an output file before any work is done.

    Args:
        path: The output file.
        overwrite: Whether an existing file may be replaced.
        inputs: The command's inputs, as for `check_not_input`.

    Returns:
        `path`, with `~` expanded.

    Raises:
        ConfigurationError: `path` is an input, a protected file or a directory, or exists and `overwrite` is False.
    """
    check_not_input(path, *inputs)
    path = Path(path).expanduser()
    if description := describe_protected_file(path):
        raise ConfigurationError(f"{path} is {description}, which no output may replace. Choose another --out.")
    if path.exists():
        check_overwrite(path, overwrite, is_own_output=not path.is_dir())
    return path


def check_overwrite(path: Path, overwrite: bool, *, is_own_output: bool) -> None:
    """Reject the existing `path`, unless it is an earlier output of the command and `overwrite` is set."""
    if not is_own_output:
        raise ConfigurationError(f"{path} already exists and was not written by this command. Choose another --out.")
    if not overwrite:
        raise ConfigurationError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")


def check_not_input(out: PathLike, *inputs: object) -> None:
    """Reject an output path that is one of the command's inputs, even with permission to overwrite.

    Args:
        out: The output path. Links to an input count as that input.
        *inputs: Input paths. A model directory includes its files. Values that are not paths are ignored.
    """
    target = Path(out).expanduser()
    paths = [Path(source).expanduser() for source in inputs if isinstance(source, str | os.PathLike)]
    model_directories = [path for path in paths if (path / MODEL_FILE).is_file()]
    paths += [path / name for path in model_directories for name in MODEL_FILES if (path / name).exists()]
    for path in paths:
        if target.resolve() == path.resolve() or (target.exists() and path.exists() and target.samefile(path)):
            raise ConfigurationError(f"{out} is an input, which would be lost. Choose another --out.")


def write_idempotently(out: PathLike, overwrite: bool, write: Callable[[Path], None]) -> None:
    """Create `out` atomically with `write`. Replacing a file with identical content does not need `overwrite`."""
    path = Path(out).expanduser()
    with write_atomically(path) as temporary_path:
        write(temporary_path)
        if not (path.is_file() and filecmp.cmp(temporary_path, path, shallow=False)):
            check_output(path, overwrite)


def describe_protected_file(path: Path) -> str | None:
    """Return what the file at `path` is, such as "an image", or None if an output may replace it.

    Args:
        path: The output file. If it is a symbolic link, both the link and its target are examined.
    """
    for candidate in (path.parent.resolve() / path.name, path.resolve()):
        if _is_ledger_file(candidate):
            return "part of a site's ledger and keys"
        if not candidate.is_file():
            continue
        if _is_kit_file(candidate):
            return "part of a network kit"
        if candidate.name == ENCODER_INDEX_FILE or is_encoder_directory(candidate.parent):
            return "part of an encoder"
    if not path.is_file():
        return None
    if rb"\"kind\":\"model\"" in _read_safetensors_header(path):
        return "a model"
    return "an image" if _is_image_file(path) else None


def _is_ledger_file(path: Path) -> bool:
    """Whether `path` is a ledger, its SQLite journal, or in the directory of sent updates beside a ledger."""
    return path.name.casefold().startswith(LEDGER_FILE) or any(
        parent.name == LEDGER_DIRECTORY and _is_sent_update(path, parent) for parent in path.parents
    )


def is_encoder_directory(directory: Path) -> bool:
    """Whether `directory` holds transformers weights, whose file name is the same as that of a wardround model."""
    return (directory / "config.json").is_file() and any(
        b'"wardround":' not in _read_safetensors_header(weights) for weights in directory.glob("model*.safetensors")
    )


def _is_sent_update(path: Path, ledger_directory: Path) -> bool:
    return path.suffix == ".safetensors" and ledger_directory.with_name(LEDGER_FILE).is_file()


def _is_kit_file(path: Path) -> bool:
    return (path.name in KIT_FILES and path.with_name(KIT_FILE).is_file()) or any(
        parent.name == KIT_STATE_DIRECTORY and parent.with_name(KIT_FILE).is_file() for parent in path.parents
    )


def _read_safetensors_header(path: Path) -> bytes:
    """Return the start of the JSON header, or b"" if `path` is not a safetensors file."""
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES))
    return header if header.startswith(b"{") else b""


def _is_image_file(path: Path) -> bool:
    from PIL import Image

    from wardround.data.images import is_image

    if is_image(path):
        return True
    try:
        Image.open(path).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True
