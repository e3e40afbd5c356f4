import math

import numpy as np
import pytest
import torch
from scipy.special import softmax

from wardround.models.neural.omnimed import compute_anti_collapse_loss, compute_entropy_penalty
from wardround.models.neural.pfin import compute_beta_nll


def compute_equation_2(logits, targets, weight):
    p = softmax(logits, axis=1)
    true, labels = p[np.arange(len(p)), targets], p.shape[1]
    smoothed = -0.95 * np.log(true) - 0.05 / labels * np.log(p).sum(axis=1)
    h = -(p.mean(axis=0) * np.log(p.mean(axis=0) + 1e-8)).sum() / np.log(labels)
    phi = (1 - h) * (1 - 8 / 3 * max(h - 0.7, 0))
    return ((1 - true) ** 2 * smoothed).mean() + weight * phi + 5 * max(p.max(axis=1).mean() - 0.9, 0)


def test_compute_entropy_penalty_matches_known_values():
    assert compute_entropy_penalty(torch.tensor([0, 0.7, 0.85, 1])).tolist() == pytest.approx([1, 0.3, 0.09, 0])


@pytest.mark.parametrize(("scale", "bias", "weight"), [(1, 0, 1), (1, 5, 1), (30, 0, 0), (3, 20, 0.5)])
def test_compute_anti_collapse_loss_and_gradient_match_equation(scale, bias, weight):
    rng = np.random.default_rng(0)
    logits, targets = scale * rng.normal(size=(16, 5)) + bias * np.eye(5)[0], rng.integers(5, size=16)
    tensor = torch.tensor(logits, requires_grad=True)
    loss = compute_anti_collapse_loss(tensor, torch.tensor(targets), weight)
    loss.backward()
    perturbation = 1e-6 * rng.normal(size=logits.shape)
    slope = (
        compute_equation_2(logits + perturbation, targets, weight)
        - compute_equation_2(logits - perturbation, targets, weight)
    ) / 2

    assert loss.item() == pytest.approx(compute_equation_2(logits, targets, weight))
    assert (tensor.grad.numpy() * perturbation).sum() == pytest.approx(slope, rel=1e-4)


def test_compute_beta_nll_detaches_variance_weight():
    mean, log_variance = torch.tensor([1.0], requires_grad=True), torch.tensor([math.log(4)], requires_grad=True)
    loss = compute_beta_nll(mean, log_variance, torch.tensor([2.0]), beta=0.5)
    loss.backward()
    assert loss.item() == pytest.approx(2 * 0.5 * (math.log(4) + 1 / 4))
    assert (mean.grad.item(), log_variance.grad.item()) == pytest.approx((-0.5, 0.75))
