"""Printing an evaluation."""

from collections.abc import Iterable, Sequence

from wardround.cli.display import print_site_metrics, print_table
from wardround.errors import format_list
from wardround.evaluation.intervals import Metric
from wardround.evaluation.metrics import LabelScores
from wardround.evaluation.results import Evaluation
from wardround.models.model import Model

OVERALL_METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "calibration_error": "calibration error",
}
LABEL_METRIC_TITLES = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "auroc": "AUROC",
}


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the overall metrics, and one table each for the labels and for every grouping column."""
    scores = evaluation.scores
    if scores.noisy:
        print(f"About {scores.patients:,} held-out patients, each counted once. The 95% intervals include the noise.")
    else:
        population = (
            "held-out patients" if evaluation.held_out else "patients, NOT ALL HELD OUT, so scores may be too good"
        )
        print(f"{scores.records:,} records of {scores.patients:,} {population}. Intervals are 95%.")
    if (site := evaluation.own_patients) and site.adapted and site.adapted_ahead:
        print()
        print_site_metrics("this site's patients", site.alone, site.shared, site.adapted)
        accuracy, log_loss = site.adapted_ahead["accuracy"], site.adapted_ahead["log_loss"]
        print(f"Against alone, the adapted model gains {accuracy} in accuracy, and {log_loss} in log loss.")
        print("\nThe model as given:", end="")
    metrics = {title: getattr(scores, name) for name, title in OVERALL_METRIC_TITLES.items()}
    metrics["calibration error, once calibrated"] = evaluation.calibrated_error
    if evaluation.sets:
        metrics |= {"label sets with the true label": evaluation.sets.coverage, "labels in a set": evaluation.sets.size}
        metrics["undecided (empty) sets"] = evaluation.sets.empty if not evaluation.sites else None
    metrics["unfamiliar images"] = evaluation.unfamiliar
    print()
    print_table(["", "all"], ([title, metric] for title, metric in metrics.items() if metric))
    if evaluation.sets and not evaluation.sites:
        print("If these patients helped to calibrate the model, its calibration error and sets look a little too good.")

    label_coverage = evaluation.sets.labels if evaluation.sets else {}
    _print_metrics(
        ["label", "cases", *LABEL_METRIC_TITLES.values(), *["in set"] * bool(label_coverage)],
        (
            [
                label,
                _format_case_count(label_scores, scores.noisy),
                *(getattr(label_scores, name) for name in LABEL_METRIC_TITLES),
                *filter(None, [label_coverage.get(label)]),
            ]
            for label, label_scores in scores.labels.items()
        ),
    )
    for column, groups in evaluation.groups.items():
        rows = (
            [group, group_scores.patients, *(getattr(group_scores, name) for name in OVERALL_METRIC_TITLES)]
            for group, group_scores in groups.items()
        )
        _print_metrics([column, "patients", *OVERALL_METRIC_TITLES.values()], rows)


def print_pooled_evaluation(model: Model) -> None:
    """Print the pooled evaluation and the calibration of `model`."""
    evaluation = Evaluation.model_validate(model.evaluation)
    print(f"Sites: {', '.join(evaluation.sites)}. Privacy: {evaluation.privacy}.")
    print_evaluation(evaluation)
    assert model.calibration
    print(f"\nTemperature: {model.temperature:.2f}.")
    if not (sets := model.calibration.sets):
        print("Label sets: none, since there are too few patients to promise any coverage.")
    else:
        print(f"Label sets should hold the true label {sets.coverage:.0%} of the time.")
        if unassured_labels := [label for label in model.labels if label not in sets.assured]:
            print(f"With so few cases, that is not promised for any one of {format_list(unassured_labels, 50)} alone.")
    if model.study.image and not model.calibration.ood_detector:
        print("Unfamiliar images are not flagged, since there are too few patients to tell what is familiar.")


def _format_case_count(scores: LabelScores, is_noisy: bool) -> object:
    """A noisy count can be about a dozen when the true count is zero."""
    if not is_noisy:
        return scores.cases
    return "few or none" if scores.sensitivity.value is None else f"about {scores.cases:,}"


def _print_metrics(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table in which each undefined metric refers to a footnote with its reason."""
    footnotes: dict[str | None, int] = {}

    def format_cell(value: object) -> object:
        if not isinstance(value, Metric):
            return value if str(value).isprintable() else repr(value)
        if value.value is None:
            return f"undefined [{footnotes.setdefault(value.reason, len(footnotes) + 1)}]"
        return f"{value.value:.2f} ({value.low:.2f}-{value.high:.2f})"

    print()
    print_table(header, (list(map(format_cell, row)) for row in rows))
    for reason, number in footnotes.items():
        print(f"[{number}] {reason}")
