"""The base class of the papers' networks: the interface that training, averaging and voting use."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.device import get_device_config
from wardround.encoders.pretrained import build_pretrained_encoders
from wardround.errors import FileFormatError, format_list
from wardround.models.classifier import Tensors
from wardround.models.neural.branches import Branch, InputLoader, TuningConfig
from wardround.models.neural.cuda_graphs import are_graphs_enabled
from wardround.models.neural.image_loader import select_rows
from wardround.seeds import derive_seed
from wardround.study import Study

PREDICTION_BATCH_SIZE, CUDA_PREDICTION_BATCH_SIZE = 32, 128
INITIAL_WEIGHTS_SEED_LABEL = "initial weights"  # stored: every party must draw the same weights


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed torch's generators inside the block, and restore their state afterwards."""
    accelerators = range(torch.accelerator.device_count())
    with torch.random.fork_rng(devices=accelerators):
        # Seeding an absent device type takes as long as a training step.
        (torch if accelerators else torch.default_generator).manual_seed(seed)
        yield


@dataclass(frozen=True)
class FeatureBatch:
    """The encoder output (batch, width) of each input, and which records have a note (batch,)."""

    features: dict[str, Tensor]
    has_note: Tensor


class NetworkConfig(TuningConfig):
    """The settings that define a network. A saved model identifies their class by `family`."""

    family: ClassVar[str]

    @abstractmethod
    def create_module(self, study: Study) -> "Network":
        """Construct the network with torch's current generator and default device."""

    def build_network(self, study: Study, weights: Tensors | None = None) -> "Network":
        """Return the network on the compute device, with `weights` or else initialised from the study's seed."""
        with fork_seeded_rng(derive_seed(study.seed, INITIAL_WEIGHTS_SEED_LABEL)):
            network = self.create_module(study)
        if weights is not None:
            network.load_weights(weights)
        device = get_device_config().device
        memory_format = torch.channels_last if device.type == "cuda" else torch.preserve_format
        for layer in network.to(device).modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=memory_format)
        return network


class Network(nn.Module):
    """The study's encoders. A subclass adds layers, and a `forward` from a `FeatureBatch` to logits (batch, labels)."""

    has_static_control_flow: ClassVar[bool] = True  # whether `forward` and the loss never branch on a tensor's value

    def __init__(self, study: Study, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        backends = build_pretrained_encoders(study)
        branches = {name: config.create_branch(backend, study.format) for name, backend in backends.items()}
        self.widths = {name: branch.width for name, branch in branches.items()}
        self.branches = nn.ModuleDict(branches)

    @property
    def is_capturable(self) -> bool:
        """Whether CUDA graphs are enabled and this network's training step can be captured in one."""
        branches = self._get_branches().values()
        is_static = self.has_static_control_flow and all(branch.is_capturable for branch in branches)
        return is_static and are_graphs_enabled()

    def create_loader(self, dataset: EncodedDataset) -> InputLoader:
        """Return the function from record indices (batch,) to the inputs of `encode`."""
        loaders = [branch.create_loader(dataset) for branch in self._get_branches().values()]
        has_note = torch.from_numpy(dataset.get_presence("text")).to(get_device_config().device)

        def load_inputs(indices: np.ndarray) -> dict[str, Tensor]:
            inputs = {name: tensor for load in loaders for name, tensor in load(indices).items()}
            return inputs | {"has_note": select_rows(has_note, indices)}

        return load_inputs

    def encode(self, inputs: dict[str, Tensor]) -> FeatureBatch:
        """Run the encoders on a loaded batch."""
        features = {name: branch.encode(inputs) for name, branch in self._get_branches().items()}
        return FeatureBatch(features, inputs["has_note"])

    def compute_loss(self, batch: FeatureBatch, targets: Tensor) -> Tensor:
        """Return the scalar training loss for the label indices `targets` (batch,)."""
        return cross_entropy(self(batch), targets)

    @torch.no_grad()
    def map_batches(self, dataset: EncodedDataset, function: Callable[[FeatureBatch], Tensor]) -> Tensor:
        """Apply `function` to each batch of `dataset` in evaluation mode. Returns (records, ...) on the CPU."""
        self.eval()
        load_inputs = self.create_loader(dataset)
        batch_size = CUDA_PREDICTION_BATCH_SIZE if get_device_config().device.type == "cuda" else PREDICTION_BATCH_SIZE
        batches = np.split(np.arange(len(dataset)), range(batch_size, len(dataset), batch_size))
        return torch.cat([function(self.encode(load_inputs(indices))) for indices in batches]).cpu()

    def predict_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        """Return (records, labels) float64."""
        if not len(dataset):
            return np.empty((0, len(dataset.study.labels)))
        return self.map_batches(dataset, self).double().softmax(dim=1).numpy()

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require gradients, by name."""
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def get_weights(self) -> Tensors:
        """Return a copy of the trainable parameters and persistent buffers, such as BatchNorm's statistics."""
        tensors = self._get_mutable_tensors()
        return {name: tensor.detach().to("cpu", copy=True).contiguous().numpy() for name, tensor in tensors.items()}

    @torch.no_grad()
    def load_weights(self, weights: Tensors) -> None:
        """Load the output of `get_weights`, or raise `FileFormatError` if a name or shape differs."""
        tensors = self._get_mutable_tensors()
        mismatches = sorted(tensors.keys() ^ weights.keys()) or [
            name for name, tensor in tensors.items() if tensor.shape != weights[name].shape
        ]
        if mismatches:
            raise FileFormatError(
                f"The weights do not match the study's network in the tensors {format_list(mismatches, 3)}. "
                "Use the study, and the versions of wardround and transformers, that they were trained with."
            )
        for name, tensor in tensors.items():
            tensor.copy_(torch.tensor(weights[name]))

    def _get_branches(self) -> dict[str, Branch]:
        return {name: branch for name, branch in self.branches.items() if isinstance(branch, Branch)}

    def _get_mutable_tensors(self) -> dict[str, Tensor]:
        persistent_names = self.state_dict().keys()
        buffers = {name: buffer for name, buffer in self.named_buffers() if name in persistent_names}
        return {**self.get_trainable_parameters(), **buffers}
