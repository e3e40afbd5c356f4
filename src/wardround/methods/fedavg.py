"""FedAvg (McMahan et al., 2017): θ ← Σₖ (nₖ/n) θₖ, computed from the sums of nₖ and of nₖ (θₖ − θ)."""

from typing import override

import numpy as np
from pydantic import Field

from wardround.errors import ProtocolError
from wardround.methods.protocol import Aggregate, Release, ServerState, Shapes, Site
from wardround.methods.sgd import SgdTrainingConfig
from wardround.methods.training import (
    MODEL_PREFIX,
    NeuralMethod,
    Trainer,
    TrainingConfig,
    get_prefixed_shapes,
    is_active,
    require_active_sites,
)
from wardround.models.classifier import Classifier, Tensors
from wardround.models.neural.classifiers import NetworkClassifier
from wardround.models.neural.omnimed import OmniMedConfig
from wardround.serialization import add_prefix, strip_prefix

CHECKSUM_TOLERANCE = 1e-3  # per site; allows for rounding differences between machines

# Stored: the tensor names of an update.
DELTA_PREFIX = "change"  # nₖ (θₖ − θ)
RECORD_COUNT = "records"  # nₖ
IS_ACTIVE = "active"
TRAINED_COUNT = "trained"  # nₖ at an active site, else 0
LOSS_SUM = "loss"
INITIAL_CHECKSUM = "origin"


class AveragingSettings(TrainingConfig):
    rounds: int = Field(8, ge=1)


class AveragingMethod[SettingsT: AveragingSettings](NeuralMethod[SettingsT]):
    """In each round, every site trains the global network, and the coordinator averages the weight deltas.

    An inactive site sends a zero delta with its full weight. One patient's effect on a delta is unbounded, so the
    `private` level is not supported.
    """

    levels = ("masked", "open")
    update_description = (
        "the change that training on this site's records made to the shared network, and how many there are"
    )

    @property
    @override
    def rounds(self) -> int:
        return self.settings.rounds

    @override
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        return ServerState(tensors=add_prefix(MODEL_PREFIX, self.settings.build_network(self.study).get_weights()))

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        scalars: Shapes = dict.fromkeys((RECORD_COUNT, IS_ACTIVE, TRAINED_COUNT, LOSS_SUM, INITIAL_CHECKSUM), (1,))
        return scalars | get_prefixed_shapes(DELTA_PREFIX, get_global_weights(state))

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> Tensors | None:
        weights, record_count = get_global_weights(state), len(site.dataset)
        trainer, local_weights, loss = None, weights, 0.0
        if is_active(site):
            trainer = self.create_trainer(self.settings.build_network(self.study, weights), state, site)
            loss = trainer.run_epochs()
            local_weights = trainer.network.get_weights()
        delta = {name: np.subtract(local_weights[name], weights[name], dtype=np.float32) for name in weights}
        release_weighted(release, DELTA_PREFIX, record_count, delta)
        release(RECORD_COUNT, np.array([record_count]))
        release(IS_ACTIVE, np.array([int(is_active(site))]))
        release(TRAINED_COUNT, np.array([record_count * is_active(site)]))
        release(LOSS_SUM, np.array([record_count * loss]))
        release(INITIAL_CHECKSUM, np.array([_compute_checksum(weights)]))
        return self.finish_update(state, site, trainer, delta, release)

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        sums, weights, site_count = aggregate.sums, get_global_weights(state), len(aggregate.sites)
        active_count = round(sums[IS_ACTIVE].item())
        require_active_sites(active_count)
        # Each party initialises the weights itself, and deltas from different weights cannot be averaged.
        checksum_error = abs(sums[INITIAL_CHECKSUM].item() - site_count * _compute_checksum(weights))
        if checksum_error > CHECKSUM_TOLERANCE * site_count:
            raise ProtocolError(
                "A site trained from other initial weights than the coordinator's. "
                "Install the same versions of torch, transformers and peft at every party."
            )
        weights = {name: _apply_delta(tensor, self.compute_mean_delta(name, sums)) for name, tensor in weights.items()}
        progress = {"active_sites": active_count, "training_loss": (sums[LOSS_SUM] / sums[TRAINED_COUNT]).item()}
        return ServerState(state.round + 1, add_prefix(MODEL_PREFIX, weights), {"progress": progress})

    @override
    def build_classifier(self, state: ServerState) -> Classifier:
        return NetworkClassifier(self.study, self.settings, get_global_weights(state))

    def finish_update(
        self, state: ServerState, site: Site, trainer: Trainer | None, delta: Tensors, release: Release
    ) -> Tensors | None:
        """Release a subclass's additional tensors, and return the client state. `trainer` is None if inactive."""
        return None

    def compute_mean_delta(self, name: str, sums: Tensors) -> np.ndarray:
        """Return the weighted mean of the sites' deltas to the tensor `name`."""
        return sums[f"{DELTA_PREFIX}/{name}"] / sums[RECORD_COUNT].item()


class FedAvgSettings(OmniMedConfig, AveragingSettings):
    pass


class FedAvg(AveragingMethod[FedAvgSettings]):
    """OmniMed-FL's method."""

    name = "fedavg"
    settings_class = FedAvgSettings


class OneShotFedAvgSettings(SgdTrainingConfig, AveragingSettings):
    rounds: int = Field(1, ge=1)


class OneShotFedAvg(AveragingMethod[OneShotFedAvgSettings]):
    """FedMME's baseline: that paper's network, trained with SGD and by default averaged once."""

    name = "fedavg"
    settings_class = OneShotFedAvgSettings


def get_global_weights(state: ServerState) -> Tensors:
    """Return θ."""
    return strip_prefix(MODEL_PREFIX, state.tensors)


def release_weighted(release: Release, prefix: str, weight: float, tensors: Tensors) -> None:
    """Release each of `tensors` times `weight` in float32, with `prefix` added to its name."""
    for name, tensor in add_prefix(prefix, tensors).items():
        release(name, np.asarray(weight * tensor, np.float32))


def _apply_delta(tensor: np.ndarray, delta: np.ndarray) -> np.ndarray:
    """Return the sum in the dtype of `tensor`, rounded if that is an integer type."""
    total = tensor + delta
    return np.asarray(total if np.issubdtype(tensor.dtype, np.floating) else np.rint(total), tensor.dtype)


def _compute_checksum(weights: Tensors) -> float:
    """Sum all weights. Unlike a hash, a sum passes through secure aggregation and tolerates rounding."""
    return sum(float(tensor.sum(dtype=np.float64)) for tensor in weights.values() if tensor.dtype == np.float32)
