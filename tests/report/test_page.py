import copy
import html
import json
import re

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import wardround
from tests.support.servers import mock_server
from wardround.evaluation.results import Results
from wardround.report.formatting import format_percent
from wardround.report.page import render_report_page

REPORTS = ("simulation", "unevaluated", "federation", "site")
AHEAD, TIED, BEHIND = (
    {"value": value, "low": value - 0.05, "high": value + 0.05, "reason": None} for value in (0.1, 0.04, -0.1)
)


def render_results(results):
    return render_report_page(Results.model_validate(results))


def extract_text(page):
    """Return the visible text of an HTML string or file."""
    page = page if isinstance(page, str) else page.read_text()
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])).split())


def test_shareable_outputs_contain_no_note_image_path_or_id(outputs):
    assert {problem["severity"] for problem in outputs.results["checks"]["problems"]} >= {"error", "warning"}
    side_files = [path for name in ("results.json", "model-card.md") for path in outputs.directory.rglob(name)]
    assert len(side_files) == 7
    for path in [*(outputs.pages[kind] for kind in REPORTS), *side_files]:
        assert not re.search(
            f"secret|moss|base64|{re.escape(str(outputs.directory.parent))}", path.read_text(), re.I
        ), path
    assert "SECRET" in outputs.pages["explanation"].read_text()


@pytest.mark.parametrize("kind", REPORTS)
def test_report_states_purpose_and_shows_no_raw_value(outputs, kind):
    assert "Not a medical device" in extract_text(outputs.pages[kind])
    assert not re.search(r"\b(nan|NaN|None|inf)\b", extract_text(outputs.pages[kind]))


def test_report_orders_sections_after_summary(outputs):
    page = outputs.pages["simulation"].read_text()
    order = ["comparison", "modalities", "privacy", "holdings", "labels", "learning", "costs", "checks", "repeat"]
    assert re.findall('<section id="(.*?)"', page) == order
    assert f"right label for {outputs.results['runs'][0]['accuracy']:.1%}" in extract_text(
        page.partition("<section")[0]
    )
    assert "No patient or duplicate image is in both training and test" in extract_text(page)


def test_federation_results_contain_no_per_site_figure(outputs):
    results = json.loads((outputs.directory / "federation" / "results.json").read_text())
    tests = [table[table["split"] == "test"] for table in outputs.group.tables.values()]
    assert results["evaluation"]["scores"]["records"] == sum(map(len, tests))
    assert results["data"].pop("sites") == results["evaluation"].pop("sites") == ["birch", "cedar", "elm"]
    assert not re.search("birch|cedar|elm", json.dumps(results))
    assert extract_text(outputs.pages["federation"]).count("birch") == 1


def test_report_attributes_single_site_evaluation_to_that_site(consortium):
    group = consortium("open")
    model, name, file = group.run_all_rounds(), group.names[0], group.directory / "one.evaluation"
    wardround.evaluate(
        model, group.tables[name], study=group.study, name=name, home=group.homes / name, out=file, yes=True
    )
    group.combine([file])
    page = extract_text(group.directory / "model" / "report.html")
    assert f"That is at {name} only." in page
    assert "No site's own counts" not in page


def test_site_report_compares_with_local_model(outputs):
    group = outputs.group
    [alone] = wardround.simulate(group.tables["birch"], study=group.study, methods="pooled")["runs"]
    page = extract_text(outputs.pages["site"])
    assert f"The site's own model does so for {alone['accuracy']:.1%}" in page
    assert "cedar" not in page


@pytest.mark.parametrize(
    ("accuracy", "balanced", "headline"),
    [
        ([AHEAD] * 5, [TIED] * 5, "is better than what any site could"),
        ([AHEAD] * 4 + [TIED], [TIED] * 5, "clearly better than what 4 of 5 sites could"),
        ([AHEAD] * 5, [AHEAD] * 4 + [BEHIND], "clearly better than what 4 of 5 sites could"),
        ([TIED] * 5, [TIED] * 5, "not clearly better"),
        ([AHEAD] * 4 + [BEHIND], [TIED] * 5, "worse than what 1 of 5 sites could"),
    ],
)
def test_report_headline_follows_intervals(outputs, accuracy, balanced, headline):
    results = copy.deepcopy(outputs.results)
    for run, *ahead in zip([run for run in results["runs"] if run["site"]], accuracy, balanced, strict=True):
        run["ahead"] = dict(zip(("accuracy", "balanced_accuracy"), ahead, strict=True))
    assert headline in re.search("took no part</h2>\\s*<p><b>(.*)</b>", render_results(results))[1]


@pytest.mark.parametrize(
    ("log_loss", "headline"),
    [
        ([AHEAD] * 5, "is better at every site."),
        ([AHEAD] * 3 + [TIED, BEHIND], "is better at 3 sites, not clearly different at 1 site and worse at 1 site."),
    ],
)
def test_report_leads_with_adapted_model_at_each_site(outputs, log_loss, headline):
    results = copy.deepcopy(outputs.results)
    sites = [run["own_patients"] for run in results["runs"] if run["site"]]
    for site, gain in zip(sites, log_loss, strict=True):
        site["adapted_ahead"] = {"accuracy": TIED, "balanced_accuracy": TIED, "log_loss": gain}
    sites[0]["adapted"]["accuracy"] = 0.123
    page = render_results(results)
    assert re.search("<h1>(.*)</h1>", page)[1].endswith(headline)
    assert "12.3%" in page.partition("took no part")[0]


def test_report_warns_of_low_sensitivity_before_first_section(outputs):
    results = copy.deepcopy(outputs.results)
    assert "misses many" not in render_results(results)
    results["evaluation"]["scores"]["labels"]["blue"] |= {"cases": 40, "sensitivity": AHEAD}
    assert "It finds only 10% of blue." in extract_text(render_results(results).partition("<section")[0])


def test_report_warns_of_rare_label_only_if_whole_interval_is_low(outputs):
    results = copy.deepcopy(outputs.results)
    blue = results["evaluation"]["scores"]["labels"]["blue"]
    blue |= {"cases": 10, "sensitivity": AHEAD}
    assert "It finds only 10% of blue." in render_results(results)
    blue["sensitivity"] = AHEAD | {"high": 0.8}
    assert "misses many" not in render_results(results)


def test_report_of_open_simulation_summarizes_private_scores(outputs):
    [private] = [run for run in outputs.results["runs"] if run["privacy"] == "private"]
    summary = extract_text(outputs.pages["simulation"].read_text().partition('class="tiles"')[0])
    assert f"accuracy would be {format_percent(private['accuracy'])}" in summary
    assert f"balanced accuracy {format_percent(private['balanced_accuracy'])} instead of" in summary


def test_report_recommends_adapt_if_local_model_wins_and_adapt_applies(outputs):
    results = copy.deepcopy(outputs.results)
    comparisons = [run["own_patients"] for run in results["runs"] if run["site"]]
    for comparison in comparisons:
        comparison["ahead"] = {"accuracy": TIED, "balanced_accuracy": TIED}
    assert "wardround adapt" not in render_results(results)
    comparisons[0]["ahead"]["accuracy"] = BEHIND
    assert "wardround adapt" in render_results(results).partition("<section")[0]
    results["data"]["adapted"] = True
    assert "wardround adapt" not in render_results(results)


def test_report_of_adapted_model_names_unseen_labels(outputs, tmp_path):
    table = outputs.group.tables["birch"].query("label != 'blue'")
    adapted, _ = wardround.adapt(outputs.directory / "federation", table)
    wardround.evaluate(adapted, table, report=tmp_path / "own.html")
    assert "It was adapted to records with no blue." in extract_text(tmp_path / "own.html")


def test_report_warns_of_unmasked_label_words(outputs):
    results = copy.deepcopy(outputs.results)
    assert "It can read the answer" not in render_results(results)
    results["encoders"]["text"]["mask"] = False
    assert "It can read the answer" in render_results(results)


def test_report_warns_of_miscalibration_despite_calibrated_copy(outputs):
    results = copy.deepcopy(outputs.results)
    results["evaluation"]["scores"]["calibration_error"], results["evaluation"]["calibrated_error"] = AHEAD, TIED
    assert "Its probabilities are not risks" in render_results(results)
    del results["calibration"]["folder"]
    assert "Its probabilities are not risks" not in render_results(results)


def test_site_report_marks_coverage_of_calibrated_model_as_not_held_out(outputs, tmp_path):
    wardround.evaluate(outputs.directory / "federation", outputs.group.tables["birch"], report=tmp_path / "own.html")
    assert "calibration error are not held out" in extract_text(tmp_path / "own.html")
    assert "are not held out" not in extract_text(outputs.pages["site"])


def test_site_report_shows_reasons_for_undefined_metrics(outputs, tmp_path):
    table = outputs.group.table.query("label == 'blue' and clinic == 'fir'")
    wardround.evaluate(outputs.directory / "federation", table, report=tmp_path / "own.html", home=tmp_path)
    page = extract_text(tmp_path / "own.html")
    assert "green 0 cases undefined no case of this label" in page
    assert "undefined every record has this label" in page
    assert "The mean area is undefined (it needs records with a label and records without it)" in page


def test_report_and_card_show_low_snr_metrics_as_undefined(consortium):
    group = consortium("private", ("ash", "birch", "cedar"), epsilon=0.02)
    model, files = group.run_all_rounds(), {name: group.directory / f"{name}.evaluation" for name in group.names}
    for name, file in files.items():
        site_options = {"name": name, "home": group.homes / name, "out": file}
        wardround.evaluate(model, group.tables[name], study=group.study, yes=True, **site_options)
    group.combine(files.values())
    assert "accuracy of the shared model is undefined: too few cases" in extract_text(
        group.directory / "model" / "report.html"
    )
    assert "| Accuracy | undefined: too few cases" in (group.directory / "model" / "model-card.md").read_text()


@pytest.mark.network
def test_report_marks_and_ablates_generated_text(clinics, tiny_encoders, tmp_path, monkeypatch):
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
    table = pd.read_csv(clinics).head(60).drop(columns="note")
    options = {"methods": "fedensemble", "settings": {"local_epochs": 1}, "sites": 2, "image_root": clinics.parent}
    with mock_server() as server:
        monkeypatch.setenv("WARDROUND_REPORT_SERVER", server.url)
        results = wardround.simulate(table, tmp_path / "out", reports="seer", **options, **tiny_encoders)
    assert [run["modalities"] for run in results["runs"]] == [["image", "text"], ["image"]]
    assert results["data"]["reports"] == {"written": 60, "refused_or_empty": 0}
    page = extract_text(tmp_path / "out" / "report.html")
    assert "The text is generated, not clinical. seer wrote it" in page
    assert f"Image alone {format_percent(results['runs'][1]['accuracy'])}" in page
    assert "generated by seer" in (tmp_path / "out" / "model" / "model-card.md").read_text()


@pytest.mark.parametrize("methods", [["local"], ["pooled"], ["local", "closed-form"]])
def test_report_selects_main_run_if_control_is_first(clinics, tiny_encoders, tmp_path, methods):
    runs = wardround.simulate(clinics, tmp_path, methods=methods, text="note", sites=2, **tiny_encoders)["runs"]
    main = next(run for run in runs if run["method"] == methods[-1])
    assert f"right label for {format_percent(main['accuracy'])}" in extract_text(tmp_path / "report.html")


def test_model_card_shows_pooled_scores_and_escapes_labels(outputs):
    scores = json.loads((outputs.directory / "federation" / "results.json").read_text())["evaluation"]["scores"]
    card = (outputs.directory / "federation" / "model-card.md").read_text()
    assert "This model is for research. It is not a medical device" in card
    assert f"| Accuracy | {scores['accuracy']['value']:.3f} (" in card
    assert "<script>" not in MarkdownIt().render(card)
    assert html.escape(outputs.label) in MarkdownIt().render(card)


def test_format_percent_never_rounds_to_zero_or_hundred():
    assert [format_percent(share, 0) for share in (0, 0.004, 0.5, 0.996, 1)] == ["0%", "<1%", "50%", ">99%", "100%"]
