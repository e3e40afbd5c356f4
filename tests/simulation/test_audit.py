from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

import wardround
from wardround.simulation import audit
from wardround.simulation.audit import compute_attack_metrics


@pytest.mark.parametrize("seed", range(3))
def test_compute_attack_metrics_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    members, non_members = rng.normal(1, 1, 300).round(1), rng.normal(0, 1, 450).round(1)
    is_member, scores = np.arange(750) < 300, np.concatenate([members, non_members])
    fpr, tpr, _ = roc_curve(is_member, scores, drop_intermediate=False)
    assert compute_attack_metrics(members, non_members) == pytest.approx(
        (roc_auc_score(is_member, scores), tpr[fpr <= 0.01].max())
    )


@pytest.mark.slow
def test_audit_detects_open_leak_on_real_radiographs_and_none_when_private(shared_data, tmp_path, home):
    table = pd.read_csv(shared_data / "chest5" / "records.csv").sample(240, random_state=0).drop(columns="split")
    root = shared_data / "chest5"
    study = wardround.init(table, tmp_path / "study.toml", image_root=root, image_size=112, yes=True)
    results = {
        (result.level, result.test.split()[0]): result for result in wardround.audit(table, study, image_root=root)
    }
    for level in ("open", "masked"):
        assert min(results[level, "leverage"].auc, results[level, "leverage"].true_positives) > 0.95
    assert max(results["private", test].auc for test in ("leverage", "margin")) < results["private", "any"].auc
    assert not home.exists()  # an audit spends nothing


def test_audit_reuses_open_results_for_masked(clinics, tiny_encoders, tmp_path, monkeypatch):
    study = wardround.init(clinics, tmp_path / "study.toml", text="note", yes=True, **tiny_encoders)
    monkeypatch.setattr(audit, "run_federation", run_federation := Mock(wraps=audit.run_federation))
    results = wardround.audit(clinics, study)
    assert [call.args[0].study.privacy.level for call in run_federation.call_args_list] == ["open", "private"]
    assert [result.level for result in results] == ["open"] * 2 + ["masked"] * 2 + ["private"] * 3
    assert [replace(result, level="masked") for result in results[:2]] == results[2:4]
