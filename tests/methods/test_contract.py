"""The contract of every method, at every privacy level that it supports, on every transport."""

import numpy as np
import pytest

import wardround
from tests.support.datasets import CLINICS
from tests.support.methods import CASES, NOISELESS, create_method_study, load_sites
from wardround.errors import ConfigurationError
from wardround.methods.registry import METHODS, build_method
from wardround.transports.in_process import run_federation


@pytest.mark.parametrize(("name", "level"), CASES)
def test_file_exchange_saves_trained_model(consortium, tmp_path, name, level):
    parties = create_method_study(consortium, tmp_path, name, level)
    model, test = parties.run_all_rounds(), parties.table[parties.table["split"] == "test"]
    probabilities = wardround.Model.load(parties.directory / "model").predict_proba(test)

    np.testing.assert_array_equal(probabilities, model.predict_proba(test))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-9)
    assert probabilities.min() >= 0
    assert (model.predict(test) == test["label"]).mean() > test["label"].value_counts(normalize=True).max() + 0.1
    assert model.sites == CLINICS
    if level == "private":
        assert parties.get_epsilon_spent("ash") <= 8 + 1e-6


@pytest.mark.parametrize(("name", "level"), NOISELESS)
def test_file_exchange_matches_simulation_in_any_site_order(consortium, tmp_path, name, level):
    parties = create_method_study(consortium, tmp_path, name, level, names=CLINICS[:3])
    method, sites = load_sites(parties)
    simulated = run_federation(method, dict(reversed(sites.items()))).model
    np.testing.assert_array_equal(
        simulated.predict_proba(parties.table), parties.run_all_rounds().predict_proba(parties.table)
    )


@pytest.mark.parametrize("name", [name for name, level in CASES if level == "masked"])
def test_masked_level_matches_open_level(consortium, tmp_path, name):
    models = [
        run_federation(*load_sites(create_method_study(consortium, tmp_path, name, level, enroll=False))).model
        for level in ("masked", "open")
    ]
    for left, right in zip(*(model.classifier.serialize()[1].values() for model in models), strict=True):
        np.testing.assert_array_equal(left, right)


@pytest.mark.parametrize(("name", "level"), CASES)
def test_run_federation_accepts_empty_and_single_label_sites(consortium, tmp_path, name, level):
    parties = create_method_study(consortium, tmp_path, name, level, enroll=False)
    method, sites = load_sites(parties)
    sites["ash"] = sites["ash"].take(sites["ash"].targets == 0)
    sites["birch"] = sites["birch"].take(np.arange(0))
    sites["cedar"] = sites["cedar"].take(np.arange(1))
    assert np.isfinite(run_federation(method, sites).model.predict_proba(parties.table)).all()


@pytest.mark.parametrize("name", METHODS)
def test_build_method_rejects_unsupported_level(consortium, tmp_path, name):
    study = wardround.Study.load(create_method_study(consortium, tmp_path, name, "open").study)
    for level in ("private", "masked", "open"):
        if (name, level) in CASES:
            assert build_method(study.replace(privacy={"level": level})).name == name
        else:
            with pytest.raises(ConfigurationError, match="cannot meet the privacy level"):
                build_method(study.replace(privacy={"level": level}))


@pytest.mark.parametrize("name", METHODS)
def test_init_rejects_unknown_setting(consortium, name):
    with pytest.raises(ConfigurationError, match=r"no_such_thing"):
        consortium("open", method=name, settings={"no_such_thing": 1})
