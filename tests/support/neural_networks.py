"""Studies and sites for tests of the methods that train networks."""

import numpy as np

from tests.support.datasets import CLINICS, LABELS, read_dataset
from wardround.methods.protocol import Aggregate, Site
from wardround.methods.registry import build_method
from wardround.study import Study


def build_test_method(encoders, name="fedavg", *, modalities=("image", "text"), seed=0, level="open", **settings):
    specs = {"image": {"encoder": encoders["image_encoder"], "size": 32}, "text": {"encoder": encoders["text_encoder"]}}
    fields = {"labels": LABELS, "seed": seed, "method": {"name": name, **settings}, "privacy": {"level": level}}
    return build_method(Study.model_validate(fields | {modality: specs[modality] for modality in modalities}))


def read_site_datasets(clinics, method, **sizes):
    """Return the first `sizes[name]` records of each named clinic. The clinic fir has no notes."""
    dataset = read_dataset(clinics, method.study, site="clinic")
    sizes = sizes or dict.fromkeys(CLINICS)
    return {
        name: dataset.take(np.flatnonzero(dataset.raw_records.sites == name)[:size]) for name, size in sizes.items()
    }


def collect_update(method, state, name, dataset, client_state=None):
    """Return the tensors that `compute_update` releases, and the client state that it returns."""
    tensors = {}
    next_state = method.compute_update(state, Site(name, dataset, client_state or {}), tensors.__setitem__)
    return tensors, next_state


def sum_updates(updates):
    names = next(iter(updates.values()))
    sums = {name: np.sum([update[name] for update in updates.values()], axis=0, dtype=np.float64) for name in names}
    return Aggregate(tuple(updates), sums)
