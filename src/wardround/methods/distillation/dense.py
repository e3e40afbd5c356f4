"""DENSE (Zhang et al., 2022)."""

from collections.abc import Callable
from typing import override

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from wardround.encoders.device import get_device_config
from wardround.methods.distillation.base import (
    DistillationLoop,
    DistillationMethod,
    DistillationSettings,
    build_image_generator,
    create_adam,
    reset_adam,
    step_optimizer,
)
from wardround.methods.distillation.teachers import TeacherEnsemble, TeacherOutput, compute_distillation_loss
from wardround.models.neural.augmentation import shift_and_flip
from wardround.models.neural.cuda_graphs import GraphRunner
from wardround.models.neural.fedmme import FedMMENetwork

LATENT_WIDTH = 256
CROP_MARGIN = 4


class DenseSettings(DistillationSettings):
    cycles: int = Field(200, ge=1)
    steps: int = Field(30, ge=1)
    synthetic_batch: int = Field(256, ge=2)
    synthesis_rate: float = Field(1e-3, gt=0)
    student_rate: float = Field(5e-3, gt=0)
    generator_width: int = Field(128, ge=2)
    temperature: float = Field(20.0, gt=0)
    statistics_weight: float = Field(1.0, ge=0)
    boundary_weight: float = Field(1.0, ge=0)


class Dense(DistillationMethod[DenseSettings]):
    """In each cycle, a reinitialised generator adds a batch to a pool, and the student trains for one epoch on it."""

    name = "dense"
    settings_class = DenseSettings

    @override
    def create_loop(self, teachers: TeacherEnsemble, student: FedMMENetwork) -> DistillationLoop:
        settings, device, batch_size = self.settings, get_device_config().device, self.settings.synthetic_batch
        synthesize_batch = self._create_synthesizer(teachers, student)
        optimizer = torch.optim.SGD(
            student.get_trainable_parameters().values(), settings.student_rate, momentum=0.9, fused=True
        )
        graphs = GraphRunner(student.is_capturable)
        pool = torch.zeros(
            settings.cycles * batch_size, 3, self.image_size, self.image_size, dtype=torch.uint8, device=device
        )
        pool_module = nn.Module()
        pool_module.register_buffer("images", pool)

        def update_student(indices: Tensor) -> Tensor:
            inputs = student.image_branch.normalize_images(shift_and_flip(pool[indices] / 255, CROP_MARGIN))
            losses = compute_distillation_loss(
                student.classify_images(inputs), teachers.compute_logits(inputs), settings.temperature
            )
            return step_optimizer(optimizer, losses.mean())

        def run_cycle(cycle: int) -> None:
            student.eval()
            pool[cycle * batch_size : (cycle + 1) * batch_size] = (255 * synthesize_batch()).round().byte()
            student.train()
            for indices in torch.randperm((cycle + 1) * batch_size).to(device).split(batch_size):
                graphs.run(update_student, indices=indices)

        return DistillationLoop(run_cycle, {"student": student, "student_optimizer": optimizer, "pool": pool_module})

    def compute_generator_loss(self, output: TeacherOutput, student_logits: Tensor, targets: Tensor) -> Tensor:
        """Return CE(E(x), y) + λ₁ R_BN − λ₂ mean [argmax S ≠ argmax E] KL(E ‖ S), where S is `student_logits`."""
        disagrees = student_logits.argmax(dim=1) != output.logits.argmax(dim=1)
        return (
            cross_entropy(output.logits, targets)
            + self.settings.statistics_weight * output.statistics_loss
            - self.settings.boundary_weight
            * (disagrees * compute_distillation_loss(student_logits, output.logits)).mean()
        )

    def _create_synthesizer(self, teachers: TeacherEnsemble, student: FedMMENetwork) -> Callable[[], Tensor]:
        """Return a function that fits a new generator and returns its lowest-loss batch (batch, 3, size, size)."""
        settings, device = self.settings, get_device_config().device
        generator = build_image_generator(LATENT_WIDTH, self.image_size, settings.generator_width, nn.Sigmoid()).to(
            device
        )
        noise = torch.empty(settings.synthetic_batch, LATENT_WIDTH, device=device, requires_grad=True)
        optimizer = create_adam([*generator.parameters(), noise], settings.synthesis_rate, beta1=0.5)
        best_images = torch.zeros(settings.synthetic_batch, 3, self.image_size, self.image_size, device=device)
        min_loss = torch.zeros((), device=device)
        graphs = GraphRunner(student.is_capturable)

        def update_generator(targets: Tensor) -> Tensor:
            images = generator(noise)
            inputs = student.image_branch.normalize_images(shift_and_flip(images, CROP_MARGIN))
            loss = step_optimizer(
                optimizer,
                self.compute_generator_loss(teachers.compute_output(inputs), student.classify_images(inputs), targets),
            )
            best_images.copy_(torch.where(loss < min_loss, images.detach(), best_images))
            return min_loss.copy_(torch.minimum(loss, min_loss))

        def synthesize_batch() -> Tensor:
            generator.apply(_initialize_layer)
            noise.detach().normal_()
            min_loss.fill_(torch.inf)
            reset_adam(optimizer)
            targets = torch.randint(len(self.study.labels), (settings.synthetic_batch,), device=device)
            for _ in range(settings.steps):
                graphs.run(update_generator, targets=targets)
            return best_images

        return synthesize_batch


def _initialize_layer(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.Linear | nn.BatchNorm2d):
        layer.reset_parameters()
        nn.init.normal_(layer.weight, mean=float(isinstance(layer, nn.BatchNorm2d)), std=0.02)
