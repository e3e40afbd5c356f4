"""DAFL (Chen et al., 2019), with the sites' ensemble as its teacher."""

import math
from typing import Any, ClassVar, Literal, override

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
    step_optimizer,
)
from wardround.methods.distillation.teachers import TeacherEnsemble, TeacherOutput, compute_distillation_loss
from wardround.models.neural.cuda_graphs import GraphRunner
from wardround.models.neural.fedmme import FedMMENetwork

LATENT_WIDTH = 100
BATCH_NORM_EPS = 0.8


class DaflSettings(DistillationSettings):
    """These defaults are the reference's for LeNet. From study format 2, `Dafl.revised_defaults` replace some."""

    student_optimizer: Literal["adam", "sgd"] = "adam"
    cycles: int = Field(200, ge=1)
    steps: int = Field(120, ge=1)
    synthetic_batch: int = Field(512, ge=2)
    synthesis_rate: float = Field(0.2, gt=0)
    student_rate: float = Field(2e-3, gt=0)
    generator_width: int = Field(128, ge=2)
    temperature: float = Field(1.0, gt=0)
    one_hot_weight: float = Field(1.0, ge=0)
    activation_weight: float = Field(0.1, ge=0)
    entropy_weight: float = Field(5.0, ge=0)


class Dafl(DistillationMethod[DaflSettings]):
    """A generator maximises the teachers' confidence, and the student trains on each batch that it generates."""

    name = "dafl"
    settings_class = DaflSettings
    needs_batch_norm = False
    # The reference's settings for a ResNet student.
    revised_defaults: ClassVar[dict[str, Any]] = {
        "student_optimizer": "sgd",
        "student_rate": 0.1,
        "synthesis_rate": 0.02,
        "one_hot_weight": 0.05,
        "activation_weight": 0.01,
    }

    @override
    def create_loop(self, teachers: TeacherEnsemble, student: FedMMENetwork) -> DistillationLoop:
        settings, device = self.settings, get_device_config().device
        output_layers = (nn.Tanh(), nn.BatchNorm2d(3, affine=False))
        generator = build_image_generator(
            LATENT_WIDTH, self.image_size, settings.generator_width, *output_layers, eps=BATCH_NORM_EPS
        ).to(device)
        generator_optimizer = create_adam([*generator.parameters()], settings.synthesis_rate)
        uses_sgd, parameters = settings.student_optimizer == "sgd", student.get_trainable_parameters().values()
        optimizer = (
            settings.create_optimizer(parameters) if uses_sgd else create_adam([*parameters], settings.student_rate)
        )
        graphs = GraphRunner(student.is_capturable)

        def update_networks() -> Tensor:
            inputs = generator(torch.randn(settings.synthetic_batch, LATENT_WIDTH, device=device))
            output = teachers.compute_output(inputs, statistics=False)
            step_optimizer(generator_optimizer, self.compute_generator_loss(output))
            losses = compute_distillation_loss(
                student.classify_images(inputs.detach()), output.logits.detach(), settings.temperature
            )
            return step_optimizer(optimizer, losses.mean())

        def run_cycle(cycle: int) -> None:
            # The reference divides SGD's rate by 10 after 40% of the cycles, and again after 80%.
            learning_rate = settings.student_rate * 0.1 ** (5 * cycle // (2 * settings.cycles) if uses_sgd else 0)
            optimizer.param_groups[0]["lr"] = learning_rate
            for _ in range(settings.steps):
                graphs.run(update_networks, learning_rate)

        modules = {"student": student, "generator": generator}
        optimizers = {"student_optimizer": optimizer, "generator_optimizer": generator_optimizer}
        return DistillationLoop(run_cycle, {**modules, **optimizers})

    def compute_generator_loss(self, output: TeacherOutput) -> Tensor:
        """Return oh CE(E(x), argmax E(x)) − a mean |f(x)| + ie Σ_c p̄_c log₁₀ p̄_c, with p̄ the mean softmax."""
        settings, logits = self.settings, output.logits
        log_mean = logits.log_softmax(dim=1).logsumexp(dim=0) - math.log(len(logits))
        return (
            settings.one_hot_weight * cross_entropy(logits, logits.argmax(dim=1))
            - settings.activation_weight * output.activation
            + settings.entropy_weight * (log_mean.exp() * log_mean).sum() / math.log(10)
        )
