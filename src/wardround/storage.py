"""Standard directories and file names, and atomic writes."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from wardround.errors import FileFormatError

PathLike = str | os.PathLike[str]

MODEL_FILE, MODEL_CARD_FILE = "model.safetensors", "model-card.md"
RESULTS_FILE, REPORT_FILE = "results.json", "report.html"
MODEL_FILES = (MODEL_FILE, MODEL_CARD_FILE, RESULTS_FILE, REPORT_FILE)
LEDGER_FILE, LEDGER_DIRECTORY = "ledger.sqlite", "studies"  # in a site's home directory
KIT_FILE, KIT_STATE_DIRECTORY = "kit.json", "rounds"
KIT_FILES = (KIT_FILE, "study.toml", "authority.crt", "own.crt", "own.key")
ENCODER_INDEX_FILE = "wardround-encoders.json"


def create_private_directory(path: Path) -> Path:
    """Create the directory `path` with mode 0700 if it is missing, and return it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def create_private_file(path: Path) -> Path:
    """Create the empty file `path` with mode 0600 if it is missing, and return it."""
    create_private_directory(path.parent)
    path.touch(mode=0o600)
    return path


def get_cache_directory() -> Path:
    """Return the directory of features derived from patient data. It is safe to delete."""
    return _get_root_directory("WARDROUND_CACHE", platformdirs.user_cache_dir("wardround"))


def get_home_directory() -> Path:
    """Return the directory of a site's keys and privacy ledger. It must not be deleted."""
    return _get_root_directory("WARDROUND_HOME", platformdirs.user_data_dir("wardround"))


def _get_root_directory(variable: str, default: str) -> Path:
    return create_private_directory(Path(os.environ.get(variable) or default).expanduser())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`. If the block succeeds, that file replaces `path`."""
    path = path.expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _make_temporary_path(path)
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging directory. If the block succeeds, its files move into `path`, whose other files are kept."""
    path = path.expanduser().resolve()
    staging_directory = _make_temporary_path(path)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        if not path.exists():
            staging_directory.rename(path)
            return
        for file in [entry for entry in staging_directory.rglob("*") if entry.is_file()]:
            target = path / file.relative_to(staging_directory)
            target.parent.mkdir(mode=file.parent.stat().st_mode, parents=True, exist_ok=True)
            file.replace(target)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def read_bytes(path: PathLike, description: str) -> bytes:
    """Return the content of a small file. `description`, such as "study", names it in the `FileFormatError`."""
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise FileFormatError(f"The {description} {path} cannot be read: {error.strerror}. Check the path.") from None


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically, without translating newlines."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(4)}.{path.name}")
