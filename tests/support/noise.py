"""The `private` mechanism without keys or masks, and with seeded noise."""

import numpy as np

from wardround.methods.closed_form.private import PrivateClosedForm
from wardround.methods.protocol import Aggregate, Site
from wardround.privacy.accounting import compute_mu
from wardround.privacy.noise import compute_total_variance


def capture_releases(step, *arguments):
    """Return what `step` passes to `release`: name -> (sums, sensitivity, budget fraction)."""
    releases = {}
    step(*arguments, lambda name, sums, sensitivity, share: releases.update({name: (sums, sensitivity, share)}))
    return releases


def add_noise(releases, variance, mu, rng):
    """Return the aggregate of `releases`, with `variance` times the noise variance that the budget `mu` requires."""
    noise = {name: bound / mu * np.sqrt(variance / fraction) for name, (_, bound, fraction) in releases.items()}
    return Aggregate(sums={name: rng.normal(releases[name][0], noise[name]) for name in releases}, noise=noise)


def train_privately(dataset, rng, site_count=3):
    """Return the private closed form and its final state, with the noise of `site_count` sites."""
    method, site = PrivateClosedForm(dataset.study), Site("all", dataset)
    enrollment = add_noise(capture_releases(method.compute_enrollment, site), site_count, method.mu, rng)
    state = method.initialize_state(enrollment)
    releases = capture_releases(method.compute_update, state, site)
    aggregate = add_noise(releases, compute_total_variance(site_count), method.mu, rng)
    return method, method.aggregate_updates(state, aggregate)


def run_noisy_rounds(method, dataset, rng, site_count=3):
    """Return the first state and that after each round, and the releases of enrollment and of each round."""
    site = Site("all", dataset)
    mu = compute_mu(dataset.study.privacy.epsilon, dataset.study.privacy.delta)
    releases = [capture_releases(method.compute_enrollment, site)]
    states = [method.initialize_state(add_noise(releases[0], site_count, mu, rng))]
    for _ in range(method.rounds):
        releases.append(capture_releases(method.compute_update, states[-1], site))
        aggregate = add_noise(releases[-1], compute_total_variance(site_count), mu, rng)
        states.append(method.aggregate_updates(states[-1], aggregate))
    return states, releases


def fit_private_classifier(dataset, rng):
    method, state = train_privately(dataset, rng)
    return method.build_classifier(state)
