"""Output directories: which files belong to each command's output, and replacing them as a whole.

Any other file in the directory belongs to the user, and is neither replaced nor deleted.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wardround.errors import ConfigurationError
from wardround.outputs.files import check_not_input, check_overwrite, is_encoder_directory
from wardround.storage import (
    ENCODER_INDEX_FILE,
    KIT_FILE,
    KIT_FILES,
    LEDGER_FILE,
    MODEL_FILE,
    MODEL_FILES,
    REPORT_FILE,
    RESULTS_FILE,
    PathLike,
    get_home_directory,
    write_directory_atomically,
)

REPRODUCTION_MARKER = ".wardround-reproduction"
CHECKPOINT_PATTERN = f"checkpoints/*-{'[0-9a-f]' * 16}.safetensors"


@dataclass(frozen=True)
class OutputLayout:
    """The files of one kind of output directory.

    Attributes:
        is_output: Whether an existing directory is an output of this kind.
        list_files: The files of an existing output, without the user's own.
    """

    is_output: Callable[[Path], bool]
    list_files: Callable[[Path], list[Path]]


def check_output_directory(
    path: PathLike, layout: OutputLayout, overwrite: bool, inputs: Iterable[object] = ()
) -> Path:
    """Validate an output directory before any work is done.

    Args:
        path: The output directory.
        layout: The kind of output that the command writes.
        overwrite: Whether an earlier output of that kind may be replaced.
        inputs: The command's inputs. Values that are not paths are ignored.

    Returns:
        `path`, with `~` expanded.

    Raises:
        ConfigurationError: `path` is no earlier output, `overwrite` is False, or a protected file would be lost.
    """
    directory, inputs = Path(path).expanduser(), tuple(inputs)
    check_not_input(directory, *inputs)
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return directory
    check_overwrite(directory, overwrite, is_own_output=directory.is_dir() and layout.is_output(directory))
    _check_replaceable(directory, layout.list_files(directory), inputs)
    return directory


@contextmanager
def replace_output_directory(path: PathLike, layout: OutputLayout) -> Iterator[Path]:
    """Yield an empty staging directory. If the block succeeds, its files replace the earlier output at `path`.

    Args:
        path: An output directory that passed `check_output_directory`.
        layout: The kind of output that the command writes.
    """
    directory = Path(path).expanduser()
    with write_directory_atomically(directory) as staging_directory:
        yield staging_directory
        old_files = set(layout.list_files(directory))
        new_files = {directory / file.relative_to(staging_directory) for file in _glob(staging_directory, ["**/*"])}
        _check_replaceable(directory, old_files | new_files, ())
        if conflicts := sorted(file for file in new_files - old_files if file.exists()):
            raise ConfigurationError(
                f"{conflicts[0]} was not written by this command. Move it, or choose another --out."
            )
        # Stale files are deleted first, so that an interruption never leaves them beside the new output.
        for file in old_files - new_files:
            file.unlink()
            with suppress(OSError):  # raised at the first directory that is not empty
                for parent in file.relative_to(directory).parents[:-1]:
                    (directory / parent).rmdir()


def _check_replaceable(directory: Path, files: Iterable[Path], inputs: tuple[object, ...]) -> None:
    files, root = list(files), directory.resolve()
    for parent in {file.parent for file in files}:
        if parent.resolve() != root / parent.relative_to(directory):
            raise ConfigurationError(
                f"{parent} is behind a symbolic link, so files in {parent.resolve()} would be replaced. "
                "Remove the link, or choose another --out."
            )
        if is_encoder_directory(parent) and not (directory / ENCODER_INDEX_FILE).is_file():
            raise ConfigurationError(f"{parent} holds an encoder, which would be lost. Choose another --out.")
    for file in files:
        check_not_input(file, *inputs, get_home_directory() / LEDGER_FILE)


def _glob(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in directory.glob(pattern) if not path.is_dir()]


def _read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if it is missing or holds anything else."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _get_results_command(directory: Path) -> str | None:
    """Return "simulate" or "demo" if that command wrote the results.json in `directory`."""
    results = _read_json(directory / RESULTS_FILE)
    if "wardround" not in results or results.get("kind") != "simulation":
        return None
    return "demo" if results["data"].get("synthetic") else "simulate"


def is_interrupted_simulation(path: PathLike) -> bool:
    """Whether the directory `path` holds nothing but the checkpoints from which `simulate` resumes."""
    directory = Path(path).expanduser()
    return directory.is_dir() and [entry.name for entry in directory.iterdir()] == ["checkpoints"]


def _list_kit_files(directory: Path) -> list[Path]:
    """The coordinator's `rounds` directory is left out: renewing the kits keeps a study's progress."""
    return [file for marker in directory.glob(f"*/{KIT_FILE}") for file in _glob(marker.parent, KIT_FILES)]


def _list_encoder_files(directory: Path) -> list[Path]:
    from wardround.captioning.configuration import CHAT_FILES
    from wardround.encoders.weights import ALL_FILE_PATTERNS

    names = {entry["folder"] for entry in _read_json(directory / ENCODER_INDEX_FILE).get("encoders", {}).values()}
    encoder_directories = [entry for entry in directory.glob("*/") if entry.name in names]
    files = {file for entry in encoder_directories for file in _glob(entry, (*ALL_FILE_PATTERNS, *CHAT_FILES))}
    return [*files, *_glob(directory, [ENCODER_INDEX_FILE])]


_REPORT_PATTERNS = (RESULTS_FILE, REPORT_FILE, *(f"model/{name}" for name in MODEL_FILES))
_SIMULATION_PATTERNS = (*_REPORT_PATTERNS, *(f"calibrated-model/{name}" for name in MODEL_FILES), CHECKPOINT_PATTERN)
_HOSPITAL_PATTERNS = (
    "records.csv",
    REPORT_FILE,
    f"images/{'[0-9]' * 5}*.png",
    *(f"model/{name}" for name in MODEL_FILES),
    f"home/{LEDGER_FILE}",
    "home/studies/*/*.safetensors",
)
_DEMO_PATTERNS = (
    *_REPORT_PATTERNS,
    "study.toml",
    "exchange/synthetic-*.card.json",
    "exchange/synthetic-*.update",
    "evaluation/synthetic-*.evaluation",
    *(f"hospitals/synthetic-*/{pattern}" for pattern in _HOSPITAL_PATTERNS),
)

MODEL_LAYOUT = OutputLayout(lambda path: (path / MODEL_FILE).is_file(), lambda path: _glob(path, MODEL_FILES))
SIMULATION_LAYOUT = OutputLayout(
    lambda path: _get_results_command(path) == "simulate" or is_interrupted_simulation(path),
    lambda path: _glob(path, _SIMULATION_PATTERNS),
)
DEMO_LAYOUT = OutputLayout(lambda path: _get_results_command(path) == "demo", lambda path: _glob(path, _DEMO_PATTERNS))
KITS_LAYOUT = OutputLayout(lambda path: (path / "coordinator" / KIT_FILE).is_file(), _list_kit_files)
ENCODERS_LAYOUT = OutputLayout(lambda path: (path / ENCODER_INDEX_FILE).is_file(), _list_encoder_files)
# `reproduce` resumes from the runs in its directory, so it deletes none of them.
REPRODUCTION_LAYOUT = OutputLayout(lambda path: (path / REPRODUCTION_MARKER).is_file(), lambda _: [])
