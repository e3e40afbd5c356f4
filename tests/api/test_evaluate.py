"""`evaluate` at a site, and the exchange by files."""

import io
import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import wardround
from tests.support.datasets import CLINICS, LABELS, read_dataset
from tests.support.federation import THREE_SITES, evaluate_site, export_counts, select_test_rows
from wardround import Model, WardroundError
from wardround.cli import main
from wardround.models.calibration import Calibration
from wardround.models.model import Predictions
from wardround.models.prediction_table import format_cautions
from wardround.serialization import TensorFile
from wardround.transports.in_process import simulate_evaluation


@pytest.mark.parametrize("level", ["open", "masked"])
def test_pooled_scores_are_those_of_all_held_out_records_together(trained, level):
    group = trained(level)
    calibrated = group.combine([export_counts(group, name) for name in group.names], "calibrated")
    test, pooled = select_test_rows(group), calibrated.evaluation["scores"]
    said, probabilities = group.model.predict(test), group.model.predict_proba(test)
    assert (pooled["records"], pooled["patients"]) == (len(test), test["patient"].nunique())
    assert pooled["confusion"] == metrics.confusion_matrix(test["label"], said).tolist()
    assert pooled["macro_f1"]["value"] == pytest.approx(metrics.f1_score(test["label"], said, average="macro"))
    area = metrics.roc_auc_score(test["label"], probabilities, multi_class="ovr")
    assert pooled["auroc"]["value"] == pytest.approx(area, abs=1e-3)
    assert (calibrated.predict(test) == said).all()
    written = {path.name for path in (group.directory / "calibrated").iterdir()}
    assert written == {"model.safetensors", "model-card.md", "results.json", "report.html"}

    in_process, _ = simulate_evaluation(
        group.model, {name: read_dataset(own, group.model.study) for name, own in test.groupby("clinic")}
    )
    assert in_process.evaluation == calibrated.evaluation
    assert in_process.calibration.sets == calibrated.calibration.sets


def test_a_saved_model_gives_the_reported_scores_in_a_fresh_process(trained, clinics):
    group = trained("masked")
    pooled = group.combine([export_counts(group, name) for name in group.names]).evaluation["scores"]
    command = [sys.executable, "-m", "wardround", "evaluate", group.directory / "model", clinics, "--json"]
    again = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for name in ("accuracy", "balanced_accuracy", "macro_f1"):
        assert again["scores"][name] == pytest.approx(pooled[name])
    assert again["scores"]["confusion"] == pooled["confusion"]
    assert 0.85 <= again["sets"]["coverage"]["value"] < 1


def test_a_site_with_one_label_has_no_auroc_and_still_counts(trained, capsys, tmp_path):
    group = trained("masked", THREE_SITES)
    test = select_test_rows(group)
    test = test[(test["clinic"] != "ash") | (test["label"] == "blue")]
    test[test["clinic"] == "ash"].to_csv(tmp_path / "ash.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", str(group.directory / "model"), str(tmp_path / "ash.csv")])
    shown = capsys.readouterr().out
    assert "undefined (it needs records with a label and records without it)" in shown
    assert "] no case of this label" in shown
    assert "nan" not in shown.lower()
    pooled = group.combine([export_counts(group, name, own) for name, own in test.groupby("clinic")]).evaluation[
        "scores"
    ]
    area = metrics.roc_auc_score(test["label"], group.model.predict_proba(test), multi_class="ovr")
    assert pooled["auroc"]["value"] == pytest.approx(area, abs=1e-3)


def test_groups_are_scored_as_their_rows_alone_are(trained):
    group = trained("open", THREE_SITES)
    table = group.table.assign(Age=np.arange(len(group.table)) % 80)
    found = wardround.evaluate(group.model, table, by=["clinic", "age"])
    test = table[table["split"] == "test"]
    assert found.groups["clinic"]["elm"] == wardround.evaluate(group.model, test[test["clinic"] == "elm"]).scores
    assert found.groups["note"]["without"].records == (test["note"] == "").sum()
    assert len(found.groups["age"]) == 4
    wards = wardround.evaluate(
        group.model, test.rename(columns={"note": "text", "clinic": "note"}), text="text", by="note"
    )
    assert (set(wards.groups["note"]), wards.groups["note present"]) == (set(CLINICS), found.groups["note"])
    with pytest.raises(WardroundError, match="no column 'scanner'"):
        wardround.evaluate(group.model, table, by="scanner")


def test_an_evaluation_has_a_budget_of_its_own_and_a_second_one_adds_to_it(trained):
    group = trained("private", THREE_SITES)
    files = [export_counts(group, name) for name in THREE_SITES]
    assert group.get_epsilon_spent("ash") == pytest.approx(4)
    assert export_counts(group, "ash", suffix="again").read_bytes() == files[0].read_bytes()
    with pytest.raises(WardroundError, match="have changed"):
        export_counts(group, "ash", select_test_rows(group).query("clinic == 'ash'").iloc[1:], suffix="fewer")

    calibrated = group.combine(files, "calibrated")
    assert calibrated.evaluation["scores"]["noisy"]
    replace(calibrated, calibration=Calibration(temperature=2)).save(group.directory / "calibrated", overwrite=True)
    export_counts(group, "ash", model="calibrated", suffix="second")
    assert group.get_epsilon_spent("ash") == pytest.approx(5.99, abs=0.01)
    wardround.ledger(cap=5, home=group.homes / "birch")
    with pytest.raises(WardroundError, match=r"ε = 5\.99, past this site's cap"):
        export_counts(group, "birch", model="calibrated", suffix="second")


def test_a_private_file_shows_nothing_of_its_site(trained):
    group = trained("private", THREE_SITES)
    files = [export_counts(group, "ash"), export_counts(group, "birch", abstain=True), export_counts(group, "cedar")]
    first, second = (TensorFile.read(path) for path in files[:2])
    assert first.header | {"site": ""} == second.header | {"site": ""}
    assert {name: one.shape for name, one in first.tensors.items()} == {n: t.shape for n, t in second.tensors.items()}
    assert abs(first.tensors["released/confusion"].view(np.int64)).min() > 2**45
    counted = select_test_rows(group).query("clinic != 'birch'")["patient"].nunique()
    assert group.combine(files).evaluation["scores"]["patients"] == pytest.approx(counted, abs=25)


def test_evaluated_patients_cannot_train_afterwards(trained, consortium):
    first, second = trained("private", THREE_SITES), consortium("private", THREE_SITES)
    replace(first.model, study=wardround.Study.load(second.study).replace(roster=())).save(second.directory / "model")
    export_counts(second, "ash")
    second.tables["ash"] = second.tables["ash"].assign(split="train")
    with pytest.raises(WardroundError, match="were in this study's evaluation"):
        second.contribute("ash")
    assert not (second.directory / "ash.update").exists()


def test_files_of_another_model_or_kind_or_altered_are_refused(trained):
    group = trained("masked", THREE_SITES)
    files = [export_counts(group, name) for name in THREE_SITES]
    group.combine(files, "calibrated")
    other = export_counts(group, "cedar", model="calibrated", suffix="other")
    sound = TensorFile.read(files[2])
    forged = sound.tensors | {"released/confusion": sound.tensors["released/confusion"] + np.uint64(1)}
    TensorFile(sound.kind, sound.header, forged, sound.signature).write(group.directory / "forged")
    for last, message in [
        (other, "'cedar'.* evaluates the model"),
        (group.directory / "cedar.update", "update file, not the evaluation"),
        (group.directory / "forged", "forged or damaged signature"),
        (files[0], "given twice"),
    ]:
        with pytest.raises(WardroundError, match=message):
            group.combine([*files[:2], last], "refused")
    with pytest.raises(WardroundError, match=r"no .* from 'cedar'"):
        group.combine(files[:2], "refused")
    assert not (group.directory / "refused").exists()
    with pytest.raises(WardroundError, match="--overwrite"):
        group.combine(files, "calibrated")


def test_going_on_without_a_site(trained):
    private, masked = trained("private"), trained("masked")
    files = [export_counts(private, name, without="fir") for name in CLINICS[:4]]
    assert private.combine(files, without="fir").evaluation["sites"] == list(CLINICS[:4])
    with pytest.raises(WardroundError, match="--abstain"):
        export_counts(masked, "ash", without="fir")


def test_a_site_that_left_the_training_is_not_waited_for(consortium):
    group = consortium("masked")
    files = group.contribute_all(CLINICS[:4], without="fir", withdrawals=group.withdraw("fir"))
    group.combine(files, without="fir")
    assert group.combine([export_counts(group, name) for name in CLINICS[:4]]).evaluation["sites"] == list(CLINICS[:4])
    with pytest.raises(WardroundError, match="has withdrawn"):
        export_counts(group, "fir")


def test_a_model_without_the_studys_protection_is_never_passed_on(trained):
    bare, group = trained("open", THREE_SITES), trained("masked", THREE_SITES)
    files = [export_counts(group, name, model=bare.directory / "model") for name in THREE_SITES]
    assert not wardround.inspect(files[0])["holds_a_copy_of_the_model"]
    with pytest.raises(WardroundError, match="--model"):
        group.combine(files, "new")
    assert group.combine(files, "new", model=bare.directory / "model").training_checksum == bare.model.training_checksum
    wardround.adapt(group.model, group.tables["ash"], group.directory / "adapted")
    with pytest.raises(WardroundError, match="must stay there"):
        export_counts(group, "ash", model="adapted", suffix="adapted")


def test_a_calibrated_model_predicts_sets_and_flags(trained, tmp_path):
    group = trained("open")
    with pytest.raises(WardroundError, match="no label sets"):
        group.model.predict_set(group.table)
    group.combine([export_counts(group, name) for name in group.names])
    model, rows = Model.load(group.directory / "model"), select_test_rows(group).reset_index(drop=True)
    (tmp_path / "broken.png").write_bytes(b"not an image")
    broken = rows.assign(image=rows["image"].mask(rows.index == 2, str(tmp_path / "broken.png")))
    wardround.predict(model, broken, tmp_path / "out.csv", skip_bad_rows=True)
    table = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert list(table) == ["prediction", *LABELS, "label_set", "unfamiliar_image", "caution", "row", "patient", "image"]
    assert set(table.loc[2, :"caution"]) == {""}
    table, rows = table.drop(index=2), rows.drop(index=2)
    assert list(table["prediction"]) == list(model.predict(rows))
    assert table[list(LABELS)].astype(float).to_numpy() == pytest.approx(model.predict_proba(rows))
    sets = ["|".join(model.classes_[row]) or "(undecided)" for row in model.predict_set(rows)]
    assert list(table["label_set"]) == sets
    assert "(undecided)" in sets
    plain = (table["label_set"] == table["prediction"]) & (table["unfamiliar_image"] == "False")
    assert list(table["caution"] == "") == list(plain)
    assert list(table["unfamiliar_image"]) == list(map(str, model.is_unfamiliar(rows)))
    facts = wardround.inspect(group.directory / "model")
    assert list(facts["calibration"]["sets"]["thresholds"]) == list(LABELS)
    assert facts["evaluation"]["accuracy"] == model.evaluation["scores"]["accuracy"]["value"]


@pytest.mark.parametrize("level", ["masked", "private"])
def test_a_multi_label_study_is_predicted_and_scored(consortium, level):
    group = consortium(level, enroll=False, labels=[*LABELS, "pale"], multi_label=True)
    group.table.loc[group.table["note"].str.contains("mild"), "label"] += "|pale"
    group.tables = dict(list(group.table.groupby("clinic")))
    wardround.roster([group.enroll(name) for name in group.names], group.study)
    model, test = group.run_all_rounds(), select_test_rows(group)
    pooled = group.combine([export_counts(group, name) for name in group.names]).evaluation["scores"]
    said = wardround.predict(group.directory / "model", test)["prediction"]
    assert list(said) == list(model.predict(test))
    truth, chosen = (
        [[name in cell.split("|") for name in model.labels] for cell in cells] for cells in (test["label"], said)
    )
    if level == "masked":
        assert said.str.contains("|", regex=False).any()
        assert pooled["macro_f1"]["value"] == pytest.approx(metrics.f1_score(truth, chosen, average="macro"))
    assert pooled["accuracy"]["low"] <= metrics.accuracy_score(truth, chosen) <= pooled["accuracy"]["high"]


def test_a_sites_report_has_no_note_path_or_id(trained, tmp_path):
    group = trained("masked", THREE_SITES)
    evaluate_site(group, "ash", report=tmp_path / "report.html", by="clinic")
    page = (tmp_path / "report.html").read_text()
    assert "green" in page
    assert not any(text in page for text in (".png", ">p5<", group.tables["ash"]["note"].max()))


def test_a_site_with_nobody_held_out_can_abstain(trained):
    group = trained("masked", THREE_SITES)
    model = group.combine([export_counts(group, name) for name in THREE_SITES])
    assert model.calibration.sets
    nobody = group.tables["ash"].query("split == 'train'")
    files = [export_counts(group, "ash", nobody, suffix="next", abstain=True, by="clinic")]
    files += [export_counts(group, name, suffix="next") for name in THREE_SITES[1:]]
    pooled = group.combine(files, "again").evaluation["scores"]
    assert pooled["records"] == len(select_test_rows(group).query("clinic != 'ash'"))


def test_a_caution_says_how_a_set_differs_from_the_prediction():
    chosen = np.array([[1, 0], [1, 0], [1, 0], [1, 0], [1, 0], [0, 0]], bool)
    sets = np.array([[1, 0], [0, 0], [1, 1], [0, 1], [1, 0], [0, 0]], bool)
    assert format_cautions(Predictions(chosen * 1.0, chosen, sets, np.arange(6) == 4)) == [
        "",
        "less sure than usual",
        "other labels are possible",
        "less sure than usual; other labels are possible",
        "unfamiliar image",
        "less sure than usual",
    ]


@pytest.mark.parametrize("level", ["open", "private"])
def test_only_the_first_evaluation_of_the_studys_own_model_needs_no_answer(trained, level, capsys, monkeypatch):
    group = trained(level, THREE_SITES)
    with pytest.raises(WardroundError, match="another study" if level == "private" else "Not approved"):
        export_counts(group, "ash", model=trained(level, THREE_SITES).directory / "model", yes=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", terminal := io.StringIO("n\n"))
        patch.setattr(terminal, "isatty", lambda: True)
        with pytest.raises(WardroundError, match="Not approved"):
            export_counts(group, "ash", yes=False)
    capsys.readouterr()
    assert export_counts(group, "ash", yes=False).exists()
    assert "The file will hold" in capsys.readouterr().err
    replace(group.model, calibration=Calibration(temperature=2)).save(group.directory / "calibrated")
    with pytest.raises(WardroundError, match="Not approved"):
        export_counts(group, "ash", model="calibrated", suffix="second", yes=False)
    assert not (group.directory / "ash.second").exists()


def test_a_site_is_asked_before_a_first_file_for_other_partners_or_of_a_model_simulated_here(trained, home, capsys):
    group = trained("private")
    with pytest.raises(WardroundError, match="Not approved"):
        export_counts(group, "ash", without="fir", yes=False)
    group.study = wardround.Study.load(group.study).replace(privacy={"level": "open"}, roster=())
    wardround.contribute(group.tables["ash"], group.study, "ash", group.directory / "open.update", yes=True)
    wardround.simulate(group.table, group.directory / "own", study=group.study, site="clinic", compare=False)
    with pytest.raises(WardroundError, match="Not approved"):
        export_counts(group, "ash", model="own/model", home=home, yes=False)
    assert "trained on this machine, outside the study" in capsys.readouterr().err


def test_noise_is_not_shown_as_cases_nor_coverage_promised_for_a_rare_label(consortium, capsys):
    group = consortium("private", labels=[*LABELS, "never"])
    group.run_all_rounds()
    files = [str(export_counts(group, name)) for name in group.names]
    with pytest.raises(SystemExit, match="0"):
        main(["combine", *files, "--study", str(group.study), "--out", str(group.directory / "model")])
    shown = capsys.readouterr().out
    assert re.search(r"never +few or none +undefined", shown)
    assert re.search(r"green +about \d+", shown)
    assert "each label" not in shown
