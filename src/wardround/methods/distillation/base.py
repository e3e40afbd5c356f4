"""The base class of data-free distillation: the cycle loop, its checkpoints, and shared optimisation steps."""

import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, override

import torch
from pydantic import Field
from torch import Tensor, nn

from wardround.errors import ConfigurationError
from wardround.methods.distillation.teachers import TeacherEnsemble, get_batch_norm_layers
from wardround.methods.fedensemble import VotingMethod
from wardround.methods.protocol import Aggregate, ServerState
from wardround.methods.sgd import SgdTrainingConfig
from wardround.models.classifier import Classifier, Tensors
from wardround.models.neural.classifiers import NetworkClassifier, unpack_members
from wardround.models.neural.cuda_graphs import are_graphs_enabled
from wardround.models.neural.fedmme import FedMMENetwork
from wardround.models.neural.network import fork_seeded_rng
from wardround.progress import track_progress
from wardround.seeds import derive_seed
from wardround.serialization import TensorFile, add_prefix, strip_prefix
from wardround.study import Study, compute_json_digest

CHECKPOINT_INTERVAL_SECONDS = 60.0
MAX_SMALL_IMAGE_SIZE = 128
DISTILLATION_SEED_LABEL = "distillation"  # stored

type Stateful = nn.Module | torch.optim.Optimizer


class DistillationSettings(SgdTrainingConfig):
    """The coordinator runs `cycles` cycles of `steps` steps, each on `synthetic_batch` synthetic images."""

    cycles: int = Field(ge=1)
    steps: int = Field(ge=1)
    synthetic_batch: int = Field(ge=2)
    synthesis_rate: float = Field(gt=0)
    student_rate: float = Field(gt=0)
    temperature: float = Field(gt=0)


@dataclass(frozen=True)
class DistillationLoop:
    """`run_cycle(index)` trains the student. `state` has all that persists between cycles; its keys are stored."""

    run_cycle: Callable[[int], None]
    state: dict[str, Stateful]


class DistillationMethod[SettingsT: DistillationSettings](VotingMethod[SettingsT]):
    """Sites send whole networks, as for a vote. The model is the student's final state, with no model selection.

    Attributes:
        needs_batch_norm: Whether image synthesis reads the teachers' BatchNorm statistics.
        revised_defaults: Replace the defaults of the settings class from study format 2.
        large_image_defaults: The same, for images larger than `MAX_SMALL_IMAGE_SIZE`.
        checkpoint_directory: If set, the distillation writes checkpoints there and resumes from them.
    """

    needs_batch_norm: ClassVar[bool] = True
    revised_defaults: ClassVar[dict[str, Any]] = {}
    large_image_defaults: ClassVar[dict[str, Any]] = {"synthetic_batch": 50}

    checkpoint_directory: Path | None = None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        if study.text or not study.image:
            raise ConfigurationError(f"{self.name} synthesises only images. Use a study with images and no text.")
        if self.settings.tuning == "frozen":
            raise ConfigurationError(f'{self.name} does not support tuning = "frozen". Set tuning to "full" or "lora".')
        self.image_size = study.image.size
        if study.format >= 2:
            defaults = self.revised_defaults | (
                self.large_image_defaults if self.image_size > MAX_SMALL_IMAGE_SIZE else {}
            )
            unset = {name: value for name, value in defaults.items() if name not in study.method.settings}
            self.settings = self.settings.model_copy(update=unset)

    @abstractmethod
    def create_loop(self, teachers: TeacherEnsemble, student: FedMMENetwork) -> DistillationLoop:
        """Create the optimizers and the function that trains `student` for one cycle. Torch's generator is seeded."""

    @override
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        # Every party calls this before training, so an unsuitable encoder is rejected early.
        if self.needs_batch_norm and not get_batch_norm_layers(self._build_network()):
            raise ConfigurationError(
                f"{self.name} synthesises images from BatchNorm statistics, and the image encoder has none. "
                'Choose a ResNet, or set stem = "small".'
            )
        return super().initialize_state(enrollment)

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        ensemble = super().aggregate_updates(state, aggregate)
        teachers = TeacherEnsemble([self._build_network(weights) for weights in unpack_members(ensemble.tensors)])
        student = self._build_network().train()
        with fork_seeded_rng(derive_seed(self.study.seed, DISTILLATION_SEED_LABEL)):
            loop = self.create_loop(teachers, student)
        self._run_loop(loop, self._get_checkpoint_path(ensemble))
        return ServerState(ensemble.round, student.get_weights(), ensemble.info)

    @override
    def build_classifier(self, state: ServerState) -> Classifier:
        return NetworkClassifier(self.study, self.settings, state.tensors)

    def _run_loop(self, loop: DistillationLoop, checkpoint_path: Path | None) -> None:
        """Run the cycles after the checkpoint's. Each has its own seed, so resuming does not change the result."""
        first_cycle, save_time = 0, time.monotonic()
        if checkpoint_path and checkpoint_path.is_file():
            checkpoint = TensorFile.read(checkpoint_path, "checkpoint")
            _restore_state(loop.state, checkpoint.tensors)
            first_cycle = checkpoint.header["cycles"]
        with track_progress("Distilling", self.settings.cycles - first_cycle) as advance:
            for cycle in range(first_cycle, self.settings.cycles):
                with fork_seeded_rng(derive_seed(self.study.seed, DISTILLATION_SEED_LABEL, cycle)):
                    loop.run_cycle(cycle)
                if checkpoint_path and time.monotonic() - save_time >= CHECKPOINT_INTERVAL_SECONDS:
                    checkpoint = TensorFile("checkpoint", {"cycles": cycle + 1}, _export_state(loop.state))
                    checkpoint.write(checkpoint_path, private=True)
                    save_time = time.monotonic()
                advance(1)

    def _get_checkpoint_path(self, ensemble: ServerState) -> Path | None:
        if self.checkpoint_directory is None:
            return None
        key = compute_json_digest([self.study.protocol_fingerprint, TensorFile("state", {}, ensemble.tensors).checksum])
        return self.checkpoint_directory / f"{self.name}-student-{key[:16]}.safetensors"

    def _build_network(self, weights: Tensors | None = None) -> FedMMENetwork:
        network = self.settings.build_network(self.study, weights)
        assert isinstance(network, FedMMENetwork)
        return network


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """Take one step, computing gradients for this optimizer's tensors only. Returns the detached loss."""
    loss.backward(inputs=[tensor for group in optimizer.param_groups for tensor in group["params"]])
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def create_adam(tensors: list[Tensor], learning_rate: float, beta1: float = 0.9) -> torch.optim.Adam:
    """Create an Adam optimizer whose step can be captured in a CUDA graph."""
    return torch.optim.Adam(tensors, learning_rate, (beta1, 0.999), fused=True, capturable=are_graphs_enabled())


def reset_adam(optimizer: torch.optim.Adam) -> None:
    """Zero the moments and the step count in place, which keeps a captured graph valid."""
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()


def build_image_generator(
    latent_width: int, size: int, width: int, *output_layers: nn.Module, eps: float = 1e-5
) -> nn.Sequential:
    """Build the generator of DAFL and DENSE.

    Args:
        latent_width: The width of the input noise (batch, latent_width).
        size: The side length of the output (batch, 3, size, size).
        width: The channel count of the first feature maps.
        *output_layers: Applied after the last convolution.
        eps: The epsilon of the BatchNorm layers that follow a convolution.
    """
    side = size // 4
    return nn.Sequential(
        nn.Linear(latent_width, width * side**2),
        nn.Unflatten(1, (width, side, side)),
        nn.BatchNorm2d(width),
        nn.Upsample(size // 2),
        nn.Conv2d(width, width, 3, padding=1),
        nn.BatchNorm2d(width, eps),
        nn.LeakyReLU(0.2),
        nn.Upsample(size),
        nn.Conv2d(width, width // 2, 3, padding=1),
        nn.BatchNorm2d(width // 2, eps),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width // 2, 3, 3, padding=1),
        *output_layers,
    )


def _export_state(objects: Mapping[str, Stateful]) -> Tensors:
    """Return each module's `state_dict` and each optimizer's per-parameter state, prefixed with its name."""
    arrays: Tensors = {}
    for name, item in objects.items():
        state = item.state_dict()
        if isinstance(item, torch.optim.Optimizer):
            state = {
                f"{index}/{key}": value for index, values in state["state"].items() for key, value in values.items()
            }
        arrays |= add_prefix(name, {key: tensor.cpu().contiguous().numpy() for key, tensor in state.items()})
    return arrays


def _restore_state(objects: Mapping[str, Stateful], arrays: Tensors) -> None:
    """Load the output of `_export_state` into newly created `objects`."""
    for name, item in objects.items():
        state = {key: torch.tensor(array) for key, array in strip_prefix(name, arrays).items()}
        if isinstance(item, nn.Module):
            item.load_state_dict(state)
            continue
        for path, tensor in state.items():
            index, key = path.split("/")
            parameter = item.param_groups[0]["params"][int(index)]
            # A fused optimizer needs its moments in the parameter's memory format.
            is_moment = tensor.shape == parameter.shape
            item.state[parameter][key] = (
                torch.empty_like(parameter).copy_(tensor) if is_moment else tensor.to(parameter.device)
            )
