"""The `demo` command."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from wardround.api.adapt import adapt
from wardround.api.combine import combine
from wardround.api.contribute import contribute
from wardround.api.enroll import enroll
from wardround.api.evaluate import evaluate
from wardround.api.init import init
from wardround.api.roster import roster
from wardround.errors import ConfigurationError
from wardround.log import get_logger
from wardround.models.classifier import Classifier
from wardround.models.model import Model
from wardround.outputs.directories import DEMO_LAYOUT, check_output_directory, replace_output_directory
from wardround.report.command_line import format_command_line
from wardround.report.results import build_federation_results, build_simulation_results, write_results
from wardround.simulation.runner import Simulation
from wardround.simulation.site_split import load_site_tables
from wardround.storage import MODEL_FILE, REPORT_FILE, PathLike
from wardround.study import PrivacyLevel, Study
from wardround.synthetic.hospitals import write_hospitals
from wardround.synthetic.notes import CLASSES
from wardround.transports.costs import Costs

logger = get_logger(__name__)

DEMO_PATIENTS, MIN_PATIENTS, NEW_PATIENTS = 750, 20, 10
DEMO_IMAGE_SIZE, DEMO_HOLD_OUT = 112, 0.2


def demo(
    out: PathLike = "wardround-demo",
    *,
    privacy: PrivacyLevel = "private",
    patients: int = DEMO_PATIENTS,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Generate three synthetic hospitals, run the real file exchanges between them, and write the reports.

    Args:
        out: The output directory.
        privacy: The study's privacy level.
        patients: The number of patients at each hospital.
        seed: Determines the synthetic data.
        overwrite: Replace the output of an earlier demo.

    Returns:
        The content of results.json.
    """
    if patients < MIN_PATIENTS:
        raise ConfigurationError(
            f"--patients {patients} leaves too few held-out patients. Ask for {MIN_PATIENTS} or more."
        )
    with replace_output_directory(check_output_directory(out, DEMO_LAYOUT, overwrite), DEMO_LAYOUT) as directory:
        logger.warning(
            "Making three hospitals. Their X-rays and notes are synthetic: the scores say nothing about real care."
        )
        tables = write_hospitals(
            directory / "hospitals", patients, seed, DEMO_IMAGE_SIZE, held_out_patients=NEW_PATIENTS
        )
        study, model, costs = _run_training_exchange(directory, tables.sites, privacy)
        calibrated, evaluation_costs = _run_evaluation_exchange(directory, tables.sites, study)
        adapted = {name: _adapt_at_site(directory / "model", name, table) for name, table in tables.sites.items()}

        logger.info("\nWith all records in one place, as only a demo can: each hospital alone, and pooling.")
        comparison, checks = load_site_tables(tables.sites, study)
        comparison = replace(comparison, adapted=adapted)
        main = comparison.score_model(model, costs)
        simulation = Simulation(comparison, [main, *comparison.run_baselines([main])], calibrated, evaluation_costs)
        command = format_command_line("demo", {"privacy": privacy, "patients": patients, "seed": seed})
        results = build_simulation_results(simulation, checks, command, synthetic=True)
        write_results(directory, results)
        write_results(directory / "model", build_federation_results(calibrated, synthetic=True))
    return results.model_dump(mode="json")


def _run_training_exchange(
    directory: Path, tables: dict[str, Path], privacy: PrivacyLevel
) -> tuple[Study, Model, Costs]:
    """Run the commands of the coordinator and of each hospital, each with its own home directory."""
    study_file, exchange_directory, costs = directory / "study.toml", directory / "exchange", Costs()
    study_options: dict[str, Any] = {"labels": CLASSES, "hold_out": DEMO_HOLD_OUT, "image_size": DEMO_IMAGE_SIZE}
    with costs.measure(), TemporaryDirectory() as coordinator_home:
        logger.info("\nThe coordinator drafts the study.")
        study = init(next(iter(tables.values())), study_file, privacy=privacy, text="note", yes=True, **study_options)
        if privacy != "open":
            cards = {name: exchange_directory / f"{name}.card.json" for name in tables}
            for name, table in tables.items():
                logger.info(f"\n{name} enrolls.")
                enroll(table, study, name, cards[name], home=table.parent / "home", yes=True)
            study = roster(cards.values(), study_file, home=coordinator_home)
        updates = {name: exchange_directory / f"{name}.update" for name in tables}
        for name, table in tables.items():
            logger.info(f"\n{name} contributes.")
            contribute(table, study, name, updates[name], home=table.parent / "home", yes=True)
        model = combine(updates.values(), study, directory / "model", home=coordinator_home)
    assert model
    download_bytes = _sum_file_sizes([study_file, directory / "model" / MODEL_FILE])
    return (
        study,
        model,
        replace(costs, bytes_up=_sum_file_sizes(exchange_directory.iterdir()), bytes_down=len(tables) * download_bytes),
    )


def _run_evaluation_exchange(directory: Path, tables: dict[str, Path], study: Study) -> tuple[Model, Costs]:
    """Evaluate the model at each hospital, and calibrate it on their pooled counts."""
    files, costs = {name: directory / "evaluation" / f"{name}.evaluation" for name in tables}, Costs()
    with costs.measure():
        for name, table in tables.items():
            logger.info(f"\n{name} evaluates the model on its held-out patients.")
            home = table.parent / "home"
            evaluate(directory / "model", table, study=study, name=name, out=files[name], yes=True, home=home)
        model = combine(files.values(), study, directory / "model")
    assert model
    download_bytes = _sum_file_sizes([directory / "model" / MODEL_FILE])
    return model, replace(costs, bytes_up=_sum_file_sizes(files.values()), bytes_down=len(tables) * download_bytes)


def _adapt_at_site(shared_directory: Path, name: str, table: Path) -> Classifier:
    """Adapt the shared model at one hospital, and write the result and its report beside the hospital's table."""
    logger.info(f"\n{name} adapts the model to its own patients.")
    home = table.parent / "home"
    model, _ = adapt(shared_directory, table, table.parent / "model", home=home)
    evaluate(model, table, name=name, home=home, report=table.parent / REPORT_FILE)
    return model.classifier


def _sum_file_sizes(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)
