"""The report's headline and first paragraph. Only a difference whose interval excludes 0 is reported as one."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from wardround.evaluation.intervals import Metric
from wardround.evaluation.results import Evaluation
from wardround.report.formatting import format_count, format_percent, join_names
from wardround.report.view_model import ReportView

type Verdict = Literal["better", "worse", "mixed", "unclear"]

SITE_HEADLINES: dict[Verdict, str] = {
    "better": "For this site's patients, the {} is better than what the site could train alone.",
    "worse": "For this site's patients, the {} is worse than what the site could train alone.",
    "mixed": "For this site's patients, the {} is better in one way and worse in another than the site's own.",
    "unclear": "For this site's patients, the {} is not clearly better or worse than what the site could train alone.",
}
VERDICT_PHRASES = {"better": "better", "unclear": "not clearly different", "mixed": "mixed", "worse": "worse"}


@dataclass(frozen=True)
class Summary:
    """A headline, and the sentences below it."""

    headline: str
    sentences: list[str]


def get_verdict(differences: dict[str, Metric] | None) -> Verdict:
    """Classify paired `differences` by the signs of those whose interval excludes 0."""
    metrics = (differences or {}).values()
    is_better = any(metric.low is not None and metric.low > 0 for metric in metrics)
    is_worse = any(metric.high is not None and metric.high < 0 for metric in metrics)
    return "mixed" if is_better and is_worse else "better" if is_better else "worse" if is_worse else "unclear"


def build_site_summary(view: ReportView) -> Summary | None:
    """State whether each site's adapted model beats its own on its own patients. None if no site has adapted one."""
    if not (sites := list(view.adapted_sites.values())):
        return None
    verdicts = [get_verdict(site.adapted_ahead) for site in sites]
    if view.results.kind == "site":
        headline = SITE_HEADLINES[verdicts[0]].format("adapted model")
    else:
        clauses = [
            f"{phrase} at {'every site' if count == len(view.local_runs) else format_count(count, 'site')}"
            for verdict, phrase in VERDICT_PHRASES.items()
            if (count := sum(actual == verdict for actual in verdicts))
        ]
        headline = f"On each site's own patients, against training alone, the adapted model is {join_names(clauses)}."

    def compute_means(name: str) -> list[float]:
        pairs = [(site.alone[name] or 0, (site.adapted or {})[name] or 0) for site in sites]
        return [fmean(values) for values in zip(*pairs, strict=True)]

    accuracy, log_loss = compute_means("accuracy"), compute_means("log_loss")
    sentence = (
        f"{'Accuracy' if len(sites) == 1 else 'On average, accuracy'} goes from {format_percent(accuracy[0])} alone to "
        f"{format_percent(accuracy[1])} adapted, and log loss, where lower is better, from {log_loss[0]:.3f} to "
        f"{log_loss[1]:.3f}."
    )
    return Summary(headline, [sentence])


def build_summary(view: ReportView) -> Summary:
    """State how accurate the main model is, and whether it beats the sites' own models."""
    if not (evaluation := view.results.evaluation):
        sites = format_count(len(view.results.data.sites), "site")
        return Summary(
            f"The {view.model_name} is trained, and has not been evaluated.", [f"It was trained by {sites}."]
        )
    accuracy = _describe_accuracy(view, evaluation)
    if not view.local_runs:
        return Summary(accuracy, [_describe_missing_comparison(view, evaluation)])
    best = view.local_runs[0]
    local_accuracy = f"site's own model does so for {format_percent(best.accuracy)}."
    if view.results.kind == "site":
        sentences = [accuracy, f"The {local_accuracy}"]
        if unseen := view.find_unseen_labels(best):
            sentences.append(f"That model has never seen {join_names(unseen)}, so it would miss every such case.")
        return Summary(SITE_HEADLINES[get_verdict(best.ahead)].format(view.model_name), sentences)
    details = _describe_pooling(view), _describe_site_comparisons(view), _describe_noise_cost(view)
    return Summary(_build_overall_headline(view), [accuracy, f"The best {local_accuracy}", *filter(None, details)])


def _build_overall_headline(view: ReportView) -> str:
    verdicts = [get_verdict(run.ahead) for run in view.local_runs]
    better_count, worse_count, site_count = verdicts.count("better"), verdicts.count("worse"), len(verdicts)
    prefix = f"Over all patients, the {view.model_name} is"
    if better_count == site_count:
        return f"{prefix} better than what any site could train alone."
    if worse_count:
        return f"{prefix} worse than what {worse_count} of {format_count(site_count, 'site')} could train alone."
    if better_count:
        return f"{prefix} clearly better than what {better_count} of {site_count} sites could train alone."
    return f"{prefix} not clearly better than what a site could train alone."


def _describe_accuracy(view: ReportView, evaluation: Evaluation) -> str:
    scores, accuracy = evaluation.scores, evaluation.scores.accuracy
    if accuracy.value is None:
        return f"The accuracy of the {view.model_name} is undefined: {accuracy.reason}."
    subject = "It" if view.local_runs else f"The {view.model_name}"
    predicate = "gets every label right" if view.results.data.multi_label else "gives the right label"
    if scores.noisy:
        return f"{subject} {predicate} for about {format_percent(accuracy.value, 0)} of held-out patients."
    records = format_count(scores.records, "held-out record" if evaluation.held_out else "record")
    return f"{subject} {predicate} for {format_percent(accuracy.value)} of {records}."


def _describe_pooling(view: ReportView) -> str | None:
    if not (pooled := view.pooled_run):
        return None
    if (pooled.accuracy, pooled.macro_f1) == (view.main_run.accuracy, view.main_run.macro_f1):
        return "Pooling every record in one place would gain nothing."
    return f"Pooling every record in one place, without privacy, would give {format_percent(pooled.accuracy)}."


def _describe_site_comparisons(view: ReportView) -> str | None:
    sites: dict[str, list[str]] = {verdict: [] for verdict in VERDICT_PHRASES}
    for run, comparison in view.site_comparisons:
        sites[get_verdict(comparison.ahead)].append(str(run.site))
    if not view.site_comparisons or view.adapted_sites:
        return None
    if len(sites["unclear"]) == len(view.site_comparisons):
        return "On each site's own patients, it is not clearly better or worse than that site's model."

    def format_sites(names: list[str]) -> str:
        if len(names) == 1:
            return names[0]
        return "every site" if len(names) == len(view.local_runs) else format_count(len(names), "site")

    clauses = [f"{VERDICT_PHRASES[verdict]} at {format_sites(names)}" for verdict, names in sites.items() if names]
    prefix = "But on" if sites["worse"] and get_verdict(view.local_runs[0].ahead) == "better" else "On"
    return f"{prefix} each site's own patients, against that site's model, it is {join_names(clauses)}."


def _describe_noise_cost(view: ReportView) -> str | None:
    """A simulation has no noise by default, but a real study does, which can reverse the verdict."""
    private = view.other_privacy_run
    if not private or private.privacy != "private":
        return None
    prefix = "With the noise of a private study, the default between hospitals, accuracy would be "
    prefix += format_percent(private.accuracy)
    if private.balanced_accuracy is None:
        return f"{prefix}."
    noisy, exact = format_percent(private.balanced_accuracy), format_percent(view.main_run.balanced_accuracy)
    return f"{prefix}, and balanced accuracy {noisy} instead of {exact}."


def _describe_missing_comparison(view: ReportView, evaluation: Evaluation) -> str:
    if view.results.kind == "site":
        return "This data has no training records, so there is no model of the site's own to compare it with."
    if view.results.kind == "simulation":
        return "This run does not compare a shared model with the sites' own."
    evaluated, trained = evaluation.sites, view.results.data.sites
    scope = (
        "over all sites together" if set(evaluated) == set(trained) else f"at {join_names(evaluated or trained)} only"
    )
    return (
        f"That is {scope}. Whether it beats a site's own model, on that site's patients, "
        "is in the report that each site makes for itself."
    )
