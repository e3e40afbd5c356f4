"""Run a simulation: train the requested methods, add the baselines, and calibrate the main model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wardround.encoders.weights import override_encoder_paths
from wardround.methods.registry import build_method, get_method_defaults
from wardround.models.model import Model
from wardround.simulation.comparison import Comparison, Run, get_main_run
from wardround.simulation.controls import CONTROLS
from wardround.study import DEFAULT_METHOD, Study
from wardround.transports.costs import Costs
from wardround.transports.in_process import simulate_evaluation


@dataclass(frozen=True)
class Simulation:
    """The `runs` on a partition and, if the evaluation exchange ran, its calibrated model and its costs."""

    comparison: Comparison
    runs: list[Run]
    calibrated_model: Model | None = None
    evaluation_costs: Costs | None = None


def select_trained_methods(names: Sequence[str], study: Study | None) -> list[str]:
    """Return the `names` that are not controls or, if there are none, the method of `study` or the default."""
    return [name for name in names if name not in CONTROLS] or [study.method.name if study else DEFAULT_METHOD]


def override_study(study: Study, privacy: Mapping[str, Any], seed: int | None, **encoders: str | None) -> Study:
    """Return `study` without its roster, and with the privacy fields, the seed and the encoder paths that are given."""
    study = override_encoder_paths(study, **encoders)
    return study.replace(
        privacy={**dict(study.privacy), **privacy}, seed=study.seed if seed is None else seed, roster=()
    )


def with_method(study: Study, name: str, settings: Mapping[str, Any]) -> Study:
    """Return `study` with the validated method `name`. `settings` extend the study's own, if it has that method."""
    inherited = study.method.settings if name == study.method.name else {}
    study = study.replace(method={**inherited, **settings, "name": name})
    if get_method_defaults(name, study.method.settings).text == "never" and study.image:
        study = study.replace(text=None)
    build_method(study)
    return study


def run_simulation(
    comparison: Comparison, names: Sequence[str], studies: Mapping[str, Study], *, compare: bool, calibrate: bool
) -> Simulation:
    """Train and score methods on one partition.

    Args:
        comparison: The partitioned data.
        names: The methods and controls to run, in order; by default those of `studies`.
        studies: The study of each method. A control uses the first.
        compare: Add the baselines of `Comparison.run_baselines`.
        calibrate: Run the evaluation exchange on the sites' held-out patients, if the main model is shareable.

    Returns:
        The simulation. At `private`, no model is `shareable`, since exact counts are reported beside it.
    """
    first_study = next(iter(studies.values()))
    if compare and first_study.method.name == DEFAULT_METHOD and not set(names) & set(CONTROLS):
        comparison = replace(comparison, statistics_cache={})  # the local control will be added
    runs = [run for name in names or studies for run in comparison.run_method(name, studies.get(name, first_study))]
    if compare:
        runs += comparison.run_baselines(runs)
    model, calibrated, costs = get_main_run(runs).model, None, None
    if calibrate and model.shareable:
        test_rows = dict.fromkeys(comparison.sites, np.zeros(0, int)) | dict(comparison.test_rows)
        datasets = {site: comparison.test.take(rows) for site, rows in test_rows.items()}
        calibrated, costs = simulate_evaluation(model, datasets)
    if first_study.privacy.level == "private":
        runs = [replace(run, model=_mark_simulated(run.model)) for run in runs]
        calibrated = _mark_simulated(calibrated) if calibrated else None
    return Simulation(comparison, runs, calibrated, costs)


def _mark_simulated(model: Model) -> Model:
    """A single site's model is already not shareable, and its card keeps stating that reason."""
    return replace(model, shareable=False, simulated=True) if model.shareable else model
