"""The experiments by name, and the selection of their rows and seeds. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from wardround.errors import ConfigurationError, format_list
from wardround.papers import fedmme, omnimed
from wardround.papers.experiment import Experiment, Protocol, Row, Trial
from wardround.study import DEFAULT_METHOD, compute_json_digest

EXPERIMENTS = {experiment.name: experiment for experiment in (*omnimed.EXPERIMENTS, *fedmme.EXPERIMENTS)}
ALL = "all"


def get_experiments(name: str) -> list[Experiment]:
    """Return the experiment `name`, or for "all" every experiment that needs no specific download."""
    if name == ALL:
        generic_kinds = {"given", "dataset-a"}
        return [
            experiment
            for experiment in EXPERIMENTS.values()
            if {row.trial.corpus.kind for row in experiment.rows} <= generic_kinds
        ]
    if name not in EXPERIMENTS:
        raise ConfigurationError(
            f"There is no experiment {name!r}. Choose {ALL!r} or one of {format_list(EXPERIMENTS, 50)}."
        )
    return [EXPERIMENTS[name]]


@dataclass(frozen=True)
class Selection:
    """The cells to run. An empty field selects everything, and `settings` override each selected method's."""

    methods: tuple[str, ...] = ()
    alphas: tuple[float, ...] = ()
    rows: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def file_suffix(self) -> str:
        """Distinguishes the output files of a selection from those of the whole experiment and of other selections."""
        return "" if self == Selection() else f"-{compute_json_digest(repr(asdict(self)))[:8]}"

    def filter_experiments(self, experiments: list[Experiment]) -> list[Experiment]:
        """Return the experiments that have a selected row, with their other rows removed.

        Raises:
            ConfigurationError: A selected value occurs in no row, or no row has the selected combination.
        """
        rows = [row for experiment in experiments for row in experiment.rows]
        for option, selected, available in (
            ("--method", self.methods, [get_method_name(row.trial) for row in rows]),
            ("--alpha", self.alphas, [row.trial.alpha for row in rows if _depends_on_alpha(row.trial)]),
            ("--row", self.rows, [row.label for row in rows]),
        ):
            if unknown := [value for value in selected if value not in available]:
                choices = format_list([str(value) for value in dict.fromkeys(available)], 50)
                raise ConfigurationError(
                    f"{option} {unknown[0]} matches no row of the experiment. Choose from {choices}."
                )
        filtered = [self._filter_rows(experiment) for experiment in experiments]
        if not any(experiment.rows for experiment in filtered):
            raise ConfigurationError("No row matches --method, --alpha and --row together. Remove one of them.")
        return [experiment for experiment in filtered if experiment.rows]

    def override_protocol(self, protocol: Protocol) -> Protocol:
        """Return `protocol` with the selected seeds and settings, and a description that states them."""
        if self.seeds:
            description = f"{protocol.description} Seeds: {', '.join(map(str, self.seeds))}."
            protocol = replace(protocol, seeds=self.seeds, description=description)
        if not self.settings:
            return protocol

        def adapt_trial(trial: Trial) -> Trial:
            trial = protocol.adapt_trial(trial)
            return replace(trial, settings={**trial.settings, **self.settings})

        overrides = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return replace(
            protocol, adapt_trial=adapt_trial, description=f"{protocol.description} Overridden: {overrides}."
        )

    def _filter_rows(self, experiment: Experiment) -> Experiment:
        rows = tuple(filter(self._matches_row, experiment.rows))
        labels = {row.label for row in rows}
        return replace(
            experiment,
            rows=rows,
            pooled_row=experiment.pooled_row if experiment.pooled_row in labels else None,
            partition_row=experiment.partition_row if experiment.partition_row in labels else None,
        )

    def _matches_row(self, row: Row) -> bool:
        return (
            (not self.methods or get_method_name(row.trial) in self.methods)
            and (not self.alphas or row.trial.alpha in self.alphas or not _depends_on_alpha(row.trial))
            and (not self.rows or row.label in self.rows)
        )


def get_method_name(trial: Trial) -> str:
    """Return the trial's federated method or, for a control, its name: local, pooled, retrieval or alone."""
    if trial.procedure in ("federated", "one-shot"):
        return trial.method
    return "pooled" if trial.procedure == "centralised" else trial.procedure


def _depends_on_alpha(trial: Trial) -> bool:
    return get_method_name(trial) not in (DEFAULT_METHOD, "pooled", "retrieval", "alone")
