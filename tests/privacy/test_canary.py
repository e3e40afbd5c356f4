"""The whole mechanism (enrolment, noise, masks, sum) against the optimal membership test for one canary patient."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support.datasets import CLINICS, read_dataset
from tests.support.noise import run_noisy_rounds
from tests.support.synthetic_features import SyntheticFeatures, generate_blobs
from wardround import Study
from wardround.federation import updates
from wardround.federation.aggregator import RoundAggregator
from wardround.federation.phases import TrainingPhase
from wardround.methods.protocol import Site
from wardround.methods.registry import build_method
from wardround.privacy import release
from wardround.privacy.accounting import compute_mu
from wardround.privacy.enrollment import decode_enrollment_sums
from wardround.privacy.keys import SiteKeys
from wardround.privacy.noise import compute_first_share
from wardround.privacy.secure_aggregation import decode_fixed_point

TRIAL_COUNT = 150


def capture_releases(step, *arguments):
    """Return each tensor that `step` releases, with the precision that its noise should have."""
    result = {}
    step(*arguments, lambda name, sums, sensitivity, share: result.update({name: (sums, share / sensitivity**2)}))
    return result


def compute_log_likelihood_ratio(observed, without, with_canary):
    """The log-likelihood ratio, up to a factor, of an attacker who knows every record."""
    return sum(
        precision * np.vdot(observed[name] - (sums + with_canary[name][0]) / 2, with_canary[name][0] - sums)
        for name, (sums, precision) in without.items()
    )


def run_trial(method, target, neighbors, others, rng):
    """Run one study. The coordinator colludes with the last site, and subtracts its noise."""
    sites = [target, *others]
    keys = [SiteKeys(rng.bytes(32)) for _ in sites]
    enrollments = [updates.create_enrollment(method, site, key)[0] for site, key in zip(sites, keys, strict=True)]
    score = compute_log_likelihood_ratio(
        decode_enrollment_sums(enrollments[0]),
        *(capture_releases(method.compute_enrollment, neighbor) for neighbor in neighbors),
    )

    study = method.study.replace(roster=enrollments)
    phase = TrainingPhase(method, study)
    first = phase.create_initial_state()
    aggregator = RoundAggregator(phase, first, len(sites))
    for site, key in zip(sites, keys, strict=True):
        secret = rng.bytes(32)
        aggregator.add_update(
            updates.create_update(phase, aggregator.config, first.state, site, key, secret).update, site.name
        )
    colluder = release.GaussianMechanism(study.privacy, site.name, len(sites), secret, compute_first_share(len(sites)))
    method.compute_update(first.state, site, colluder)
    observed = {
        name: sums - decode_fixed_point(colluder.tensors[name])
        for name, sums in aggregator.compute_aggregate().sums.items()
    }
    return score + compute_log_likelihood_ratio(
        observed, *(capture_releases(method.compute_update, first.state, neighbor) for neighbor in neighbors)
    )


def assert_measured_mu(absent, present, privacy, holds):
    measured_mu = (present.mean() - absent.mean()) / np.sqrt((present.var() + absent.var()) / 2)
    expected_mu, error = compute_mu(privacy.epsilon, privacy.delta), np.sqrt(2 / TRIAL_COUNT)
    assert (measured_mu <= expected_mu + 3 * error) == holds
    assert measured_mu >= expected_mu - 3 * error  # else the canary is too weak to prove anything


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "holds", "has_public_data"), [(1.0, True, False), (0.5, False, False), (1.0, True, True)]
)
def test_optimal_membership_test_is_bounded_by_mu(consortium, public_table, monkeypatch, noise, holds, has_public_data):
    group = consortium("private", CLINICS[:3], enroll=False, public_data=public_table if has_public_data else None)
    rng = np.random.default_rng(0)
    sample = release.sample_standard_normal
    monkeypatch.setattr(release, "sample_standard_normal", lambda key, shape: noise * sample(key, shape))
    monkeypatch.setattr(updates, "generate_secret", lambda: rng.bytes(32))

    # The canary's many rows all push the same way, and three sites have no reserve: both are the worst case.
    study, with_notes = Study.load(group.study), group.table.query("note != '' and split == 'train'")
    table = with_notes.iloc[[*range(10), *[-1] * 20]]
    with_canary_dataset = read_dataset(table, study)
    neighbors = [Site("ash", with_canary_dataset.take(np.arange(10))), Site("ash", with_canary_dataset)]
    others = [
        replace(neighbors[0], name=name, dataset=with_canary_dataset.take(np.arange(0))) for name in ("birch", "cedar")
    ]
    method = build_method(study)
    absent, present = (
        np.array([run_trial(method, w, neighbors, others, rng) for _ in range(TRIAL_COUNT)]) for w in neighbors
    )

    assert_measured_mu(absent, present, study.privacy, holds)


@pytest.mark.parametrize(("noise", "holds"), [(1.0, True), (0.5, False)])
def test_optimal_membership_test_over_all_refine_rounds_is_bounded_by_mu(monkeypatch, noise, holds):
    """The states are public, so both neighbours start each round from the same one."""
    rng, sample = np.random.default_rng(0), release.sample_standard_normal
    monkeypatch.setattr(release, "sample_standard_normal", lambda key, shape: noise * sample(key, shape))
    targets, patients = np.arange(620) % 2, np.minimum(np.arange(620), 600)
    features = generate_blobs(rng, targets, 8, 3)[patients]
    targets[600:] = 1 - targets[600]  # a mislabelled canary has the largest gradient
    dataset = SyntheticFeatures(monkeypatch, "private").create_dataset(
        targets, features, patients=patients, name="refine", rounds=8, start_share=0.5
    )
    study = dataset.study.replace(format=2)
    method, dataset = build_method(study), dataset.with_study(study)
    states, _ = run_noisy_rounds(method, dataset, rng)
    steps = [method.compute_enrollment, *(partial(method.compute_update, state) for state in states[:-1])]
    neighbors = [Site("ash", dataset.take(patients < 600)), Site("ash", dataset)]
    releases = [[capture_releases(step, neighbor) for neighbor in neighbors] for step in steps]
    assert {"patients", "spreads", "sketch", "gradient"} <= {name for without, _ in releases for name in without}

    def compute_score(neighbor_index):
        score = 0.0
        for pair in releases:
            mechanism = release.GaussianMechanism(study.privacy, "ash", 1, rng.bytes(32))
            for name, (sums, precision) in pair[neighbor_index].items():
                mechanism(name, sums, sensitivity=1.0, share=precision)
            observed = {name: decode_fixed_point(values) for name, values in mechanism.tensors.items()}
            score += compute_log_likelihood_ratio(observed, *pair)
        return score

    absent, present = (np.array([compute_score(index) for _ in range(TRIAL_COUNT)]) for index in range(2))
    assert_measured_mu(absent, present, study.privacy, holds)
