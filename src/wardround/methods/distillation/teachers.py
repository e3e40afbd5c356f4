"""The sites' networks as one frozen ensemble, and the distillation loss."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

from wardround.models.neural.fedmme import FedMMENetwork

RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class TeacherOutput:
    """The ensemble's output for a batch.

    Attributes:
        logits: (batch, labels) E(x), the mean of the teachers' logits.
        activation: The mean absolute value of their last features.
        statistics_loss: R_BN, the sum over BatchNorm layers of ‖batch mean − running mean‖₂ and the same for variance.
    """

    logits: Tensor
    activation: Tensor
    statistics_loss: Tensor


class ChannelMoments(torch.autograd.Function):
    """E[x] and E[x²] per channel of several feature maps (batch, channels, rows, columns), concatenated in float32.

    The gradient is affine in x, so the backward pass is one kernel per map, and no float32 copy of a map is stored.
    """

    @staticmethod
    def forward(ctx: Any, *feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*feature_maps)
        ctx.counts = torch.cat([x.new_full(x.shape[1:2], x[:, 0].numel(), dtype=torch.float32) for x in feature_maps])
        sums = torch.cat([x.sum(dim=(0, 2, 3), dtype=torch.float32) for x in feature_maps])
        norms = torch.cat([torch.linalg.vector_norm(x, dim=(0, 2, 3), dtype=torch.float32) for x in feature_maps])
        return sums / ctx.counts, norms.square() / ctx.counts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        feature_maps = ctx.saved_tensors
        coefficients = (torch.stack([gradients[0], 2 * gradients[1]]) / ctx.counts).to(feature_maps[0].dtype)
        per_map = coefficients[:, None, :, None, None].split([x.shape[1] for x in feature_maps], dim=2)
        return tuple(
            torch.addcmul(offset, x, slope, out=torch.empty_like(x))
            for x, (offset, slope) in zip(feature_maps, per_map, strict=True)
        )


class TeacherEnsemble:
    """Image-only networks, which it freezes and sets to evaluation mode."""

    def __init__(self, networks: Sequence[FedMMENetwork]) -> None:
        self.networks = [network.eval().requires_grad_(False) for network in networks]
        self._layers = [layer for network in self.networks for layer in get_batch_norm_layers(network)]
        device = next(self.networks[0].parameters()).device
        widths = torch.tensor([layer.num_features for layer in self._layers], dtype=torch.long)
        self._layer_indices = torch.repeat_interleave(widths).to(device)

    @torch.no_grad()
    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Return the mean logits (batch, labels) for normalised images (batch, 3, size, size), without gradients."""
        return torch.stack([network.classify_images(inputs) for network in self.networks]).mean(dim=0)

    def compute_output(self, inputs: Tensor, *, statistics: bool = True) -> TeacherOutput:
        """Run the teachers with gradients to `inputs`. Without `statistics`, `statistics_loss` is 0."""
        feature_maps: dict[nn.Module, Tensor] = {}

        def record_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            feature_maps[layer] = arguments[0]

        hooks = [layer.register_forward_pre_hook(record_input) for layer in self._layers if statistics]
        features = [network.image_branch.extract_features(inputs) for network in self.networks]
        for hook in hooks:
            hook.remove()
        logits = torch.stack([network.head(vectors) for network, vectors in zip(self.networks, features, strict=True)])
        statistics_loss = self._compute_statistics_loss(feature_maps) if feature_maps else inputs.new_zeros(())
        return TeacherOutput(logits.mean(dim=0), torch.stack(features).abs().mean(), statistics_loss)

    def _compute_statistics_loss(self, feature_maps: dict[nn.Module, Tensor]) -> Tensor:
        mean, mean_square = ChannelMoments.apply(*(feature_maps[layer] for layer in self._layers))
        expected = [torch.cat([layer.get_buffer(name) for layer in self._layers]) for name in RUNNING_STATISTICS]
        errors = torch.stack([mean, mean_square - mean.square()]) - torch.stack(expected)
        squared_norms = errors.new_zeros(2, len(self._layers)).index_add(1, self._layer_indices, errors.square())
        return squared_norms.clamp_min(1e-30).sqrt().sum()

    def copy_with_batch_statistics(self) -> "TeacherEnsemble":
        """Return a copy whose BatchNorm layers normalise with each batch's own statistics."""
        copy = TeacherEnsemble(deepcopy(self.networks))
        for network in copy.networks:
            for layer in get_batch_norm_layers(network):
                layer.train()
        return copy


def get_batch_norm_layers(network: nn.Module) -> list[nn.BatchNorm2d]:
    """Return the BatchNorm layers of `network`, in module order."""
    return [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]


def compute_distillation_loss(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
    """Return T² KL(softmax(teacher / T) ‖ softmax(student / T)) (batch,), for logits (batch, labels)."""
    log_student, log_teacher = ((logits / temperature).log_softmax(dim=1) for logits in (student, teacher))
    return temperature**2 * kl_div(log_student, log_teacher, reduction="none", log_target=True).sum(dim=1)
