import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

import wardround
from wardround.cli import options as o
from wardround.cli.display import SITE_METRIC_TITLES, print_table

if TYPE_CHECKING:
    from wardround.methods.closed_form.utility_forecast import LabelForecast
    from wardround.methods.gain_forecast import GainForecast


def price(
    data: o.Data,
    study: o.Study,
    sites: Annotated[int | None, Option(description="How many sites you expect.", show_default="the roster's")] = None,
    patients: Annotated[
        int | None, Option(description="Over all sites.", show_default="as many at each as here")
    ] = None,
    epsilon: Annotated[float | None, Option(description="Try another budget.", show_default="the study's")] = None,
    *,
    columns: o.LocalDataGroup,
    as_json: o.Json = False,
) -> None:
    """Forecast what this site gains from a study, and which labels the noise would drown. Nothing is sent or spent."""
    forecast = wardround.price(data, study, sites=sites, patients=patients, epsilon=epsilon, **columns)
    if as_json:
        print(json.dumps(asdict(forecast), indent=2))
        return
    size = f"{forecast.patients:,} patients at {forecast.sites} sites"
    print(f"At ε = {forecast.epsilon:g}, with {size} in this site's mix:\n")
    if forecast.own_patients:
        _print_gains(forecast.own_patients)
    else:
        print("This site has too few patients to forecast its gain. It is likely to do better with a study than alone.")
    print("\nIn the shared model:")
    print_table(
        ["label", "patients here", "in all", "F1 without noise", "with", "outlook"], map(_format_row, forecast.labels)
    )
    print(
        f"A label needs about {forecast.fewest_per_label} patients over all sites. F1 is cross-validated on this site."
    )


def _print_gains(forecast: "GainForecast") -> None:
    def format_row(name: str, alone: float) -> list[object]:
        gains = (level.gains[name] for level in (forecast.private, forecast.masked))
        cells = (f"{alone + gain.value:.3f} ({gain.low:+.3f} to {gain.high:+.3f})" for gain in gains)
        return [SITE_METRIC_TITLES[name], alone, *cells]

    header = ["on this site's patients", "alone", "after a private study", "after a masked study"]
    print_table(header, (format_row(name, alone) for name, alone in forecast.alone.items()))
    print("The figures are for the adapted model. Each range should hold its change from alone 8 times in 10.")
    print(_format_verdict(forecast))


def _format_verdict(forecast: "GainForecast") -> str:
    if forecast.private.worthwhile:
        return "A private study is likely to be worth it for this site."
    remedies = [f"a consortium of {forecast.patients_needed:,} patients"] if forecast.patients_needed else []
    remedies += [f"ε = {forecast.epsilon_needed:g}"] if forecast.epsilon_needed else []
    remedies += ["the masked level"] if forecast.masked.worthwhile else []
    verdict = "A private study is not worth it for this site's own patients: it would gain little over training alone. "
    if remedies:
        return f"{verdict}That would change with {', or '.join(remedies)}."
    return f"{verdict}Nor is a masked one of this size. A study could still add labels that this site lacks."


def _format_row(forecast: "LabelForecast") -> list[str]:
    scores = ("too few to judge" if f1 is None else f"{f1:.2f}" for f1 in (forecast.f1_without_noise, forecast.f1))
    return [
        forecast.label,
        f"{forecast.patients_here:.0f}",
        f"{forecast.patients:.0f}",
        *scores,
        _format_outlook(forecast),
    ]


def _format_outlook(forecast: "LabelForecast") -> str:
    if forecast.drowned is None:
        return "unknown: none here"
    if not forecast.drowned:
        return "not drowned"
    budget = f"ε = {math.ceil(10 * forecast.epsilon_needed) / 10:g}, or " if forecast.epsilon_needed else ""
    return f"drowned: needs {budget}a consortium of {forecast.patients_needed:,} patients"
