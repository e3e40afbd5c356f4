"""Runs experiments. Results are cached under a digest of their inputs, so experiments share runs and can resume."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from wardround.data.options import DEFAULT_OPTIONS, DataOptions
from wardround.data.table_io import write_table
from wardround.encoders.weights import pin_encoder_weights
from wardround.log import get_logger
from wardround.methods.registry import build_method
from wardround.methods.training import TrainingConfig
from wardround.models.classifier import Tensors
from wardround.papers import fedmme_procedures, procedures
from wardround.papers.catalog import Selection
from wardround.papers.datasets import CorpusLoader
from wardround.papers.experiment import Experiment, Protocol, Trial, TrialResult
from wardround.papers.plots import write_plot
from wardround.papers.procedures import TrialSetup
from wardround.papers.retrieval import require_faiss
from wardround.papers.scaffold_adamw import ScaffoldAdamW
from wardround.papers.tables import ResultsByRow, build_dataframe, format_markdown, list_runs
from wardround.progress import track_progress
from wardround.serialization import TensorFile
from wardround.storage import write_text
from wardround.study import FEATURE_VERSION, STUDY_FORMAT, Study, compute_json_digest, validate_config

logger = get_logger(__name__)

REPRODUCTION_METHODS = {ScaffoldAdamW.name: ScaffoldAdamW}  # not in the registry, so no study can use them


class Runner:
    """Runs trials on `data`, which is read with `options`, and stores everything in `output_directory`."""

    def __init__(
        self, output_directory: Path, data: Path | None = None, options: DataOptions = DEFAULT_OPTIONS
    ) -> None:
        self._output_directory = output_directory
        self._loader = CorpusLoader(output_directory, data, options)

    def reproduce_experiments(
        self, experiments: list[Experiment], selection: Selection, *, full: bool
    ) -> dict[Path, pd.DataFrame]:
        """Run each experiment, and write its .md, .csv, .json and .png files.

        Args:
            experiments: The output of `selection.filter_experiments`.
            selection: Overrides the seeds and settings, and distinguishes the file names.
            full: Use the paper's protocol instead of the reduced one.

        Returns:
            Each experiment's results, by the path of its Markdown file.
        """
        if any(row.trial.procedure == "retrieval" for experiment in experiments for row in experiment.rows):
            require_faiss()
        tables = {}
        for experiment in experiments:
            protocol = selection.override_protocol(experiment.full if full else experiment.reduced)
            experiment = replace(experiment, seeds=protocol.seeds or experiment.seeds)
            path = self._output_directory / f"{experiment.name}-{protocol.name}{selection.file_suffix}.md"
            tables[path] = self._write_results(path, experiment, protocol, self.run_experiment(experiment, protocol))
        return tables

    def run_experiment(self, experiment: Experiment, protocol: Protocol) -> ResultsByRow:
        """Return each row's result for each seed. Every trial is validated before the first one runs."""
        setups = {
            row.label: [self.create_setup(protocol.adapt_trial(row.trial), seed) for seed in experiment.seeds]
            for row in experiment.rows
        }
        results: ResultsByRow = {label: [] for label in setups}
        with track_progress(f"Reproducing {experiment.name}", len(setups) * len(experiment.seeds)) as advance:
            for label, row_setups in setups.items():
                for setup in row_setups:
                    results[label].append(self._get_result(setup, f"{experiment.name}: {label}"))
                    advance(1)
        return _add_retention(results, experiment.pooled_row) if experiment.pooled_row else results

    def create_setup(self, trial: Trial, seed: int) -> TrialSetup:
        """Validate the trial's settings, and return its method and records."""
        image, text = trial.image, trial.text
        if trial.small_encoders:
            from wardround.papers.small_encoders import create_small_image_encoder, create_small_text_encoder

            directory = self._output_directory / "small-encoders"
            image = image and create_small_image_encoder(directory / "image")
            text = text and create_small_text_encoder(directory / "text", text)
        version = {"feature_version": FEATURE_VERSION}
        fields = {
            "format": STUDY_FORMAT,
            "labels": self._loader.read_labels(trial.corpus),
            "seed": seed,
            "image": image and image.model_copy(update=version),
            "text": text and text.model_copy(update=version),
            "method": {"name": trial.method, **trial.settings},
            "privacy": {"level": "open"},
        }
        study = validate_config(Study, fields, "The experiment")
        method = REPRODUCTION_METHODS.get(trial.method, build_method)(study)
        return TrialSetup(trial, method, *self._loader.load_split(trial.corpus, study))

    def _write_results(
        self, path: Path, experiment: Experiment, protocol: Protocol, results: ResultsByRow
    ) -> pd.DataFrame:
        table = build_dataframe(experiment, results)
        write_table(table, path.with_suffix(".csv"))
        runs = list_runs(experiment, protocol, results)
        write_text(path.with_suffix(".json"), json.dumps({"runs": runs}, indent=2, ensure_ascii=False) + "\n")
        write_plot(path.with_suffix(".png"), experiment, protocol, results)
        markdown = format_markdown(experiment, protocol, results)
        if experiment.shows_cases:
            setup = self.create_setup(protocol.adapt_trial(experiment.rows[0].trial), experiment.seeds[0])
            markdown += fedmme_procedures.write_cases(path.with_name(f"{path.stem}-images.png"), setup)
        write_text(path, markdown)
        return table

    def _get_result(self, setup: TrialSetup, title: str) -> TrialResult:
        key = self._build_cache_key(setup)
        checkpoint_directory = self._get_run_path(key)
        path = checkpoint_directory.with_suffix(".json")
        if not path.is_file():
            logger.info(f"{title}, seed {setup.method.study.seed}")
            result = self._run_trial(setup, checkpoint_directory)
            write_text(path, json.dumps({"trial": key, "result": asdict(result)}, indent=1) + "\n")
            shutil.rmtree(checkpoint_directory, ignore_errors=True)
        return TrialResult(**json.loads(path.read_bytes())["result"])

    def _run_trial(self, setup: TrialSetup, checkpoint_directory: Path) -> TrialResult:
        match setup.trial.procedure:
            case "local":
                return procedures.run_local(setup)
            case "centralised":
                return procedures.run_pooled(setup)[0]
            case "retrieval":
                return procedures.run_retrieval(setup)
            case "one-shot":
                return fedmme_procedures.run_one_shot(setup, self._output_directory / "networks", checkpoint_directory)
            case "alone":
                return fedmme_procedures.run_zero_shot(setup)
            case "federated":
                if setup.trial.start_from:
                    weights = self._get_pooled_weights(self.create_setup(setup.trial.start_from, seed=0))
                    setup = replace(setup, method=procedures.enable_warm_start(weights, setup.method))
                return procedures.run_federated(setup, checkpoint_directory)

    def _get_pooled_weights(self, setup: TrialSetup) -> Tensors:
        path = self._get_run_path(self._build_cache_key(setup)).with_suffix(".safetensors")
        if not path.is_file():
            TensorFile("checkpoint", {}, procedures.run_pooled(setup)[1].get_weights()).write(path)
        return TensorFile.read(path, "checkpoint").tensors

    def _get_run_path(self, key: dict[str, Any]) -> Path:
        return self._output_directory / "runs" / compute_json_digest(key)[:20]

    def _build_cache_key(self, setup: TrialSetup) -> dict[str, Any]:
        """Return the trial with its defaults filled in, and digests instead of the names of its encoders and data."""
        trial, method = setup.trial, setup.method
        # These procedures use no encoder, so pinning one would download it needlessly.
        encoders = {} if trial.procedure in ("retrieval", "alone") else pin_encoder_weights(method.study).encoders
        settings = method.settings.model_dump()
        if isinstance(method.settings, TrainingConfig):
            settings["learning_rate"] = method.settings.initial_learning_rate
        digests = [[digest.hex() for digest in part.compute_record_digests()] for part in (setup.training, setup.test)]
        return asdict(trial) | {
            "settings": settings,
            "method_version": method.version,
            "study_format": method.study.format,
            "seed": method.study.seed,
            "start_from": trial.start_from and self._build_cache_key(self.create_setup(trial.start_from, seed=0)),
            "corpus": compute_json_digest(digests),
            "image": None,
            "text": None,
            **{str(name): spec.model_dump(exclude={"encoder"}) for name, spec in encoders.items()},
        }


def _add_retention(results: ResultsByRow, pooled_row: str) -> ResultsByRow:
    """Add to each result its macro-F1 as a fraction of that of `pooled_row` with the same seed."""

    def add_ratio(result: TrialResult, control: TrialResult) -> TrialResult:
        ratio = result.measures["macro_f1"] / (control.measures["macro_f1"] or float("nan"))
        return replace(result, measures=result.measures | {"retention": ratio})

    return {label: list(map(add_ratio, row_results, results[pooled_row])) for label, row_results in results.items()}
