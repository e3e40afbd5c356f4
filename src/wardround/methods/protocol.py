"""The interface of a federated method: pure steps over explicit state, independent of the transport."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.models.classifier import Classifier, Tensors
from wardround.study import FrozenConfig, PrivacyLevel, Study, validate_config

type Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ServerState:
    """What the coordinator broadcasts to every site after `round` rounds. `info` must be JSON-serializable."""

    round: int = 0
    tensors: Tensors = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """One site's training records, and the `client_state` that its last `compute_update` returned."""

    name: str
    dataset: EncodedDataset
    client_state: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Aggregate:
    """What the coordinator learns from one round, or from enrollment.

    Attributes:
        sites: The sites that contributed.
        sums: The float64 total of each tensor.
        noise: For each tensor, the standard deviation of the Gaussian noise on an entry, or 0 without noise.
        parts: Each site's own tensors. A method that is not `summable` gets these instead of `sums`.
    """

    sites: tuple[str, ...] = ()
    sums: Tensors = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    parts: dict[str, Tensors] = field(default_factory=dict)


class Release(Protocol):
    """The only way for data to leave a site: an update holds what was passed here, and nothing else."""

    def __call__(self, name: str, sums: np.ndarray, sensitivity: float | None = None, share: float = 0.0) -> None:
        """Add one tensor to the update. Below `private`, `sensitivity` and `share` are ignored.

        Args:
            name: The tensor's name.
            sums: The tensor.
            sensitivity: A data-independent bound on the L2 change in `sums` from adding or removing one patient.
            share: The fraction of the study's budget (μ² in Gaussian DP) to spend. Enrollment and all rounds together
                may spend 1.
        """


class Method[SettingsT: FrozenConfig](ABC):
    """A federated method. It keeps no state between calls, and derives its randomness from the study's seed.

    Attributes:
        name: The method's key in the registry.
        version: Increase it when the meaning of an update or a state changes.
        update_description: What an update contains, for the site's consent prompt.
        settings_class: The schema of the study's `[method]` section.
        levels: The privacy levels that the method supports.
        summable: Whether the coordinator needs only the sum of the updates.
        multi_label: Whether the method supports records with several labels.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    update_description: ClassVar[str] = "sums over this site's records"
    settings_class: type[SettingsT]
    levels: ClassVar[tuple[PrivacyLevel, ...]] = ("private", "masked", "open")
    summable: ClassVar[bool] = True
    multi_label: ClassVar[bool] = False

    def __init__(self, study: Study) -> None:
        self.study = study
        source = f"The [method] section for {self.name}"
        self.settings = validate_config(self.settings_class, study.method.settings, source)

    @property
    def rounds(self) -> int:
        return 1

    def compute_enrollment(self, site: Site, release: Release) -> None:  # noqa: B027 - an optional step
        """Release the one-dimensional sums of the site's enrollment card. Called at the `private` level only."""

    @abstractmethod
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        """Return the state before round 1. Every party computes it from the study, so it is never sent."""

    @abstractmethod
    def get_update_shapes(self, state: ServerState) -> Shapes:
        """Return the shapes of the tensors that every site releases in the round after `state`, whatever its data."""

    @abstractmethod
    def compute_update(self, state: ServerState, site: Site, release: Release) -> Tensors | None:
        """Release the site's update. The result stays at the site, as its `client_state` in the next round."""

    @abstractmethod
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        """Return the state with the next `round`. Its `info["progress"]`, if set, is recorded for the round."""

    @abstractmethod
    def build_classifier(self, state: ServerState) -> Classifier:
        """Return the classifier of a state after any round. It is shared, so it must not hold exact sums."""

    def get_low_snr_labels(self, state: ServerState) -> tuple[str, ...]:
        """Return the labels that privacy noise has made unreliable in the final `state`."""
        return ()
