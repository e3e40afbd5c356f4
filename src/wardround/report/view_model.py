"""Select, from the results, the runs that each section of the report compares."""

from dataclasses import dataclass
from functools import cached_property

from wardround.evaluation.intervals import Metric
from wardround.evaluation.metrics import Scores
from wardround.evaluation.results import Results, RunResult, SiteComparison
from wardround.report.formatting import capitalize_first, format_count, format_run_privacy, format_run_title
from wardround.simulation.controls import CONTROLS

MAX_SITE_BARS = 10


@dataclass(frozen=True)
class Bar:
    """One row of a bar chart."""

    name: str
    subtitle: str
    css_class: str
    metrics: dict[str, Metric]


@dataclass(frozen=True)
class ReportView:
    """The values that the report's text and templates derive from `results`."""

    results: Results

    @cached_property
    def main_run(self) -> RunResult:
        """The run that the report is about."""
        return next(run for run in self.results.runs if run.main)

    @property
    def scores(self) -> Scores | None:
        """The main model's scores, or None before it is evaluated."""
        return self.results.evaluation.scores if self.results.evaluation else None

    @property
    def model_name(self) -> str:
        """The main model's name in a sentence, after "the"."""
        if self.main_run.method in CONTROLS:
            return "pooled model" if self.main_run.method == "pooled" else f"model of {self.main_run.site} alone"
        return "adapted model" if self.results.data.adapted else "shared model"

    @property
    def calibrated_directory(self) -> str | None:
        """The directory of the calibrated copy, if the main model is saved without calibration."""
        return self.results.calibration.folder if self.results.calibration else None

    @property
    def can_adapt(self) -> bool:
        """Whether `adapt` accepts the main model."""
        return self.model_name == "shared model"

    @cached_property
    def adapted_sites(self) -> dict[str, SiteComparison]:
        """The comparisons that include an adapted model, by site name and by increasing gain in accuracy."""
        evaluation = self.results.evaluation
        sites = {str(run.site): comparison for run, comparison in self.site_comparisons}
        if evaluation and evaluation.own_patients:
            sites = {self.results.data.site or "this site": evaluation.own_patients}
        gains = {name: site.adapted_ahead["accuracy"].value or 0 for name, site in sites.items() if site.adapted_ahead}
        return {name: sites[name] for name in sorted(gains, key=lambda name: (gains[name], name))}

    @property
    def caption_model(self) -> str | None:
        """The vision-language model that generated the text, if any."""
        text = self.results.encoders.text
        return text.reports.model if text and text.reports else None

    @cached_property
    def local_runs(self) -> list[RunResult]:
        """The single-site runs that the main run is compared with, best first."""
        runs = [run for run in self._full_runs if run.method == "local" and run.ahead]
        return sorted(runs, key=lambda run: (run.accuracy or 0) + (run.balanced_accuracy or 0))[::-1]

    @cached_property
    def site_comparisons(self) -> list[tuple[RunResult, SiteComparison]]:
        """The `local_runs` whose site has held-out patients, by increasing gain from the main model."""
        pairs = [(run, run.own_patients) for run in self.local_runs if run.own_patients and run.own_patients.records]
        return sorted(pairs, key=lambda pair: pair[1].ahead["accuracy"].value or 0)

    @cached_property
    def pooled_run(self) -> RunResult | None:
        """The pooled control, unless it is the main run."""
        return next((run for run in self._full_runs if run.method == "pooled" and not run.main), None)

    @cached_property
    def other_privacy_run(self) -> RunResult | None:
        """The main method with noise if the main run has none, and vice versa."""
        runs = (run for run in self._full_runs if run.method == self.main_run.method and run.site is None)
        return next((run for run in runs if run.privacy != self.main_run.privacy), None)

    @cached_property
    def timed_runs(self) -> list[RunResult]:
        """The runs with their own measured costs: the main run first, single-site runs last."""
        runs = [run for run in self._full_runs if run.seconds is not None and not run.same_as_shared]
        return sorted(runs, key=lambda run: (not run.main, run.method == "local"))

    @property
    def model_bars(self) -> list[Bar]:
        """The main model, other methods, the pooled control and the sites' own models."""
        main = self.main_run
        others = [run for run in self._full_runs if run.method not in (*CONTROLS, main.method)]
        bars = [Bar(capitalize_first(self.model_name), _format_training(main), "shared", main.metrics)]
        bars += [Bar("Shared model", _format_training(run), "rival", run.metrics) for run in others]
        if self.pooled_run:
            bars.append(Bar("All records pooled", "if data could be moved", "pooled", self.pooled_run.metrics))
        runs = self.local_runs or [run for run in self._full_runs if run.method == "local" and not run.main]
        prefixes = dict.fromkeys(range(len(runs)), "")
        if len(runs) > MAX_SITE_BARS:
            ranks = {0: "best", len(runs) // 2: "middle", len(runs) - 1: "worst"}
            prefixes = {index: f"{rank} of {len(runs)}, " for index, rank in ranks.items()}
        for index, prefix in prefixes.items():
            subtitle = prefix + format_count(self.get_patient_count(runs[index]), "patient")
            bars.append(Bar(format_run_title(runs[index]), subtitle, "alone", runs[index].metrics))
        return bars

    @property
    def modality_bars(self) -> list[Bar]:
        """For each run with ablations: all modalities together, then each ablation."""
        names, bars = {"text": "generated text" if self.caption_model else "notes"}, []

        def format_modalities(run: RunResult) -> str:
            return capitalize_first(" and ".join(names.get(name, name) for name in run.modalities))

        for full in filter(None, (self.main_run, self.other_privacy_run)):
            if ablations := [run for run in self.results.runs if run.part and run.privacy == full.privacy]:
                subtitle = _format_noise(full) if self.other_privacy_run else ""
                bars.append(Bar(format_modalities(full), subtitle, _get_css_class(full), full.metrics))
                bars += [Bar(f"{format_modalities(run)} alone", subtitle, "part", run.metrics) for run in ablations]
        return bars

    @property
    def privacy_bars(self) -> list[Bar]:
        """The main method with noise, then without."""
        runs = sorted(filter(None, (self.main_run, self.other_privacy_run)), key=lambda run: run.privacy != "private")
        return [
            Bar(
                capitalize_first(_format_noise(run)),
                "this report's model" if run.main else "",
                _get_css_class(run),
                run.metrics,
            )
            for run in runs
        ]

    @property
    def most_common_error(self) -> tuple[int, float, str, str] | None:
        """Its count, its fraction of the true label's cases, the true label and the predicted label."""
        labels, confusion = self.results.data.labels, self.scores.confusion if self.scores else None
        errors = (
            (count, count / sum(row), labels[true], labels[predicted])
            for true, row in enumerate(confusion or [])
            for predicted, count in enumerate(row)
            if count and true != predicted
        )
        return max(errors, default=None)

    def get_patient_count(self, local_run: RunResult) -> int:
        """Return the number of training patients at the site of `local_run`."""
        assert self.results.data.patients_at_site and local_run.site is not None
        return self.results.data.patients_at_site[local_run.site]

    def find_unseen_labels(self, local_run: RunResult) -> list[str]:
        """Return the labels without a training patient at the site of `local_run`."""
        data = self.results.data
        assert data.patients_by_site and local_run.site is not None
        counts = data.patients_by_site[local_run.site]
        return [label for label, count in zip(data.labels, counts, strict=True) if not count]

    @cached_property
    def _full_runs(self) -> list[RunResult]:
        return [run for run in self.results.runs if not run.part]


def _format_training(run: RunResult) -> str:
    return f"{run.trained_with}, {format_run_privacy(run)}"


def _format_noise(run: RunResult) -> str:
    return f"with noise, ε {run.epsilon:g}" if run.privacy == "private" else "without noise"


def _get_css_class(run: RunResult) -> str:
    return "shared" if run.main else "pooled"
