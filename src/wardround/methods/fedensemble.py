"""FedEnsemble: each site trains a network on its own records and sends it once, and the networks vote equally."""

from typing import override

import numpy as np
from pydantic import Field

from wardround.methods.protocol import Aggregate, Release, ServerState, Shapes, Site
from wardround.methods.sgd import SgdTrainingConfig
from wardround.methods.training import (
    MODEL_PREFIX,
    NeuralMethod,
    TrainingConfig,
    get_prefixed_shapes,
    is_active,
    require_active_sites,
)
from wardround.models.classifier import Classifier, Tensors
from wardround.models.neural.classifiers import VotingClassifier, pack_members, unpack_members
from wardround.models.neural.omnimed import OmniMedConfig
from wardround.serialization import add_prefix, strip_prefix

IS_ACTIVE, LOSS = "active", "loss"  # stored: tensor names of an update


class VotingMethod[SettingsT: TrainingConfig](NeuralMethod[SettingsT]):
    """A one-shot vote. The coordinator needs each site's whole network, so only the `open` level is supported."""

    levels = ("open",)
    summable = False
    update_description = "a whole network trained on this site's records"

    @override
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        return ServerState()

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        weights = self.settings.build_network(self.study).get_weights()
        return {IS_ACTIVE: (1,), LOSS: (1,)} | get_prefixed_shapes(MODEL_PREFIX, weights)

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        network = self.settings.build_network(self.study)
        loss = self.create_trainer(network, state, site).run_epochs() if is_active(site) else 0.0
        release(IS_ACTIVE, np.array([int(is_active(site))]))
        release(LOSS, np.array([loss]))
        for name, tensor in add_prefix(MODEL_PREFIX, network.get_weights()).items():
            release(name, tensor)

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        updates = get_active_updates(aggregate)
        require_active_sites(len(updates))
        progress = {"active_sites": len(updates), "training_loss": float(np.mean([update[LOSS] for update in updates]))}
        tensors = pack_members([strip_prefix(MODEL_PREFIX, update) for update in updates])
        return ServerState(state.round + 1, tensors, {"progress": progress})

    @override
    def build_classifier(self, state: ServerState) -> Classifier:
        return VotingClassifier(self.study, self.settings, unpack_members(state.tensors))


class FedEnsembleSettings(OmniMedConfig, TrainingConfig):
    """The default `local_epochs` equals the averaging methods' 8 rounds of 3 epochs."""

    local_epochs: int = Field(24, ge=1)


class FedEnsemble(VotingMethod[FedEnsembleSettings]):
    """OmniMed-FL's baseline."""

    name = "fedensemble"
    settings_class = FedEnsembleSettings


class SgdFedEnsemble(VotingMethod[SgdTrainingConfig]):
    """FedMME's baseline: that paper's network, trained with SGD."""

    name = "fedensemble"
    settings_class = SgdTrainingConfig


def get_active_updates(aggregate: Aggregate) -> list[Tensors]:
    """Return the updates of the sites that trained, sorted by site name."""
    return [update for _, update in sorted(aggregate.parts.items()) if update[IS_ACTIVE].item()]
