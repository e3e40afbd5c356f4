import numpy as np
import pytest
import torch

from tests.support.neural_networks import build_test_method, read_site_datasets
from wardround.methods.fedavg import get_global_weights
from wardround.methods.protocol import Aggregate
from wardround.papers.omnimed import REFERENCE
from wardround.papers.procedures import AbortBranch, TrialSetup, compute_diversity, enable_warm_start, run_federated


def test_compute_diversity_is_fraction_of_predicted_labels():
    assert compute_diversity(np.eye(5)[[0, 3, 3, 0]]) == 0.4


@pytest.mark.parametrize(
    ("diversities", "rates", "should_stop"),
    [
        ([1, 0.6, 0.6], [1, 1, 1], False),
        ([0.4, 0.2, 0.4], [1, 5, 5], True),
        ([0.4, 0.4, 0.6, 0.4, 0.4], [1, 5, 5, 5, 10], False),
    ],
)
def test_abort_branch_raises_learning_rate_then_stops(diversities, rates, should_stop):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    abort = AbortBranch(optimizer)
    decisions, recorded = zip(
        *((abort.record_epoch(value), optimizer.param_groups[0]["lr"]) for value in diversities), strict=True
    )
    assert recorded == pytest.approx([1e-4 * rate for rate in rates])
    assert decisions == (False,) * (len(decisions) - 1) + (should_stop,)


def test_enable_warm_start_replaces_initial_weights(tiny_encoders):
    method = build_test_method(tiny_encoders)
    expected = method.settings.build_network(method.study.replace(seed=1)).get_weights()
    actual = get_global_weights(enable_warm_start(expected, method).initialize_state(Aggregate()))
    np.testing.assert_equal(actual, expected)


def test_run_federated_times_training_and_counts_labels(clinics, tiny_encoders, tmp_path):
    method = build_test_method(tiny_encoders, modalities=["image"], rounds=2, local_epochs=1)
    training, test = read_site_datasets(clinics, method, ash=40, elm=12).values()
    result = run_federated(TrialSetup(REFERENCE.with_changes(sites=1), method, training, test), tmp_path)
    assert [0 < step["training_seconds"] < step["seconds"] for step in result.steps] == [True, True]
    assert list(result.partition["site-1"].values()) == np.bincount(training.targets, minlength=3).tolist()
