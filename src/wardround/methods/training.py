"""The local training loop that every neural method and the papers' controls share."""

import math
import time
from collections.abc import Iterable

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from wardround.encoders.device import get_device_config
from wardround.errors import ConfigurationError, DataError
from wardround.methods.protocol import Method, ServerState, Shapes, Site
from wardround.models.classifier import Tensors
from wardround.models.neural.cuda_graphs import GraphRunner, are_graphs_enabled
from wardround.models.neural.image_loader import select_rows
from wardround.models.neural.network import Network, NetworkConfig, fork_seeded_rng
from wardround.progress import track_progress
from wardround.seeds import create_rng, derive_seed
from wardround.serialization import add_prefix
from wardround.study import Study

MIN_TRAINING_RECORDS = 4
DEFAULT_LEARNING_RATES = {"full": 1e-4, "lora": 3e-4, "frozen": 3e-4}
MODEL_PREFIX = "model"  # stored: the prefix of a network's weights in a state or an update
TRAINING_SEED_LABEL, DROPOUT_SEED_LABEL = "training", "dropout"  # stored


class TrainingConfig(NetworkConfig):
    """The settings of a network and of its training with AdamW. The default `learning_rate` depends on `tuning`."""

    local_epochs: int = Field(3, ge=1)
    batch_size: int = Field(16, ge=MIN_TRAINING_RECORDS)
    learning_rate: float | None = Field(None, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    clip_norm: float = Field(1.0, gt=0)
    balanced_sampler: bool = True

    @property
    def initial_learning_rate(self) -> float:
        return self.learning_rate or DEFAULT_LEARNING_RATES[self.tuning]

    def create_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """Create the optimizer of `parameters`."""
        return torch.optim.AdamW(
            parameters,
            self.initial_learning_rate,
            weight_decay=self.weight_decay,
            fused=True,
            capturable=are_graphs_enabled(),
        )

    def create_trainer(self, network: Network, site: Site, round_index: int = 0) -> "Trainer":
        """Create the trainer that implements these settings."""
        return Trainer(network, site, self, round_index)


class Trainer:
    """Trains `network` at one site for one round, with a new optimizer.

    Batches and dropout depend only on the study's seed, `round_index` and the site's name.
    """

    def __init__(self, network: Network, site: Site, settings: TrainingConfig, round_index: int = 0) -> None:
        self.network = network
        self.site = site
        self.settings = settings
        self.parameters = network.get_trainable_parameters()
        self.optimizer = settings.create_optimizer(self.parameters.values())
        self.epoch_count = self.step_count = 0
        self.training_seconds = 0.0
        self._seed = derive_seed(site.dataset.study.seed, TRAINING_SEED_LABEL, round_index, site.name)
        self._load_inputs = network.create_loader(site.dataset)
        self._graphs = GraphRunner(network.is_capturable)
        self._targets = torch.from_numpy(site.dataset.targets).to(get_device_config().device)

    def run_epochs(self) -> float:
        """Train for `local_epochs`, and return the mean loss of the last epoch."""
        return [self.run_epoch() for _ in range(self.settings.local_epochs)][-1]

    def run_epoch(self) -> float:
        """Train for one epoch, and return its mean loss. Raises `ConfigurationError` if the loss is not finite."""
        start_time = time.perf_counter()
        sample_batches = sample_balanced_batches if self.settings.balanced_sampler else sample_shuffled_batches
        rng = create_rng(self._seed, self.epoch_count)
        batches = sample_batches(self.site.dataset.targets, self.settings.batch_size, rng)
        losses = []
        self.network.train()
        with (
            fork_seeded_rng(derive_seed(self._seed, DROPOUT_SEED_LABEL, self.epoch_count)),
            track_progress(f"Training at {self.site.name}", len(batches)) as advance,
        ):
            for indices in batches:
                losses.append(self.run_step(indices))
                advance(1)
        self.epoch_count += 1
        loss = torch.stack(losses).mean().item()
        self.training_seconds += time.perf_counter() - start_time
        if not math.isfinite(loss):
            raise ConfigurationError(
                f"Training diverged at {self.site.name!r}: the loss is {loss}. "
                f"Set the method's learning_rate below {self.settings.initial_learning_rate:g}."
            )
        return loss

    def run_step(self, indices: np.ndarray) -> Tensor:
        """Take one optimizer step on the records at `indices` (batch,), and return the loss."""
        inputs = self._load_inputs(indices) | {"targets": select_rows(self._targets, indices)}
        self.step_count += 1
        return self._graphs.run(self._update_weights, self.optimizer.param_groups[0]["lr"], **inputs)

    def prepare_gradients(self) -> None:
        """Clip the gradients in place before the optimizer step. Methods that correct client drift extend this."""
        nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.clip_norm)

    def get_gradients(self) -> dict[str, Tensor]:
        """Return each parameter's gradient for modification in place. A missing gradient is set to zeros."""
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}

    def _update_weights(self, targets: Tensor, **inputs: Tensor) -> Tensor:
        loss = self.network.compute_loss(self.network.encode(inputs), targets)
        loss.backward()
        with torch.no_grad():
            self.prepare_gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class NeuralMethod[SettingsT: TrainingConfig](Method[SettingsT]):
    """A method in which each site trains a network on images and text."""

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        if study.extra_inputs:
            raise ConfigurationError(
                f"The method {self.name} reads only images and text, and the study also has the input "
                f"{min(study.extra_inputs)!r}. Remove it from extra_inputs, or choose closed-form."
            )

    def create_trainer(self, network: Network, state: ServerState, site: Site) -> Trainer:
        """Create the site's trainer for the round after `state`."""
        return self.settings.create_trainer(network, site, state.round)


def is_active(site: Site) -> bool:
    """Return whether `site` has enough records to train."""
    return len(site.dataset) >= MIN_TRAINING_RECORDS


def require_active_sites(active_count: int) -> None:
    """Raise `DataError` if no site trained."""
    if not active_count:
        raise DataError(f"No site has the {MIN_TRAINING_RECORDS} training records that this method needs. Add records.")


def get_prefixed_shapes(prefix: str, tensors: Tensors) -> Shapes:
    """Return the shape of each tensor, with `prefix` added to its name."""
    return {name: tensor.shape for name, tensor in add_prefix(prefix, tensors).items()}


def sample_shuffled_batches(targets: np.ndarray, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return ⌈records / batch_size⌉ index batches that contain each record once.

    Their sizes differ by at most 1, because BatchNorm cannot train on a last batch of one record.
    """
    return np.array_split(rng.permutation(len(targets)), math.ceil(len(targets) / batch_size))


def sample_balanced_batches(targets: np.ndarray, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return ⌈records / batch_size⌉ full index batches, filled round-robin by label. Rare labels are oversampled."""
    batch_count = math.ceil(len(targets) / batch_size)
    labels = rng.permutation(np.unique(targets))
    indices = np.empty(batch_count * batch_size, dtype=np.int64)
    for offset, label in enumerate(labels):
        slots, members = indices[offset :: len(labels)], np.flatnonzero(targets == label)
        permutations = [rng.permutation(members) for _ in range(len(slots) // len(members) + 1)]
        slots[:] = np.concatenate(permutations)[: len(slots)]
    return list(indices.reshape(batch_count, batch_size))
