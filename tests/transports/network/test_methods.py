"""Every method, at every privacy level that it supports, over the network transport."""

import numpy as np
import pytest

import wardround
from tests.support.datasets import CLINICS
from tests.support.methods import CASES, create_method_study, load_sites
from wardround.transports.in_process import run_federation

pytestmark = [pytest.mark.network, pytest.mark.slow]


@pytest.mark.parametrize(("name", "level"), CASES)
def test_network_model_matches_in_process_model(consortium, create_federation, tmp_path, name, level):
    parties = create_method_study(consortium, tmp_path, name, level, names=CLINICS[:3])
    federation = create_federation(parties)
    federation.serve()
    sites = federation.join_all()
    probabilities = federation.run(evaluate=False).predict_proba(parties.table)

    for model in (wardround.Model.load(federation.out), *(site.result() for site in sites)):
        np.testing.assert_array_equal(model.predict_proba(parties.table), probabilities)
    if level == "private":
        assert parties.get_epsilon_spent("ash") == pytest.approx(8, abs=1e-4)
        assert np.isfinite(probabilities).all()
    else:
        np.testing.assert_array_equal(
            run_federation(*load_sites(parties)).model.predict_proba(parties.table), probabilities
        )


def test_network_private_model_matches_file_transport(consortium, create_federation, tmp_path):
    parties = create_method_study(consortium, tmp_path, "closed-form", "private", names=CLINICS[:3])
    file_exchange_model = parties.combine(parties.contribute_all())
    federation = create_federation(parties)
    federation.serve()
    federation.join_all()
    np.testing.assert_array_equal(
        federation.run(evaluate=False).predict_proba(parties.table), file_exchange_model.predict_proba(parties.table)
    )
