"""The coordinator's directory for one study: its progress, the files to download, and the uploaded updates."""

import shutil
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from wardround.errors import FileFormatError
from wardround.serialization import TensorFile
from wardround.storage import KIT_STATE_DIRECTORY, create_private_directory, write_text
from wardround.study import FrozenConfig, compute_json_digest
from wardround.transports.costs import Costs
from wardround.transports.network.kits import Kit
from wardround.transports.network.messages import RoundTask


class Journal(FrozenConfig):
    """The content of journal.json.

    Attributes:
        call: The current task.
        posted: Whether sites can see the task.
        largest: The maximum size of an update, in bytes.
        rounds: The number, duration and progress of each finished round.
    """

    format: Literal[1] = 1
    call: RoundTask = RoundTask()
    posted: bool = False
    largest: int = 0
    costs: Costs = Field(default_factory=Costs)
    rounds: tuple[dict[str, Any], ...] = ()


class JobStore:
    """The only state that `serve` and `run` share. A study advances by replacing the journal atomically."""

    def __init__(self, kit: Kit) -> None:
        self._config = kit.config
        name = compute_json_digest([kit.config.study, kit.config.sites])[:16]
        self.directory = create_private_directory(create_private_directory(kit.directory / KIT_STATE_DIRECTORY) / name)
        self._journal_path = self.directory / "journal.json"
        self._downloads, self._uploads, self._heartbeats = (
            create_private_directory(self.directory / name) for name in ("out", "in", "seen")
        )

    def read_journal(self) -> Journal:
        """Return the journal; the initial one if none has been written."""
        try:
            return Journal.model_validate_json(self._journal_path.read_bytes())
        except FileNotFoundError:
            return Journal()
        except ValidationError:
            raise FileFormatError(
                f"{self._journal_path} is damaged, or from a newer wardround. Restore it from a backup, or upgrade."
            ) from None

    def write_journal(self, journal: Journal) -> None:
        """Replace the journal, and delete the files that its task does not need."""
        task = journal.call
        create_private_directory(self._uploads / task.key)
        write_text(self._journal_path, journal.model_dump_json())
        for path in self._downloads.iterdir():
            if path.name not in (task.state, task.model):
                path.unlink()
        for path in self._uploads.iterdir():
            if path.name != task.key:
                shutil.rmtree(path, ignore_errors=True)  # the server may be writing a late chunk

    def publish_file(self, file: TensorFile) -> str:
        """Store `file` for download, and return the checksum by which a task names it."""
        file.write(self.get_published_path(file.checksum), private=True)
        return file.checksum

    def get_published_path(self, checksum: str) -> Path:
        """Return the path of the published file with this `checksum`."""
        return self._downloads / checksum

    def get_update_path(self, site: str, task: RoundTask) -> Path:
        """Return the path of the update of `site`, which exists once the upload is complete."""
        return self._uploads / task.key / self._config.get_identity(site)

    def record_heartbeat(self, site: str) -> None:
        """Record that `site` has just sent a request."""
        (self._heartbeats / self._config.get_identity(site)).touch()

    def get_heartbeat_age(self, site: str) -> float | None:
        """Return the seconds since the last request of `site`; None if it has never connected."""
        path = self._heartbeats / self._config.get_identity(site)
        return time.time() - path.stat().st_mtime if path.exists() else None
