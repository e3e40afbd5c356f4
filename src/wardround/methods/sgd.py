"""FedMME's local training, which its baselines share: SGD with step decay and selection of the best epoch."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, override

import numpy as np
import torch
from pydantic import Field
from torch import nn

from wardround.data.splits import assign_patient_folds
from wardround.methods.protocol import Site
from wardround.methods.training import MIN_TRAINING_RECORDS, Trainer, TrainingConfig
from wardround.models.neural.fedmme import FedMMEConfig
from wardround.models.neural.network import Network
from wardround.seeds import derive_seed

VALIDATION_FOLDS = 10
SITE_SEED_LABEL = "site"  # stored


class SgdTrainingConfig(FedMMEConfig, TrainingConfig):
    """The learning rate, batch size and epochs are FedMME's. The rest follows FedISCA's experiments, which it repeats.

    Attributes:
        keep_best: Hold out a tenth of the site's patients, and send the epoch with the best accuracy on them.
        own_start: Initialise each site's network from a different seed.
    """

    recipe: Literal["fedmme"] = "fedmme"
    local_epochs: int = Field(100, ge=1)
    batch_size: int = Field(128, ge=MIN_TRAINING_RECORDS)
    learning_rate: float = Field(1e-3, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(5e-4, ge=0)
    clip_norm: float | None = Field(None, gt=0)  # type: ignore[assignment]
    balanced_sampler: bool = False
    keep_best: bool = True
    own_start: bool = False

    @override
    def create_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            parameters, self.learning_rate, self.momentum, weight_decay=self.weight_decay, fused=True
        )

    @override
    def create_trainer(self, network: Network, site: Site, round_index: int = 0) -> Trainer:
        return SgdTrainer(network, site, self, round_index)


def decay_learning_rate(learning_rate: float, epoch: int, epoch_count: int) -> float:
    """Return the rate in the 0-based `epoch`: divided by 10 after 50% of `epoch_count`, and again after 75%."""
    return learning_rate * 0.1 ** ((2 * epoch >= epoch_count) + (4 * epoch >= 3 * epoch_count))


class SgdTrainer(Trainer):
    settings: SgdTrainingConfig

    def __init__(self, network: Network, site: Site, settings: SgdTrainingConfig, round_index: int = 0) -> None:
        dataset, study = site.dataset, site.dataset.study
        seed = derive_seed(study.seed, SITE_SEED_LABEL, site.name)
        if settings.own_start and round_index == 0:
            network.load_weights(settings.build_network(study.replace(seed=seed)).get_weights())
        folds = assign_patient_folds(dataset.patients, dataset.targets, VALIDATION_FOLDS, seed)
        is_validation = folds == VALIDATION_FOLDS - 1
        if not settings.keep_best or (~is_validation).sum() < MIN_TRAINING_RECORDS:
            is_validation = np.zeros(len(dataset), dtype=bool)
        self.validation = dataset.take(is_validation)
        super().__init__(network, replace(site, dataset=dataset.take(~is_validation)), settings, round_index)

    @override
    def run_epochs(self) -> float:
        """Train, restore the epoch with the best validation score (the last, in a tie), and return its mean loss."""
        if not len(self.validation):
            return super().run_epochs()
        targets, best_score = self.validation.targets, -1.0
        # With the balanced sampler, the score is proportional to balanced accuracy.
        weights = 1 / np.bincount(targets)[targets] if self.settings.balanced_sampler else np.ones(len(targets))
        for _ in range(self.settings.local_epochs):
            loss = self.run_epoch()
            score = weights @ (self.network.predict_probabilities(self.validation).argmax(axis=1) == targets)
            if score >= best_score:
                best_score, best_loss = score, loss
                best_state = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        self.network.load_state_dict(best_state)
        return best_loss

    @override
    def run_epoch(self) -> float:
        learning_rate = decay_learning_rate(self.settings.learning_rate, self.epoch_count, self.settings.local_epochs)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        return super().run_epoch()

    @override
    def prepare_gradients(self) -> None:
        if self.settings.clip_norm:
            super().prepare_gradients()
