"""The components of DAFL, DENSE and FedISCA. The method contract tests check that each student learns."""

import math

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax
from torch import nn

from wardround import Study
from wardround.errors import ConfigurationError
from wardround.methods.distillation import base as distilling
from wardround.methods.distillation.base import build_image_generator
from wardround.methods.distillation.fedisca import compute_total_variation
from wardround.methods.distillation.teachers import (
    TeacherEnsemble,
    TeacherOutput,
    compute_distillation_loss,
    get_batch_norm_layers,
)
from wardround.methods.protocol import Aggregate, ServerState
from wardround.methods.registry import build_method
from wardround.serialization import TensorFile, add_prefix

SMALL_RESNET = {"stem": "small", "channels": 2}


@pytest.fixture
def create_method(tiny_encoders):
    def build(name, text=None, **settings):
        image = {"encoder": tiny_encoders["image_encoder"], "size": 16}
        fields = {"method": {"name": name, **settings}, "privacy": {"level": "open"}}
        return build_method(Study(labels=("a", "b"), image=image, text=text, **fields))

    return build


@pytest.fixture
def teachers(create_method):
    method = create_method("dense", **SMALL_RESNET)
    return TeacherEnsemble([method.settings.build_network(method.study.replace(seed=seed)) for seed in (0, 1)])


@pytest.fixture
def images():
    return torch.randn(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def test_compute_distillation_loss_equals_scaled_kl_divergence():
    student, teacher = np.random.default_rng(0).normal(size=(2, 5, 4))
    expected = 9 * rel_entr(softmax(teacher / 3, axis=1), softmax(student / 3, axis=1)).sum(axis=1)
    np.testing.assert_allclose(compute_distillation_loss(torch.tensor(student), torch.tensor(teacher), 3), expected)


def test_statistics_loss_sums_over_layers_and_teachers(teachers, images):
    inputs = []
    layers = [layer for network in teachers.networks for layer in get_batch_norm_layers(network)]
    for layer in layers:
        layer.register_forward_hook(lambda _, arguments, __: inputs.append(arguments[0].float().numpy().copy()))
    output = teachers.compute_output(images)
    # Untrained layers expect a mean of 0 and a variance of 1.
    expected = sum(np.linalg.norm(x.mean((0, 2, 3))) + np.linalg.norm(x.var((0, 2, 3)) - 1) for x in inputs)
    assert len(inputs) == len(layers) == 40
    assert output.statistics_loss.item() == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(output.logits, sum(network.classify_images(images) for network in teachers.networks) / 2)


def test_statistics_loss_gradient_matches_autograd(create_method, images):
    dense = create_method("dense", **SMALL_RESNET, mixed_precision=False)
    teachers, terms = TeacherEnsemble([dense.settings.build_network(dense.study)]), []

    def record_term(layer, arguments):
        variance, mean = torch.var_mean(arguments[0], dim=(0, 2, 3), correction=0)
        terms.append(torch.dist(mean, layer.running_mean) + torch.dist(variance, layer.running_var))

    for layer in get_batch_norm_layers(teachers.networks[0]):
        layer.register_forward_pre_hook(record_term)
    [actual] = torch.autograd.grad(
        teachers.compute_output(images.requires_grad_()).statistics_loss, images, retain_graph=True
    )
    [expected] = torch.autograd.grad(sum(terms), images)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["dafl", "dense", "fedisca"])
@pytest.mark.slow
def test_resumed_distillation_equals_uninterrupted(create_method, tmp_path, monkeypatch, name):
    generator_settings = {} if name == "fedisca" else {"generator_width": 4}
    distiller = create_method(name, **SMALL_RESNET, **generator_settings, cycles=2, steps=2, synthetic_batch=4)
    weights = distiller.settings.build_network(distiller.study.replace(seed=1)).get_weights()
    total = Aggregate(
        ("ash",), parts={"ash": add_prefix("model", weights) | {"active": np.ones(1), "loss": np.ones(1)}}
    )
    expected = distiller.aggregate_updates(ServerState(), total).tensors
    distiller.checkpoint_directory, write, saved_cycles = tmp_path, TensorFile.write, []

    def write_and_interrupt(checkpoint, path, **options):
        write(checkpoint, path, **options)
        saved_cycles.append(checkpoint.header["cycles"])
        if len(saved_cycles) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(distilling, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(TensorFile, "write", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        distiller.aggregate_updates(ServerState(), total)
    np.testing.assert_equal(distiller.aggregate_updates(ServerState(), total).tensors, expected)
    assert saved_cycles == [1, 2]


@pytest.mark.parametrize(
    ("study_format", "size", "settings", "expected"),
    [
        (1, 224, {}, ("adam", 0.002, 512)),
        (2, 28, {}, ("sgd", 0.1, 512)),
        (2, 224, {}, ("sgd", 0.1, 50)),
        (2, 224, {"synthetic_batch": 8}, ("sgd", 0.1, 8)),
    ],
)
def test_dafl_defaults_depend_on_study_format_and_image_size(create_method, study_format, size, settings, expected):
    study = create_method("dafl", **settings).study
    actual = build_method(study.replace(format=study_format, image=dict(study.image) | {"size": size})).settings
    assert (actual.student_optimizer, actual.student_rate, actual.synthetic_batch) == expected


def test_copy_with_batch_statistics_is_stateless_and_independent(teachers, images):
    original_logits, adapted = teachers.compute_logits(images), teachers.copy_with_batch_statistics()
    adapted_logits = adapted.compute_logits(images)
    adapted.compute_logits(5 + 3 * images)
    assert torch.equal(adapted.compute_logits(images), adapted_logits) and not torch.allclose(
        adapted_logits, original_logits
    )
    assert torch.equal(teachers.compute_logits(images), original_logits)


def test_compute_total_variation_matches_known_value():
    assert compute_total_variation(torch.tensor([[[[0.0, 3.0], [4.0, 0.0]]]])).item() == pytest.approx(5 + 5 + 0 + 1)


def test_compute_generator_loss_matches_known_values(create_method):
    logits = torch.tensor([[0.8, 0.2], [0.2, 0.8]]).log()
    output = TeacherOutput(logits, activation=torch.tensor(2.0), statistics_loss=torch.tensor(3.0))
    assert create_method("dafl").compute_generator_loss(output).item() == pytest.approx(
        -math.log(0.8) - 0.2 + 5 * math.log10(0.5)
    )
    student_logits = torch.tensor([[0.6, 0.4], [0.8, 0.2]]).log()  # the student disagrees on the second image only
    expected = -math.log(0.8 * 0.2) / 2 + 3 - 0.6 * math.log(4) / 2
    assert create_method("dense").compute_generator_loss(
        output, student_logits, torch.tensor([0, 0])
    ).item() == pytest.approx(expected)


@pytest.mark.parametrize("size", [16, 28, 30])
def test_build_image_generator_supports_any_size(size):
    assert build_image_generator(5, size, 4, nn.Sigmoid())(torch.ones(2, 5)).shape == (2, 3, size, size)


def test_distillation_rejects_unsupported_study_before_training(create_method, tiny_encoders):
    with pytest.raises(ConfigurationError, match="BatchNorm"):
        create_method("fedisca").initialize_state(Aggregate())
    with pytest.raises(ConfigurationError, match="no text"):
        create_method("dense", text={"encoder": tiny_encoders["text_encoder"]})
    with pytest.raises(ConfigurationError, match="frozen"):
        create_method("dafl", tuning="frozen")
