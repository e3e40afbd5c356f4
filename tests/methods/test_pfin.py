import numpy as np
import pytest
import torch
from scipy.special import softmax

from tests.support.neural_networks import build_test_method, read_site_datasets
from wardround.errors import ConfigurationError
from wardround.methods.protocol import Aggregate, Site
from wardround.methods.registry import build_method
from wardround.methods.training import Trainer
from wardround.serialization import strip_prefix
from wardround.study import Study
from wardround.transports.in_process import run_federation


def find_modules_with_gradients(network, loss):
    network.zero_grad()
    loss.backward()
    names = (name for name, value in network.named_parameters() if value.grad is not None and value.grad.any())
    return {name.split(".")[name.startswith("projections")] for name in names}


@pytest.mark.parametrize(("rule", "balance"), [("fed-uq-avg", 0.6), ("beta-nll", 0)])
def test_pfin_aggregates_with_paper_weights_and_renormalises_imputer(clinics, tiny_encoders, rule, balance):
    settings = {"missing_text": rule, "rounds": 1, "local_epochs": 1, "learning_rate": 1e-3}
    method = build_test_method(tiny_encoders, "pfin", **settings)
    sites = read_site_datasets(clinics, method, ash=48, elm=8, fir=24)
    networks = {name: method.settings.build_network(method.study) for name in sites}
    for name, network in networks.items():
        Trainer(network, Site(name, sites[name]), method.settings).run_epochs()
    confidences = softmax([-network.compute_uncertainty(sites[name]) / 0.2 for name, network in networks.items()])
    weights = (1 - balance) * np.array([48, 8, 24]) / 80 + balance * confidences
    local = [network.get_weights() for network in networks.values()]

    assert np.ptp(confidences) > 0.05
    for name, tensor in strip_prefix("model", run_federation(method, sites).state.tensors).items():
        site_weights = weights * [1, 1, not name.startswith("imputer.")]
        np.testing.assert_allclose(
            tensor, np.average([site[name] for site in local], axis=0, weights=site_weights), atol=1e-6
        )


@pytest.mark.parametrize("rule", ["zero", "fin", "beta-nll"])
def test_compute_loss_isolates_imputer_gradients(clinics, tiny_encoders, rule):
    method = build_test_method(tiny_encoders, "pfin", missing_text=rule)
    network, sites = (
        method.settings.build_network(method.study).eval(),
        read_site_datasets(clinics, method, ash=8, fir=8),
    )
    with_notes, without_notes = (
        network.encode(network.create_loader(dataset)(np.arange(8))) for dataset in sites.values()
    )
    targets = torch.arange(8) % 3

    assert find_modules_with_gradients(network, network.compute_loss(without_notes, targets)) == {"image", "head"}
    assert find_modules_with_gradients(network, torch.nn.functional.cross_entropy(network(with_notes), targets)) == {
        "image",
        "text",
        "head",
    }
    baseline_gradient = network.projections["text"].weight.grad.clone()
    assert ("imputer" in find_modules_with_gradients(network, network.compute_loss(with_notes, targets))) == (
        rule != "zero"
    )
    torch.testing.assert_close(network.projections["text"].weight.grad, baseline_gradient)


@pytest.mark.parametrize("rule", ["zero", "fin", "beta-nll"])
def test_forward_imputes_missing_note_by_rule(clinics, tiny_encoders, rule):
    method = build_test_method(tiny_encoders, "pfin", missing_text=rule)
    network, recorded = method.settings.build_network(method.study), []
    network.head.register_forward_pre_hook(lambda _, inputs: recorded.extend(inputs[0].chunk(2, dim=1)))
    network.predict_probabilities(read_site_datasets(clinics, method, fir=4)["fir"])
    image, text = recorded
    expected = torch.zeros_like(text) if rule == "zero" else network.imputer.mean(network.imputer.encode_image(image))
    if rule == "beta-nll":
        expected = expected / (1 + network.imputer.log_variance(network.imputer.encode_image(image)).exp())
    torch.testing.assert_close(image.norm(dim=1), torch.full((4,), 16.0))
    torch.testing.assert_close(text, expected)


def test_pfin_leaves_imputer_unchanged_without_notes(clinics, tiny_encoders):
    method = build_test_method(tiny_encoders, "pfin", rounds=1, local_epochs=1)
    state = run_federation(method, read_site_datasets(clinics, method, fir=8)).state
    start = method.initialize_state(Aggregate())
    np.testing.assert_array_equal(state.tensors["model/imputer.query"], start.tensors["model/imputer.query"])


def test_pfin_rejects_image_only_study(tiny_encoders):
    with pytest.raises(ConfigurationError, match="needs both"):
        build_test_method(tiny_encoders, "pfin", modalities=["image"])


def test_fed_uq_avg_never_runs_masked(consortium):
    study = Study.load(consortium("masked", enroll=False, method="pfin").study)
    method = build_method(study)
    assert not any("confiden" in name for name in method.get_update_shapes(method.initialize_state(Aggregate())))
    with pytest.raises(ConfigurationError, match="cannot run masked"):
        build_method(study.replace(method={"name": "pfin", "missing_text": "fed-uq-avg"}))
