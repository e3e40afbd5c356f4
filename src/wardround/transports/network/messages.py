"""The network's requests and responses. No field holds code or free text. Field names are the wire format."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from wardround.privacy.withdrawal import Withdrawal
from wardround.study import FrozenConfig, SiteName, compute_json_digest

CHUNK_BYTES = 3 * 2**20  # a site's WebSocket accepts messages of up to 4 MiB

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Step = Literal["training", "evaluation", "finished"]


class RoundTask(FrozenConfig):
    """What the coordinator requests of the sites. `state` and `model` are the checksums of files to download.

    In `attempt` 2, the masks exclude the sites that have dropped out in this round.
    """

    step: Step = "training"
    round: int = Field(default=1, ge=1)
    attempt: Literal[1, 2] = 1
    state: Digest | None = None
    model: Digest | None = None
    absent: tuple[SiteName, ...] = ()
    withdrawals: tuple[Withdrawal, ...] = ()

    @property
    def key(self) -> str:
        """A digest that is equal for tasks that the same updates satisfy."""
        return compute_json_digest(self.model_dump(mode="json", exclude={"absent", "withdrawals"}))

    def __str__(self) -> str:
        return f"round {self.round}" if self.step == "training" else "the evaluation"


class PollRequest(FrozenConfig):
    """Requests the current task."""

    ask: Literal["poll"] = "poll"


class DownloadRequest(FrozenConfig):
    """Requests a chunk of a file that the task names."""

    ask: Literal["fetch"] = "fetch"
    checksum: Digest
    offset: int = Field(ge=0)


class UploadRequest(FrozenConfig):
    """Accompanies a chunk of an update of `size` bytes. `call` is the task's key."""

    ask: Literal["deliver"] = "deliver"
    call: Digest
    checksum: Digest
    offset: int = Field(ge=0)
    size: int = Field(ge=1)


Request = Annotated[PollRequest | DownloadRequest | UploadRequest, Field(discriminator="ask")]


class Response(FrozenConfig):
    """The server's response to any request.

    Attributes:
        call: The current task, if one is posted.
        delivered: Whether the site's update for that task has arrived.
        size: The bytes of the downloaded file, or those received of an upload. None if the task is superseded.
    """

    format: Literal[1] = 1
    study: Digest
    call: RoundTask | None = None
    delivered: bool = False
    size: int | None = Field(default=None, ge=0)
    too_large: bool = False
