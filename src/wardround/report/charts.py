"""The geometry of line and scatter charts, which a template renders as SVG.

No plotting library is used: importing one takes longer than rendering the page, and labels must remain selectable text.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wardround.evaluation.metrics import Scores
from wardround.report.formatting import format_run_privacy, format_run_title
from wardround.report.view_model import ReportView

LEFT, RIGHT, TOP, BOTTOM = 50, 344, 10, 256  # the plot area within a 360 × 300 view box
COLOR_COUNT = 7  # the classes c0 to c6 of style.css; further series are gray
ROUND_METRIC_TITLES = {
    "balanced_accuracy": "Balanced accuracy",
    "training_loss": "Training loss",
    "held_out_loss": "Held-out loss",
}

type Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """`ticks` maps values to tick labels. The lowest and the highest are the axis limits."""

    title: str
    ticks: dict[float, str]
    logarithmic: bool = False

    def normalize(self, value: float) -> float:
        """Return the position of `value` along the axis, from 0 to 1."""
        scale = math.log if self.logarithmic else float
        low, high = scale(min(self.ticks)), scale(max(self.ticks))
        return (scale(value) - low) / (high - low)


@dataclass(frozen=True)
class Series:
    """A line or, unless `joined`, a scatter. An empty `name` omits it from the legend. `radii` size the markers."""

    name: str
    css_class: str
    points: Sequence[Point]
    radii: Sequence[float] = ()
    joined: bool = True


@dataclass(frozen=True)
class Chart:
    """Series on two axes. `diagonal` adds the reference line y = x."""

    x: Axis
    y: Axis
    series: list[Series]
    diagonal: bool = False

    def project(self, point: Point) -> Point:
        """Convert data coordinates to view box coordinates."""
        x, y = self.x.normalize(point[0]), self.y.normalize(point[1])
        return round(LEFT + x * (RIGHT - LEFT), 1), round(BOTTOM - y * (BOTTOM - TOP), 1)

    def format_polyline(self, points: Iterable[Point]) -> str:
        """Return the `points` attribute of an SVG polyline."""
        return " ".join("{},{}".format(*self.project(point)) for point in points)


def build_roc_chart(scores: Scores) -> Chart | None:
    """Plot each label's ROC curve. The labels with the lowest AUROC get the colors."""
    curves = sorted((label.auroc.value, name, label.roc) for name, label in scores.labels.items() if label.roc)
    colored, gray = curves[:COLOR_COUNT], curves[COLOR_COUNT:]
    series = [Series(f"{name}, {auroc:.3f}", f"c{index}", roc) for index, (auroc, name, roc) in enumerate(colored)]
    series += [
        Series("" if index else f"{len(gray)} more, {auroc:.3f} or above", "rest", roc)
        for index, (auroc, _, roc) in enumerate(gray)
    ]
    axes = _build_percent_axis("1 − specificity"), _build_percent_axis("Sensitivity")
    return Chart(*axes, series, diagonal=True) if series else None


def build_reliability_chart(scores: Scores) -> Chart | None:
    """Plot observed accuracy against confidence, with marker areas by count."""
    if not (bins := scores.reliability):
        return None
    max_count = max(entry.count for entry in bins)
    radii = [round(2 + 6 * math.sqrt(entry.count / max_count), 1) for entry in bins]
    series = Series("", "shared", [(entry.confidence, entry.observed) for entry in bins], radii, joined=False)
    axes = _build_percent_axis("Stated probability"), _build_percent_axis("How often it was right")
    return Chart(*axes, [series], diagonal=True)


def build_sample_size_chart(view: ReportView) -> Chart | None:
    """Plot the balanced accuracy of the main and the single-site models against their training patients."""
    total, main_score = view.results.data.training_patients, view.main_run.balanced_accuracy
    if not view.local_runs or not total or main_score is None or view.results.kind != "simulation":
        return None
    points = [(view.get_patient_count(run), run.balanced_accuracy or 0) for run in view.local_runs]
    series = [
        Series(view.model_name, "shared", [(total, main_score)], [7], joined=False),
        Series("a site alone", "alone", points, [5 if len(points) < 20 else 3] * len(points), joined=False),
    ]
    candidates = [mantissa * 10**exponent for exponent in range(9) for mantissa in (1, 3)]
    low = max(tick for tick in candidates if tick <= min(points)[0])
    high = min(tick for tick in candidates if tick > total)
    values = [tick for tick in candidates if low <= tick <= high]
    ticks = {float(tick): f"{tick:,}" if len(values) < 7 or str(tick)[0] == "1" else "" for tick in values}
    return Chart(Axis("Training patients", ticks, logarithmic=True), _build_percent_axis("Balanced accuracy"), series)


def build_round_charts(view: ReportView) -> list[Chart]:
    """Plot each of `ROUND_METRIC_TITLES` that a multi-round run recorded against the round."""
    runs = [run for run in view.results.runs if len(run.rounds) > 1 and run.method != "local"][:COLOR_COUNT]
    last_round = max((entry["round"] for run in runs for entry in run.rounds), default=0)
    step = math.ceil(last_round / 8) or 1
    x = Axis("Round", {float(tick): str(tick) for tick in range(1, last_round + step, step)})
    charts = []
    for metric, title in ROUND_METRIC_TITLES.items():
        series = []
        for index, run in enumerate(runs):
            if points := [(entry["round"], entry[metric]) for entry in run.rounds if entry.get(metric) is not None]:
                name = f"{format_run_title(run)}, {format_run_privacy(run)}"
                series.append(Series(name, f"c{index}", points, [2.5] * len(points) if len(points) < 30 else ()))
        if series:
            maximum = max(value for line in series for _, value in line.points)
            y = _build_linear_axis(title, maximum) if "loss" in metric else _build_percent_axis(title)
            charts.append(Chart(x, y, series))
    return charts


def _build_percent_axis(title: str) -> Axis:
    return Axis(title, {quarter / 4: f"{25 * quarter}%" for quarter in range(5)})


def _build_linear_axis(title: str, maximum: float) -> Axis:
    unit = 10.0 ** math.floor(math.log10(max(maximum, 1e-6) / 4))
    step = next(mantissa * unit for mantissa in (1, 2, 5, 10) if 4 * mantissa * unit >= maximum)
    return Axis(title, {tick * step: f"{tick * step:.3g}" for tick in range(5)})
