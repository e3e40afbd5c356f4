"""OmniMed-FL's SCAFFOLD–AdamW, which collapses. It exists to reproduce that result; studies should use `scaffold`."""

from typing import override

import torch

from wardround.methods.fedavg import get_global_weights
from wardround.methods.protocol import Aggregate, ServerState, Site
from wardround.methods.scaffold import Scaffold, ScaffoldTrainer
from wardround.methods.training import Trainer, TrainingConfig
from wardround.models.classifier import Tensors
from wardround.models.neural.network import Network


class DisplacementTrainer(ScaffoldTrainer):
    """Clips after the correction, and estimates cₖ from the weight displacement, which is valid only for plain SGD."""

    def __init__(self, network: Network, site: Site, settings: TrainingConfig, state: ServerState) -> None:
        super().__init__(network, site, settings, state)
        self.global_weights = get_global_weights(state)

    @override
    def prepare_gradients(self) -> None:
        for name, gradient in self.get_gradients().items():
            gradient += self.correction[name]
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.clip_norm)

    @override
    def compute_control(self) -> Tensors:
        """Return cₖ − c + (θ − θₖ) / (steps × learning rate)."""
        weights, scale = self.network.get_weights(), self.step_count * self.settings.initial_learning_rate
        return {
            name: (self.global_weights[name] - weights[name]) / scale - correction.cpu().numpy()
            for name, correction in self.correction.items()
        }


class ScaffoldAdamW(Scaffold):
    """c is the unweighted mean of the sites' cₖ, although their models are weighted by record count."""

    name = "scaffold-adamw"

    @override
    def create_trainer(self, network: Network, state: ServerState, site: Site) -> Trainer:
        return DisplacementTrainer(network, site, self.settings, state)

    @override
    def get_control_weight(self, site: Site) -> float:
        return 1

    @override
    def get_total_control_weight(self, aggregate: Aggregate) -> float:
        return len(aggregate.sites)
