"""FedISCA (Kang et al., 2023)."""

from typing import Any, ClassVar, override

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from wardround.encoders.device import get_device_config
from wardround.methods.distillation.base import (
    DistillationLoop,
    DistillationMethod,
    DistillationSettings,
    create_adam,
    reset_adam,
    step_optimizer,
)
from wardround.methods.distillation.teachers import TeacherEnsemble, compute_distillation_loss
from wardround.methods.sgd import decay_learning_rate
from wardround.models.neural.augmentation import roll_randomly
from wardround.models.neural.cuda_graphs import GraphRunner
from wardround.models.neural.fedmme import FedMMENetwork


class FedIscaSettings(DistillationSettings):
    """The defaults are for 28 px images."""

    cycles: int = Field(100, ge=1)
    steps: int = Field(500, ge=1)
    synthetic_batch: int = Field(256, ge=2)
    synthesis_rate: float = Field(0.05, gt=0)
    student_rate: float = Field(1e-3, gt=0)
    temperature: float = Field(20.0, gt=0)
    statistics_weight: float = Field(10.0, ge=0)
    smoothness_weight: float = Field(2.5e-5, ge=0)
    jitter: int = Field(2, ge=0)


class FedIsca(DistillationMethod[FedIscaSettings]):
    """Images are optimised from noise, and the student trains on every intermediate batch.

    Its target moves linearly from the noise-adapted teachers to the original ones. The adapted teachers normalise with
    each batch's own statistics, so the intermediate batches need not be stored and replayed to them first.
    """

    name = "fedisca"
    settings_class = FedIscaSettings
    large_image_defaults: ClassVar[dict[str, Any]] = {"steps": 1000, "synthetic_batch": 50, "jitter": 30}

    @override
    def create_loop(self, teachers: TeacherEnsemble, student: FedMMENetwork) -> DistillationLoop:
        settings, adapted, device = self.settings, teachers.copy_with_batch_statistics(), get_device_config().device
        images = torch.empty(
            settings.synthetic_batch, 3, self.image_size, self.image_size, device=device, requires_grad=True
        )
        targets = torch.arange(settings.synthetic_batch, device=device) % len(self.study.labels)
        image_optimizer = create_adam([images], settings.synthesis_rate)
        student_optimizer = settings.create_optimizer(student.get_trainable_parameters().values())
        synthesis_graphs, student_graphs = GraphRunner(student.is_capturable), GraphRunner(student.is_capturable)

        def update_images() -> Tensor:
            """Take one step on CE(E(x), y) + λ R_BN + μ TV."""
            rolled = roll_randomly(images, settings.jitter)
            output = teachers.compute_output(rolled)
            priors = (
                settings.statistics_weight * output.statistics_loss
                + settings.smoothness_weight * compute_total_variation(rolled)
            )
            return step_optimizer(image_optimizer, cross_entropy(output.logits, targets) + priors)

        def update_student(weight: Tensor) -> Tensor:
            inputs = images.detach()
            logits = student.classify_images(inputs)
            adapted_loss, original_loss = (
                compute_distillation_loss(logits, ensemble.compute_logits(inputs), settings.temperature)
                for ensemble in (adapted, teachers)
            )
            return step_optimizer(student_optimizer, torch.lerp(adapted_loss, original_loss, weight).mean())

        def run_cycle(cycle: int) -> None:
            learning_rate = decay_learning_rate(settings.student_rate, cycle, settings.cycles)
            student_optimizer.param_groups[0]["lr"] = learning_rate
            images.detach().normal_()
            reset_adam(image_optimizer)
            for weight in torch.arange(settings.steps, device=device) / settings.steps:
                synthesis_graphs.run(update_images)
                student_graphs.run(update_student, learning_rate, weight=weight)

        return DistillationLoop(run_cycle, {"student": student, "student_optimizer": student_optimizer})


def compute_total_variation(images: Tensor) -> Tensor:
    """Return the sum of the L2 norms of the horizontal, vertical and two diagonal differences between pixels."""
    return (
        torch.dist(images[..., :, 1:], images[..., :, :-1])
        + torch.dist(images[..., 1:, :], images[..., :-1, :])
        + torch.dist(images[..., 1:, 1:], images[..., :-1, :-1])
        + torch.dist(images[..., 1:, :-1], images[..., :-1, 1:])
    )
