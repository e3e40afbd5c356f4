import numpy as np
import pytest

import wardround
from tests.support.federation import export_counts
from wardround.cli.scores import print_evaluation


def test_adapt_subtracts_sums_only_if_ledger_shows_they_were_contributed(trained, tmp_path):
    group = trained("private")
    table, home = group.tables["ash"], group.homes / "ash"

    def uses_totals(data, **options):
        return wardround.adapt(group.model, data, **{"home": home} | options)[1].uses_totals

    training = table.index[table["split"] == "train"]
    relabeled = table.copy()
    relabeled.loc[training[0], "label"] = next(x for x in group.model.labels if x != table.loc[training[0], "label"])
    assert uses_totals(table)
    assert uses_totals(table.assign(split="train"))  # added records
    assert not uses_totals(relabeled)
    assert not uses_totals(table.drop(training[0]))
    assert not uses_totals(table, home=tmp_path / "unknown")
    assert uses_totals(table, home=tmp_path / "unknown", new_site=True)


def test_adapt_keeps_label_sets_and_ood_detector(trained, tmp_path):
    group = trained("open")
    calibrated = group.combine([export_counts(group, name) for name in group.names])
    table = group.tables["ash"]
    wardround.adapt(calibrated, table, tmp_path / "adapted", home=group.homes / "ash")
    adapted, test = wardround.Model.load(tmp_path / "adapted"), table.query("split == 'test'")
    np.testing.assert_array_equal(adapted.is_unfamiliar(test), calibrated.is_unfamiliar(test))
    sets = adapted.predict_set(test)
    assert sets[np.arange(len(test)), list(map(adapted.labels.index, test["label"]))].mean() >= 0.75
    assert sets.mean() < 0.7
    assert not adapted.shareable


def test_evaluate_compares_alone_shared_and_adapted(trained, capsys):
    group = trained("private")
    table, home = group.tables["ash"], group.homes / "ash"
    adapted, _ = wardround.adapt(group.model, table, home=home)
    of_shared, of_adapted = (wardround.evaluate(model, table, home=home) for model in (group.model, adapted))
    site = of_shared.own_patients
    assert site == of_adapted.own_patients
    assert site.shared["accuracy"] == of_shared.scores.accuracy.value
    assert site.adapted["accuracy"] == of_adapted.scores.accuracy.value
    assert site.adapted_ahead["log_loss"].value == pytest.approx(site.alone["log_loss"] - site.adapted["log_loss"])
    assert wardround.evaluate(group.model, table, home=home, compare=False).own_patients is None

    print_evaluation(of_shared)
    [row] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("log loss")]
    assert row.split()[-3:] == [f"{model['log_loss']:.3f}" for model in (site.alone, site.shared, site.adapted)]
