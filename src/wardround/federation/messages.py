"""The messages that sites and the coordinator exchange. Field names of the pydantic models are stored."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from pydantic import Field

from wardround.errors import ProtocolError
from wardround.methods.protocol import Method, ServerState
from wardround.privacy.ledger import LedgerEntry
from wardround.serialization import TensorFile
from wardround.study import FrozenConfig, Modality, PrivacyLevel, SiteName, Study, validate_config

# Stored prefixes of an update's tensor names.
RELEASED_PREFIX, PROBE_PREFIX = "released", "probe"


class RoundConfig(FrozenConfig):
    """What all sites must agree on in one round. It is an input of every mask's key.

    Attributes:
        study: The study's fingerprint, which covers the roster.
        state: The checksum of the state that the round starts from.
        absent: The sorted names of the excluded sites.
    """

    study: str
    method_version: int
    round: int = Field(ge=1)
    state: str = ""
    absent: tuple[str, ...] = ()


class UpdateHeader(FrozenConfig):
    """An update's metadata, independent of the site's records. `noise` is each tensor's noise standard deviation."""

    terms: RoundConfig
    site: SiteName
    method: str
    level: PrivacyLevel
    encoders: dict[Modality, str]
    noise: dict[str, float]


class StateHeader(FrozenConfig):
    """The metadata of a serialized `StateMessage`."""

    study: str
    method_version: int
    round: int = Field(ge=1)  # a site computes the initial state itself, and never accepts it from the coordinator
    info: dict[str, Any]
    sites: tuple[str, ...]
    absent: tuple[str, ...]
    updates: tuple[str, ...]


@dataclass(frozen=True)
class StateMessage:
    """A server state, with the participating and the excluded sites, and the checksums of the updates in it."""

    state: ServerState
    sites: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    checksum: str = field(default="", compare=False)

    def serialize(self, method: Method, study: Study) -> TensorFile:
        """Return the state file."""
        header = StateHeader(
            study=study.fingerprint,
            method_version=method.version,
            round=self.state.round,
            info=self.state.info,
            sites=self.sites,
            absent=self.absent,
            updates=self.updates,
        )
        return TensorFile("state", header.model_dump(mode="json"), self.state.tensors)

    @classmethod
    def deserialize(cls, file: TensorFile, method: Method, study: Study, source: str) -> Self:
        """Validate a state file against `method` and `study`. `source` names the file in error messages."""
        header = validate_config(StateHeader, file.header, source)
        if header.study != study.fingerprint:
            raise ProtocolError(
                f"{source} is the state of another study or roster. Ask the coordinator for this study's state."
            )
        check_method_version(header.method_version, method, source)
        if not all(np.isfinite(tensor).all() for tensor in file.tensors.values()):
            raise ProtocolError(f"{source} contains NaN or infinity. Ask the coordinator for the last valid state.")
        state = ServerState(header.round, file.tensors, header.info)
        return cls(state, header.sites, header.absent, header.updates, file.checksum)


def check_method_version(version: int, method: Method, source: str) -> None:
    """Reject the message `source` unless its `version` is that of the installed `method`."""
    if version != method.version:
        raise ProtocolError(
            f"{source} was made with version {version} of the method {method.name}, and this wardround has version "
            f"{method.version}. Everyone in a study must install the same release."
        )


def parse_round_configs(entries: Iterable[LedgerEntry]) -> list[RoundConfig]:
    """Return the config of each update among the ledger `entries`."""
    return [RoundConfig.model_validate_json(entry.content) for entry in entries if entry.is_update]
