"""SCAFFOLD (Karimireddy et al., 2020), with control variates in the units of a gradient.

    each step    g = clip(∇loss);  the optimizer receives g + c − cₖ
    each round   cₖ ← the mean of the site's g;  c ← Σₖ (nₖ/n) cₖ

The common update cₖ ← cₖ − c + (θ − θₖ) / (steps × learning rate) equals that mean only under plain SGD. Under AdamW
it is a mean of normalised steps, far larger than any gradient, so the correction dominates the update.
"""

from dataclasses import replace
from typing import override

import numpy as np
import torch

from wardround.methods.fedavg import RECORD_COUNT, AveragingMethod, FedAvgSettings, release_weighted
from wardround.methods.protocol import Aggregate, Release, ServerState, Shapes, Site
from wardround.methods.training import MODEL_PREFIX, Trainer, TrainingConfig, get_prefixed_shapes
from wardround.models.classifier import Tensors
from wardround.models.neural.network import Network
from wardround.serialization import add_prefix, strip_prefix

CONTROL_PREFIX = "control"  # stored: c in a state, and the weighted cₖ in an update


class ScaffoldTrainer(Trainer):
    def __init__(self, network: Network, site: Site, settings: TrainingConfig, state: ServerState) -> None:
        super().__init__(network, site, settings, state.round)
        server_control = strip_prefix(CONTROL_PREFIX, state.tensors)
        # Without a stored cₖ (in round 1, or after joining late), the correction is zero.
        client_control = site.client_state or server_control
        self.correction = {
            name: torch.from_numpy(server_control[name] - client_control[name]).to(parameter.device)
            for name, parameter in self.parameters.items()
        }
        self.gradient_sums = {name: torch.zeros_like(parameter) for name, parameter in self.parameters.items()}

    @override
    def prepare_gradients(self) -> None:
        super().prepare_gradients()
        for name, gradient in self.get_gradients().items():
            self.gradient_sums[name] += gradient
            gradient += self.correction[name]

    def compute_control(self) -> Tensors:
        """Return the site's next cₖ."""
        return {name: (total / self.step_count).cpu().numpy() for name, total in self.gradient_sums.items()}


class Scaffold(AveragingMethod[FedAvgSettings]):
    name = "scaffold"
    settings_class = FedAvgSettings

    @override
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        network = self.settings.build_network(self.study)
        parameters = network.get_trainable_parameters()
        control = {name: np.zeros(parameter.shape, np.float32) for name, parameter in parameters.items()}
        tensors = add_prefix(MODEL_PREFIX, network.get_weights()) | add_prefix(CONTROL_PREFIX, control)
        return ServerState(tensors=tensors)

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        control = strip_prefix(CONTROL_PREFIX, state.tensors)
        return super().get_update_shapes(state) | get_prefixed_shapes(CONTROL_PREFIX, control)

    @override
    def create_trainer(self, network: Network, state: ServerState, site: Site) -> Trainer:
        return ScaffoldTrainer(network, site, self.settings, state)

    @override
    def finish_update(
        self, state: ServerState, site: Site, trainer: Trainer | None, delta: Tensors, release: Release
    ) -> Tensors:
        if isinstance(trainer, ScaffoldTrainer):
            control = trainer.compute_control()
        else:
            server_control = strip_prefix(CONTROL_PREFIX, state.tensors)
            control = {name: np.zeros_like(tensor) for name, tensor in server_control.items()}
        release_weighted(release, CONTROL_PREFIX, self.get_control_weight(site), control)
        return control

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        next_state, weight = super().aggregate_updates(state, aggregate), self.get_total_control_weight(aggregate)
        sums = strip_prefix(CONTROL_PREFIX, aggregate.sums)
        control = {name: (total / weight).astype(np.float32) for name, total in sums.items()}
        return replace(next_state, tensors=next_state.tensors | add_prefix(CONTROL_PREFIX, control))

    def get_control_weight(self, site: Site) -> float:
        """Return nₖ, as for the model, so that the corrections cancel in the average: Σₖ nₖ (c − cₖ) = 0."""
        return len(site.dataset)

    def get_total_control_weight(self, aggregate: Aggregate) -> float:
        """Return the sum of `get_control_weight` over the sites."""
        return aggregate.sums[RECORD_COUNT].item()
