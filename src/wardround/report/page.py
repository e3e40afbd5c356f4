"""Render self-contained HTML pages, which open offline and make no requests."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from wardround.evaluation.results import Results
from wardround.report import charts, formatting
from wardround.report.summary import build_site_summary, build_summary, get_verdict
from wardround.report.view_model import ReportView
from wardround.report.warnings import collect_warnings

FILTERS = {
    "capitalize_first": formatting.capitalize_first,
    "duration": formatting.format_duration,
    "join_names": formatting.join_names,
    "percent": formatting.format_percent,
    "pluralize": formatting.format_count,
    "points": formatting.format_points,
    "run_privacy": formatting.format_run_privacy,
    "run_title": formatting.format_run_title,
    "signed": formatting.format_signed,
    "verdict": get_verdict,
}
GLOBALS = {"charts": charts, "METRIC_TITLES": formatting.METRIC_TITLES, "format_subgroup": formatting.format_subgroup}


def render_report_page(results: Results) -> str:
    """Return the HTML of report.html. Each field of `results` is a template variable."""
    view = ReportView(results)
    context = dict(results) | {"view": view, "summary": build_summary(view), "warnings": collect_warnings(view)}
    return render_template("report", site_summary=build_site_summary(view), **context)


def render_template(name: str, **context: Any) -> str:
    """Render templates/`name`.html.jinja with the variables in `context`, which are HTML-escaped."""
    return _get_environment().get_template(f"{name}.html.jinja").render(context)


@cache
def _get_environment() -> Environment:
    environment = Environment(loader=PackageLoader("wardround.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= FILTERS
    environment.globals |= GLOBALS
    return environment
