"""Build the results of a simulation, a federation or one site, and write them with their report.

The results must contain no note, image, path or patient id, and a federation's no figure of a single site.
"""

import json
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.hub import get_public_name
from wardround.evaluation.local import evaluate_locally
from wardround.evaluation.results import (
    CalibrationSummary,
    CheckSummary,
    CostSummary,
    DataSummary,
    EncoderSummary,
    Evaluation,
    Provenance,
    ReportCounts,
    Results,
    ResultsKind,
    RunResult,
)
from wardround.federation.holdout import record_local_training
from wardround.models.model import Model
from wardround.outputs.directories import SIMULATION_LAYOUT, replace_output_directory
from wardround.report.page import render_report_page
from wardround.simulation.comparison import Comparison, build_run_result, get_main_run
from wardround.simulation.runner import Simulation
from wardround.storage import REPORT_FILE, RESULTS_FILE, PathLike, write_text
from wardround.study import Study, compute_json_digest, format_fingerprint
from wardround.transports.costs import Costs

MIN_GROUP_PATIENTS = 5  # the name of a smaller subgroup could be an id, a path or a note
LIBRARIES = ("numpy", "scipy", "pillow", "torch", "transformers")
SITE_COLUMN_PARTITION = "site column"
CHECKPOINT_DIRECTORY, CALIBRATED_MODEL_DIRECTORY = "checkpoints", "calibrated-model"


def write_results(directory: Path, results: Results) -> None:
    """Write results.json and report.html into `directory`."""
    text = json.dumps(results.model_dump(mode="json"), indent=2, ensure_ascii=False, allow_nan=False)
    write_text(directory / RESULTS_FILE, text + "\n")
    write_report(directory / REPORT_FILE, results)


def write_report(path: PathLike, results: Results) -> None:
    """Write the HTML report of `results` to `path`."""
    write_text(Path(path), render_report_page(results))


def write_simulation(directory: Path, simulation: Simulation, results: Results) -> None:
    """Replace `directory` with the results, the report, the first run's model and the calibrated model."""
    models = {"model": simulation.runs[0].model, CALIBRATED_MODEL_DIRECTORY: simulation.calibrated_model}
    with replace_output_directory(directory, SIMULATION_LAYOUT) as staging_directory:
        write_results(staging_directory, results)
        for name, model in models.items():
            if model:
                record_local_training(model, simulation.comparison.training)
                model.save(staging_directory / name)
    with suppress(OSError):  # it is missing, or holds the user's own files
        (directory / CHECKPOINT_DIRECTORY).rmdir()


def build_simulation_results(
    simulation: Simulation,
    checks: dict[str, Any],
    command: str,
    *,
    calibrated_directory: str | None = None,
    synthetic: bool = False,
) -> Results:
    """Build the results of a simulation.

    Args:
        simulation: The runs and their data.
        checks: The summary of the data's validation.
        command: The command line that repeats the simulation.
        calibrated_directory: Where the calibrated model is saved, if the main model is saved without calibration.
        synthetic: Whether the data is synthetic.
    """
    comparison, calibrated = simulation.comparison, simulation.calibrated_model
    model = get_main_run(simulation.runs).model
    evaluation = evaluate_locally(model, comparison.test)
    if calibrated and calibrated.evaluation:
        # The exchange cross-fits these. Scoring the calibrated model here would reuse the patients that fitted it.
        pooled = Evaluation.model_validate(calibrated.evaluation)
        update = {"sets": pooled.sets, "calibrated_error": pooled.calibrated_error, "privacy": pooled.privacy}
        evaluation = evaluation.model_copy(update=update)
    return _build_results(
        "simulation",
        model if calibrated_directory else calibrated or model,
        comparison.compare_runs(simulation.runs),
        evaluation,
        comparison=comparison,
        checks=checks,
        command=command,
        calibration=_summarize_calibration(calibrated or model, calibrated_directory),
        evaluation_costs=simulation.evaluation_costs,
        data_fields={"partition": comparison.scheme or SITE_COLUMN_PARTITION, "synthetic": synthetic or None},
    )


def build_federation_results(
    model: Model,
    *,
    costs: Costs | None = None,
    rounds: Iterable[dict[str, Any]] = (),
    synthetic: bool = False,
) -> Results:
    """Build the coordinator's results, with the pooled evaluation if `model` carries one."""
    evaluation = Evaluation.model_validate(model.evaluation) if model.evaluation else None
    run = build_run_result(model, evaluation.scores if evaluation else None, costs, rounds=list(rounds), main=True)
    data_fields = {"sites": model.sites, "synthetic": synthetic or None}
    return _build_results("federation", model, [run], evaluation, data_fields=data_fields)


def build_site_results(
    model: Model,
    training: EncodedDataset,
    test: EncodedDataset,
    evaluation: Evaluation,
    *,
    name: str | None = None,
    checks: dict[str, Any] | None = None,
) -> Results:
    """Build one site's results: `model` against what the site could train alone on `training`, both on `test`."""
    name = name or "this site"
    comparison = Comparison({name: training}, training, test)
    main = comparison.score_model(model, None, sites=len(model.sites))
    runs = comparison.compare_runs(
        [main, *comparison.run_method("local", model.study), *comparison.run_ablations(main)]
    )
    data_fields = {"site": name, "sites": model.sites}
    return _build_results(
        "site", model, runs, evaluation, comparison=comparison, checks=checks, data_fields=data_fields
    )


def _build_results(
    kind: ResultsKind,
    model: Model,
    runs: list[RunResult],
    evaluation: Evaluation | None,
    *,
    data_fields: dict[str, Any],
    comparison: Comparison | None = None,
    checks: dict[str, Any] | None = None,
    command: str | None = None,
    calibration: CalibrationSummary | None = None,
    evaluation_costs: Costs | None = None,
) -> Results:
    study = model.study
    return Results(
        wardround=version("wardround"),
        kind=kind,
        runs=runs,
        evaluation=_drop_small_groups(evaluation) if evaluation else None,
        calibration=calibration or _summarize_calibration(model),
        data=DataSummary(
            labels=list(study.labels),
            multi_label=study.multi_label,
            adapted=not (model.shareable or model.simulated),
            simulated_private=model.simulated,
            **(_count_data(comparison) if comparison else {}) | data_fields,
        ),
        evaluation_costs=CostSummary(**asdict(evaluation_costs)) if evaluation_costs else None,
        checks=CheckSummary(**checks) if checks else None,
        encoders=_summarize_encoders(study),
        repeat=Provenance(
            date=date.today().isoformat(),
            study=format_fingerprint(study.protocol_fingerprint),
            model=format_fingerprint(model.checksum),
            settings=study.method.settings,
            python=platform.python_version(),
            system=f"{platform.system()} {platform.machine()}",
            libraries={name: version(name) for name in LIBRARIES},
            command=command,
            data=_compute_data_fingerprint(comparison.training, comparison.test) if comparison else None,
        ),
    )


def _drop_small_groups(evaluation: Evaluation) -> Evaluation:
    groups = {
        column: {name: scores for name, scores in by_name.items() if scores.patients >= MIN_GROUP_PATIENTS}
        for column, by_name in evaluation.groups.items()
    }
    return evaluation.model_copy(update={"groups": groups})


def _summarize_calibration(model: Model, directory: str | None = None) -> CalibrationSummary | None:
    if not (calibration := model.calibration):
        return None
    return CalibrationSummary(
        temperature=calibration.temperature,
        coverage=calibration.sets.coverage if calibration.sets else None,
        assured=list(calibration.sets.assured) if calibration.sets else [],
        flags_unfamiliar=calibration.ood_detector is not None,
        folder=directory,
    )


def _count_data(comparison: Comparison) -> dict[str, Any]:
    """Return the count fields of `DataSummary`."""
    sites, training, test = comparison.sites, comparison.training, comparison.test
    fields = {
        "training_records": len(training),
        "training_patients": len(set(training.patients)),
        "test_records": len(test),
        "has_patient_ids": test.raw_records.has_patient_ids,
        "sites": list(sites),
        "patients_at_site": {name: len(set(dataset.patients)) for name, dataset in sites.items()},
        "patients_by_site": {name: dataset.count_patients_by_label().tolist() for name, dataset in sites.items()},
    }
    if test.study.reports:
        written = sum(int(dataset.get_presence("text").sum()) for dataset in (training, test) if len(dataset))
        fields["reports"] = ReportCounts(written=written, refused_or_empty=len(training) + len(test) - written)
    return fields


def _summarize_encoders(study: Study) -> EncoderSummary:
    specs: dict[str, Any] = {
        name: spec.model_dump() | {"encoder": get_public_name(spec.encoder)} for name, spec in study.encoders.items()
    }
    if study.reports:
        specs["text"]["reports"]["model"] = get_public_name(study.reports.model)
    return EncoderSummary(**specs)


def _compute_data_fingerprint(*datasets: EncodedDataset) -> str:
    """Return a fingerprint that is independent of the order of each data set's records."""
    keys = [b"".join(sorted(dataset.compute_record_digests())).hex() if len(dataset) else "" for dataset in datasets]
    return format_fingerprint(compute_json_digest(keys))
