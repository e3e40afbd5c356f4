import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.neural_networks import build_test_method, read_site_datasets
from wardround.errors import ConfigurationError
from wardround.methods.protocol import Site
from wardround.methods.training import Trainer, sample_balanced_batches, sample_shuffled_batches

TARGETS = st.lists(st.integers(0, 20), min_size=4, max_size=120).map(np.array)


def create_trainer(clinics, encoders, name="ash", round_index=0, **settings):
    method = build_test_method(encoders, modalities=["image"], **{"local_epochs": 1} | settings)
    site = Site(name, read_site_datasets(clinics, method, ash=20)["ash"])
    return Trainer(method.settings.build_network(method.study), site, method.settings, round_index)


def test_run_epochs_depends_only_on_round_site_and_settings(clinics, tiny_encoders):
    def compute_loss(**options):
        return create_trainer(clinics, tiny_encoders, **options).run_epochs()

    generator = torch.get_rng_state()
    first_loss = compute_loss()
    assert torch.equal(generator, torch.get_rng_state())
    torch.rand(1)
    assert compute_loss() == first_loss
    changes = {
        "round_index": 1,
        "name": "elm",
        "balanced_sampler": False,
        "diversity_weight": 0,
        "loss": "cross-entropy",
    }
    assert len({first_loss, *(compute_loss(**{name: value}) for name, value in changes.items())}) == 1 + len(changes)


def test_prepare_gradients_clips_to_unit_norm(clinics, tiny_encoders):
    trainer = create_trainer(clinics, tiny_encoders)
    for gradient in trainer.get_gradients().values():
        gradient += 1
    trainer.prepare_gradients()
    assert sum((gradient.double() ** 2).sum() for gradient in trainer.get_gradients().values()) == pytest.approx(
        1, 1e-3
    )


def test_run_epochs_names_site_on_divergence(clinics, tiny_encoders):
    with pytest.raises(ConfigurationError, match=r"diverged at 'ash'.*learning_rate"):
        create_trainer(clinics, tiny_encoders, learning_rate=1e30).run_epochs()


@given(TARGETS, st.integers(4, 32))
def test_sample_shuffled_batches_covers_each_record_once(targets, size):
    batches = sample_shuffled_batches(targets, size, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(len(targets)))
    assert len(batches) == math.ceil(len(targets) / size)
    assert all(2 <= len(batch) <= size for batch in batches)


@given(TARGETS, st.integers(4, 32))
def test_sample_balanced_batches_balances_labels_and_records(targets, size):
    batches, present = sample_balanced_batches(targets, size, np.random.default_rng(0)), np.unique(targets)
    assert [len(batch) for batch in batches] == [size] * math.ceil(len(targets) / size)
    for batch in (*batches, np.concatenate(batches)):
        assert np.ptp([(targets[batch] == label).sum() for label in present]) <= 1
    uses = np.bincount(np.concatenate(batches), minlength=len(targets))
    assert all(np.ptp(uses[targets == label]) <= 1 for label in present)
