"""`price`, `audit` and `adapt` on studies with the method `refine`."""

import pytest

import wardround


@pytest.mark.parametrize(("study_format", "ratio"), [(1, 2), (2, 1)])
def test_price_uses_the_start_share_in_format_1_only(consortium, study_format, ratio):
    closed_form = consortium("private", enroll=False)
    refine = consortium("private", enroll=False, method="refine", settings={"start_share": 0.25})
    studies = (wardround.Study.load(group.study).replace(format=study_format) for group in (closed_form, refine))
    min_counts = [wardround.price(refine.tables["ash"], study, sites=5).fewest_per_label for study in studies]
    assert min_counts[1] == pytest.approx(ratio * min_counts[0], abs=2)


def test_audit_attacks_the_gram_matrix_and_the_private_model(consortium):
    federation = consortium("private", enroll=False, method="refine")
    results = wardround.audit(federation.table, federation.study)
    aucs = {(result.level, result.test.split()[0]): result.auc for result in results}
    assert aucs["open", "leverage"] > 0.95 > 0.7 > aucs["private", "margin"]


@pytest.mark.parametrize("level", ["open", "private"])
def test_adapt_scores_a_refined_model_without_optimism(consortium, level):
    federation = consortium(level, method="refine", settings={"rounds": 5})
    adapted, adaptation = wardround.adapt(
        federation.run_all_rounds(), federation.tables["ash"], home=federation.homes / "ash"
    )
    assert not adaptation.optimistic
    test = federation.tables["ash"].query("split == 'test'")
    assert (adapted.predict(test) == test["label"]).mean() > 0.7
