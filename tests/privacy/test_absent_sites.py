"""The guarantee in one round, for any sets of absent sites that a coordinator shows to each site."""

import itertools
import shutil

import numpy as np
import pytest

from tests.support.datasets import CLINICS, read_dataset
from wardround import Study
from wardround.errors import PrivacyError
from wardround.federation import updates
from wardround.federation.client import SiteClient
from wardround.federation.phases import TrainingPhase
from wardround.methods.registry import build_method
from wardround.privacy.enrollment import read_enrollment
from wardround.privacy.ledger import open_ledger
from wardround.privacy.noise import get_min_site_count

SITES = range(7)  # the smallest roster on which three nested sets are large enough for a round
MIN_SITE_COUNT = get_min_site_count(len(SITES))


def compute_squared_mu(shares_by_total, patient_site, colluding_site):
    """Return vᵀ Σ⁻¹ v, where v marks the totals that hold the patient and Σ is the covariance of their honest noise.

    Args:
        shares_by_total: For each unmasked total, the `NoiseShare` of each site in it.
        patient_site: The site of the patient.
        colluding_site: The site whose noise the coordinator knows.
    """
    loadings = np.zeros((len(shares_by_total), len(SITES), 2))
    for index, shares in enumerate(shares_by_total):
        for site, share in shares.items():
            loadings[index, site] = (share.reused, share.fresh) if site != colluding_site else 0
    loadings = loadings.reshape(len(loadings), -1)
    shift = np.array([patient_site in shares for shares in shares_by_total], float)
    return shift @ np.linalg.solve(loadings @ loadings.T, shift)


@pytest.fixture
def request_updates(consortium, monkeypatch, tmp_path):
    """Return a function that sends requests to a fresh copy of site 0, and returns the noise share of each response."""
    parties = consortium("private", enroll=False)
    names = [*CLINICS, "oak", "pine"]
    parties.tables |= dict.fromkeys(names[len(CLINICS) :], parties.tables["fir"])
    study = Study.load(parties.study)
    study = study.replace(roster=[read_enrollment(parties.enroll(name)) for name in names])
    phase, dataset = TrainingPhase(build_method(study), study), read_dataset(parties.tables[names[0]], study)
    state, shares, mechanism_class = phase.create_initial_state(), [], updates.GaussianMechanism
    monkeypatch.setattr(updates, "GaussianMechanism", lambda *args: shares.append(args[-1]) or mechanism_class(*args))

    def request(*absent_sets):
        home, response_shares = shutil.copytree(parties.homes / names[0], tmp_path / "copy"), []
        with open_ledger(home) as ledger:
            for absent in absent_sets:
                excluded_names = tuple(names[site] for site in absent)
                try:
                    SiteClient(phase, names[0], ledger).create_update(dataset, state, lambda _: None, excluded_names)
                except PrivacyError:
                    response_shares.append(None)
                else:
                    response_shares.append(shares.pop())
        shutil.rmtree(home)
        return response_shares

    return request


def test_create_update_bounds_mu_for_any_absent_sets(request_updates):
    # A site's response depends only on the sizes of the sets and on which contains which, so these cover every case.
    absent_sets = [(), (6,), (5,), (5, 6), (3, 4)]
    shares_by_sizes = {}
    for first, second in itertools.permutations(absent_sets, 2):
        first_share, second_share = request_updates(first, second)
        assert (second_share is not None) == (set(first) < set(second)), (first, second)
        assert shares_by_sizes.setdefault((len(first),), first_share) == first_share
        if second_share:
            assert shares_by_sizes.setdefault((len(first), len(second)), second_share) == second_share
    assert request_updates((), (6,), (5, 6))[-1] is None
    assert request_updates((4, 5, 6)) == [None]

    sets = [set(sites) for count in range(MIN_SITE_COUNT, 8) for sites in itertools.combinations(SITES, count)]
    # Any two sets share at least two sites, so one shared site is honest.
    assert all(len(left_set & right_set) >= 2 for left_set, right_set in itertools.combinations(sets, 2))

    def get_shares(absent_count):
        return [share for sizes, share in shares_by_sizes.items() if sizes[-1] == absent_count]

    views = []
    for first_count in range(len(SITES) - MIN_SITE_COUNT + 1):
        members = SITES[: len(SITES) - first_count]
        # One total. Each site may have answered a larger set before, which was never unmasked.
        views += [
            [dict(zip(members, shares, strict=True))]
            for shares in itertools.combinations_with_replacement(get_shares(first_count), len(members))
        ]
        # Two totals. The sites that are not in the second may have answered a larger set before.
        for second_count in range(first_count + 1, len(SITES) - MIN_SITE_COUNT + 1):
            second = dict.fromkeys(SITES[: len(SITES) - second_count], shares_by_sizes[first_count, second_count])
            first = dict.fromkeys(second, shares_by_sizes[(first_count,)])
            views += [[dict.fromkeys(members, share) | first, second] for share in get_shares(first_count)]
    max_squared_mu = max(compute_squared_mu(view, *pair) for view in views for pair in itertools.permutations(SITES, 2))
    assert max_squared_mu == pytest.approx(1)  # the bound holds, and no noise is added beyond it
