"""FedAvg, FedProx, SCAFFOLD and FedEnsemble, against networks that the tests train and combine directly."""

import numpy as np
import pytest
import torch

from tests.support.neural_networks import build_test_method, collect_update, read_site_datasets, sum_updates
from tests.support.resnets import write_resnet
from wardround.errors import ConfigurationError, DataError, ProtocolError
from wardround.methods.protocol import Aggregate, Site
from wardround.methods.registry import build_method
from wardround.methods.training import Trainer
from wardround.serialization import strip_prefix
from wardround.transports.in_process import run_federation

SMALL = {"modalities": ["image"], "local_epochs": 1}


def train_locally(method, name, dataset):
    network = method.settings.build_network(method.study)
    return Trainer(network, Site(name, dataset), method.settings).run_epochs(), network.get_weights()


def run_backward(trainer, extra=lambda: 0):
    """Compute the loss's gradients on a fixed batch, without dropout."""
    network, dataset = trainer.network.eval(), trainer.site.dataset
    network.zero_grad()
    batch = network.encode(network.create_loader(dataset)(np.arange(8)))
    (network.compute_loss(batch, torch.from_numpy(dataset.targets[:8])) + extra()).backward()


def get_prepared_gradients(trainer, prepare):
    with torch.no_grad():
        prepare(trainer)
    return {name: gradient.clone() for name, gradient in trainer.get_gradients().items()}


@pytest.mark.parametrize("level", ["open", "masked"])
def test_fedavg_averages_parameters_and_buffers_by_record_count(clinics, tiny_encoders, tmp_path, level):
    encoders = tiny_encoders | {"image_encoder": write_resnet(tmp_path, (4, 8))}
    method = build_test_method(encoders, level=level, rounds=1, tuning="full", **SMALL)
    sites = read_site_datasets(clinics, method, ash=50, elm=4, fir=3)
    (ash_loss, ash_tensors), (elm_loss, elm_tensors) = (
        train_locally(method, name, sites[name]) for name in ("ash", "elm")
    )
    start, outcome = strip_prefix("model", method.initialize_state(Aggregate()).tensors), run_federation(method, sites)
    model = strip_prefix("model", outcome.state.tensors)

    counters = [name for name in model if name.endswith("num_batches_tracked")]
    assert counters
    assert {(model[name].dtype.name, model[name].item()) for name in counters} == {("int64", round(204 / 57))}
    assert any("running_var" in name and not np.allclose(model[name], start[name]) for name in model)
    for name in model.keys() - counters:
        np.testing.assert_allclose(
            model[name], (50 * ash_tensors[name] + 4 * elm_tensors[name] + 3 * start[name]) / 57, atol=1e-6
        )
    assert outcome.rounds[0]["active_sites"] == 2
    assert outcome.rounds[0]["training_loss"] == pytest.approx((50 * ash_loss + 4 * elm_loss) / 54)


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "pfin", "fedensemble"])
def test_run_federation_rejects_study_without_active_site(clinics, tiny_encoders, name):
    method = build_test_method(tiny_encoders, name)
    with pytest.raises(DataError, match="No site has the 4 training records"):
        run_federation(method, read_site_datasets(clinics, method, ash=3, elm=0))


def test_aggregate_updates_rejects_different_initial_weights(clinics, tiny_encoders):
    method, other_method = (build_test_method(tiny_encoders, seed=seed, **SMALL) for seed in (0, 1))
    sites, state = read_site_datasets(clinics, method, ash=8, elm=8), method.initialize_state(Aggregate())
    starts = {"ash": state, "elm": other_method.initialize_state(Aggregate())}
    updates = {name: collect_update(method, starts[name], name, sites[name])[0] for name in sites}
    with pytest.raises(ProtocolError):
        method.aggregate_updates(state, sum_updates(updates))


def test_fedprox_adds_proximal_gradient_before_clipping(clinics, tiny_encoders):
    method = build_test_method(tiny_encoders, "fedprox", mu=5.0, **SMALL)
    network, state = method.settings.build_network(method.study), method.initialize_state(Aggregate())
    trainer = method.create_trainer(network, state, Site("ash", read_site_datasets(clinics, method, ash=20)["ash"]))
    trainer.run_epochs()
    start = {name: torch.tensor(tensor) for name, tensor in strip_prefix("model", state.tensors).items()}

    run_backward(
        trainer, lambda: 5.0 / 2 * sum(((value - start[name]) ** 2).sum() for name, value in trainer.parameters.items())
    )
    expected = get_prepared_gradients(trainer, Trainer.prepare_gradients)
    run_backward(trainer)
    torch.testing.assert_close(get_prepared_gradients(trainer, type(trainer).prepare_gradients), expected)


def test_scaffold_control_is_mean_clipped_gradient(clinics, tiny_encoders):
    method = build_test_method(tiny_encoders, "scaffold", **SMALL)
    sites, state = read_site_datasets(clinics, method, ash=40, elm=12, fir=2), method.initialize_state(Aggregate())
    steps = {name: collect_update(method, state, name, dataset) for name, dataset in sites.items()}
    state = method.aggregate_updates(state, sum_updates({name: update for name, (update, _) in steps.items()}))
    server_control, client_controls = (
        strip_prefix("control", state.tensors),
        {name: client_state for name, (_, client_state) in steps.items()},
    )

    assert 0.01 < np.sqrt(sum((tensor**2).sum() for tensor in client_controls["ash"].values())) <= 1
    for name, control in server_control.items():
        np.testing.assert_allclose(
            sum(len(sites[k]) * (control - client_controls[k][name]) for k in sites), 0, atol=1e-5
        )

    trainer = method.create_trainer(
        method.build_classifier(state).network, state, Site("elm", sites["elm"], client_controls["elm"])
    )
    run_backward(trainer)
    clipped = get_prepared_gradients(trainer, Trainer.prepare_gradients)
    run_backward(trainer)
    scaffold_probabilities, trainer.step_count = get_prepared_gradients(trainer, type(trainer).prepare_gradients), 1
    for name, gradient in clipped.items():
        np.testing.assert_allclose(
            scaffold_probabilities[name],
            gradient.numpy() + server_control[name] - client_controls["elm"][name],
            atol=1e-6,
        )
        np.testing.assert_allclose(trainer.compute_control()[name], gradient, atol=1e-7)


def test_scaffold_equals_fedavg_with_one_site(clinics, tiny_encoders):
    methods = [build_test_method(tiny_encoders, name, rounds=3, **SMALL) for name in ("fedavg", "scaffold")]
    site_datasets = read_site_datasets(clinics, methods[0], ash=32)
    fedavg_probabilities, scaffold_probabilities = (
        run_federation(method, site_datasets).model.compute_probabilities(site_datasets["ash"]) for method in methods
    )
    np.testing.assert_allclose(fedavg_probabilities, scaffold_probabilities, atol=1e-4)


def test_fedensemble_members_are_active_sites_local_networks(clinics, tiny_encoders):
    method = build_test_method(tiny_encoders, "fedensemble", **SMALL)
    sites = read_site_datasets(clinics, method, elm=8, ash=20, fir=3)
    outcome = run_federation(method, sites)
    assert outcome.rounds[0]["active_sites"] == 2
    for member, name in zip(outcome.model.classifier.members, ("ash", "elm"), strict=True):
        np.testing.assert_equal(member, train_locally(method, name, sites[name])[1])


@pytest.mark.parametrize("name", ["fedavg", "fedensemble"])
@pytest.mark.parametrize(("settings", "expected"), [({}, "omnimed"), ({"recipe": "fedmme"}, "fedmme")])
def test_build_method_selects_network_by_recipe(tiny_encoders, name, settings, expected):
    method = build_test_method(tiny_encoders, name, **settings)
    assert (method.name, method.settings.family) == (name, expected)


@pytest.mark.parametrize(("name", "recipe"), [("fedavg", "other"), ("fedavg", ["fedmme"]), ("fedprox", "fedmme")])
def test_build_method_rejects_unknown_recipe(tiny_encoders, name, recipe):
    with pytest.raises(ConfigurationError, match="recipe"):
        build_test_method(tiny_encoders, name, recipe=recipe)


@pytest.mark.parametrize("name", ["fedavg", "fedensemble"])
def test_build_method_rejects_extra_inputs(tiny_encoders, name):
    study = build_test_method(tiny_encoders, name).study
    with pytest.raises(ConfigurationError, match=r"only images and text.*vitals"):
        build_method(study.replace(extra_inputs={"vitals": {"kind": "numbers", "columns": ["pulse"]}}))
