"""The report's "When not to trust it" list: limitations that a clinician should read before the tables."""

from collections.abc import Iterator

from wardround.evaluation.metrics import LabelScores
from wardround.evaluation.results import Evaluation
from wardround.report.formatting import format_percent, format_subgroup, join_names
from wardround.report.summary import get_verdict
from wardround.report.view_model import ReportView
from wardround.validation.notes import LEAKING_WORD

MIN_CASES = 20
MIN_SENSITIVITY, MIN_PPV = 0.7, 0.5
MAX_CALIBRATION_ERROR, MAX_OOD_FRACTION = 0.05, 0.1

type ReportWarning = tuple[str, str]  # title and detail


def collect_warnings(view: ReportView) -> list[ReportWarning]:
    """Return the warnings that apply to the main model, in display order."""
    warnings = [*_check_model(view), *_check_local_models(view)]
    if evaluation := view.results.evaluation:
        warnings += [*_check_labels(evaluation.scores.labels), *_check_patients(view, evaluation)]
    return warnings


def _check_model(view: ReportView) -> Iterator[ReportWarning]:
    results = view.results
    if results.evaluation and not results.evaluation.held_out:
        yield "These scores may be too high.", "The model may have been trained on the patients that it is scored on."
    if results.data.has_patient_ids is False:
        yield "The data has no patient ids.", "If a patient has several records, scores are too high and too sure."
    if view.main_run.drowned:
        yield "Privacy noise has drowned some labels.", f"Do not rely on it for {join_names(view.main_run.drowned)}."
    if view.caption_model:
        detail = f"{view.caption_model} wrote it from the images. It can be wrong, however fluent."
        yield "The text is generated, not clinical.", detail
    if (checks := results.checks) and (text := results.encoders.text):
        if not text.mask and checks.notes and (count := checks.notes.stating_label):
            yield (
                "It can read the answer.",
                f"{count:,} notes state their label, and the study does not mask such words.",
            )
        elif any(problem.kind == LEAKING_WORD for problem in checks.problems):
            yield "It may be reading the answer.", "Some words in the notes give the label away."


def _check_local_models(view: ReportView) -> Iterator[ReportWarning]:
    differences = [comparison.ahead for _, comparison in view.site_comparisons]
    if view.results.kind == "site":
        differences = [run.ahead or {} for run in view.local_runs]
    if view.can_adapt and "worse" in map(get_verdict, differences):
        detail = "The command wardround adapt combines the shared model with the site's own records and mix of labels."
        yield "A site that does better alone should adapt it.", detail
    if view.results.data.adapted and view.local_runs and (unseen := view.find_unseen_labels(view.local_runs[0])):
        yield "It may miss labels that are new here.", f"It was adapted to records with no {join_names(unseen)}."


def _check_labels(labels: dict[str, LabelScores]) -> Iterator[ReportWarning]:
    rare = [name for name, scores in labels.items() if scores.cases < MIN_CASES or scores.sensitivity.value is None]

    def format_labels_below(metric_name: str, minimum: float, template: str) -> list[str]:
        """List the labels below `minimum`, lowest first. A rare label's whole interval must be below."""
        below = sorted(
            (metric.value, name)
            for name, scores in labels.items()
            if (metric := getattr(scores, metric_name)).value is not None
            and (metric.high if name in rare else metric.value) < minimum
        )
        return [template.format(format_percent(value, 0), name) for value, name in below]

    if phrases := format_labels_below("sensitivity", MIN_SENSITIVITY, "{} of {}"):
        yield "It misses many cases of some labels.", f"It finds only {join_names(phrases)}."
    if phrases := format_labels_below("ppv", MIN_PPV, "{} of its calls of {}"):
        yield "Some of its answers are more often wrong than right.", f"It is right for only {join_names(phrases)}."
    if rare:
        yield "It is hardly tested on some labels.", f"There are too few held-out cases of {join_names(rare)}."


def _check_patients(view: ReportView, evaluation: Evaluation) -> Iterator[ReportWarning]:
    subgroups = [
        f"{format_percent(scores.accuracy.value, 0)} {format_subgroup(column, name)}"
        for column, groups in evaluation.groups.items()
        for name, scores in groups.items()
        if scores.accuracy.high is not None and scores.accuracy.high < (evaluation.scores.accuracy.value or 0)
    ]
    if subgroups:
        yield "It does worse for some patients.", f"Accuracy falls to {join_names(subgroups, 4)}."
    error = evaluation.scores.calibration_error
    if evaluation.calibrated_error and not view.calibrated_directory:
        error = evaluation.calibrated_error
    if error.value and error.value > MAX_CALIBRATION_ERROR and error.low:
        yield "Its probabilities are not risks.", f"They are off by about {100 * error.value:.0f} points on average."
    if evaluation.unfamiliar and (fraction := evaluation.unfamiliar.value or 0) > MAX_OOD_FRACTION:
        yield (
            "Many images here are unlike the study's.",
            f"The model flags {format_percent(fraction, 0)} as unfamiliar.",
        )
