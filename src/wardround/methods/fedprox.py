"""FedProx (Li et al., 2020): FedAvg with (μ/2) ‖θₖ − θ‖² added to each site's loss."""

from typing import override

from pydantic import Field

from wardround.methods.fedavg import AveragingMethod, FedAvgSettings
from wardround.methods.protocol import ServerState, Site
from wardround.methods.training import Trainer
from wardround.models.neural.network import Network


class FedProxSettings(FedAvgSettings):
    mu: float = Field(0.01, ge=0)


class ProximalTrainer(Trainer):
    def __init__(self, network: Network, site: Site, settings: FedProxSettings, round_index: int) -> None:
        super().__init__(network, site, settings, round_index)
        self.mu = settings.mu
        self.global_parameters = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    @override
    def prepare_gradients(self) -> None:
        """Add the proximal term's gradient, μ (θₖ − θ), before clipping."""
        for name, gradient in self.get_gradients().items():
            gradient.add_(self.parameters[name] - self.global_parameters[name], alpha=self.mu)
        super().prepare_gradients()


class FedProx(AveragingMethod[FedProxSettings]):
    name = "fedprox"
    settings_class = FedProxSettings

    @override
    def create_trainer(self, network: Network, state: ServerState, site: Site) -> Trainer:
        return ProximalTrainer(network, site, self.settings, state.round)
