"""The `simulate` command."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

from wardround.api.arguments import build_privacy_fields, resolve_study, split_keywords, to_list
from wardround.data.options import DataOptions, DataSource, Purpose
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError
from wardround.federation.public_data import PublicData, check_uses_public_data
from wardround.federation.study_builder import StudyKeywords, StudyOptions, build_study
from wardround.outputs.directories import (
    SIMULATION_LAYOUT,
    check_output_directory,
    is_interrupted_simulation,
)
from wardround.report.command_line import format_command_line
from wardround.report.results import (
    CALIBRATED_MODEL_DIRECTORY,
    CHECKPOINT_DIRECTORY,
    build_simulation_results,
    write_simulation,
)
from wardround.simulation.partitioning import PartitionScheme
from wardround.simulation.runner import override_study, run_simulation, select_trained_methods, with_method
from wardround.simulation.site_split import resolve_scheme, split_into_sites
from wardround.storage import PathLike
from wardround.study import DEFAULT_METHOD, PrivacyLevel, Study
from wardround.validation.loading import load_validated_records


def simulate(
    data: DataSource,
    out: PathLike | None = None,
    *,
    study: Study | PathLike | None = None,
    methods: str | Iterable[str] = (),
    settings: dict[str, Any] | None = None,
    sites: int | None = None,
    alpha: float | None = None,
    partition: PartitionScheme | None = None,
    seed: int | None = None,
    privacy: PrivacyLevel | None = None,
    epsilon: float | None = None,
    public_data: DataSource | None = None,
    compare: bool = True,
    calibrate: bool = True,
    overwrite: bool = False,
    **keywords: Unpack[StudyKeywords],
) -> dict[str, Any]:
    """Validate `data`, partition it into sites, train on them and score on held-out patients.

    Args:
        data: A table, an image directory or an archive.
        out: The directory for results.json, report.html, `calibrated-model` and `model`, which no test record affects.
        study: Sets the labels and the inputs. Without it, a study is built from `data` and the options of `init`.
        methods: The methods and controls ("local", "pooled") to run. The first one's model is saved.
        settings: The methods' settings.
        sites: The number of sites, unless a `site` column assigns them.
        alpha: The Dirichlet concentration of the label skew. Without it, the partition is IID.
        partition: The partition scheme.
        privacy: By default the study's level or else "open", since nothing is sent. At "private", no model is
            `shareable`, since exact counts are written beside it.
        public_data: As in `init`. It replaces that of `study`, and affects the private runs of the default method.
        compare: Add the default method's controls, its other privacy setting and its modality ablations.
        calibrate: Run the evaluation exchange on the sites' held-out patients.
        **keywords: Column names, and the `StudyOptions` of `init`.

    Returns:
        The content of results.json.
    """
    study_options, data_keywords = split_keywords(keywords, StudyOptions)
    data_options, directory = DataOptions.from_keywords(**data_keywords), None
    if out:
        overwrite = overwrite or is_interrupted_simulation(out)
        directory = check_output_directory(out, SIMULATION_LAYOUT, overwrite, [data, study, public_data])
    names = list(dict.fromkeys(to_list(methods)))
    options: dict[str, Any] = {"out": "", "study": study, "methods": names, "settings": settings, "sites": sites}
    options |= {"alpha": alpha, "partition": partition, "seed": seed, "privacy": privacy, "epsilon": epsilon}
    options |= {"public_data": public_data, "compare": compare and None, "calibrate": calibrate and None}
    options |= {name: value for name, value in data_keywords.items() if value is not False}
    command = format_command_line("simulate DATA", {**options, **study_options})

    privacy_fields = build_privacy_fields(privacy, epsilon)
    encoders = {"image_encoder": study_options.get("image_encoder"), "text_encoder": study_options.get("text_encoder")}
    if study and (conflicts := {name: value for name, value in study_options.items() if name not in encoders}):
        flags = format_command_line("", conflicts).removeprefix("wardround ")
        raise ConfigurationError(
            f"The study sets the text, the labels and the image size. Leave out {flags}, or edit it."
        )
    base = override_study(resolve_study(study), privacy_fields, seed, **encoders) if study else None
    findings = load_validated_records(
        data, base, data_options, Purpose.TRAINING, multi_label=study_options.get("multi_label")
    )
    records = findings.records
    scheme = resolve_scheme(bool(records.columns.site), sites, alpha, partition)
    privacy_fields = {"level": "open"} | privacy_fields
    studies = {
        name: with_method(base, name, settings or {})
        if base
        else build_study(
            records, method=name, settings=settings or {}, privacy=privacy_fields, seed=seed or 0, **study_options
        )
        for name in select_trained_methods(names, base)
    }
    if public_data is not None:
        main_study = studies.get(DEFAULT_METHOD)
        check_uses_public_data(
            studies, is_private=bool(main_study and (compare or main_study.privacy.level == "private"))
        )
        public = PublicData.load(public_data, studies[DEFAULT_METHOD], records)
        studies[DEFAULT_METHOD] = public.add_to_study(studies[DEFAULT_METHOD])

    dataset = EncodedDataset(records, next(iter(studies.values())))
    comparison = split_into_sites(dataset, findings.compute_test_mask(dataset.study.seed), scheme, sites, alpha)
    comparison = replace(comparison, checkpoint_directory=directory and directory / CHECKPOINT_DIRECTORY)
    simulation = run_simulation(comparison, names, studies, compare=compare, calibrate=calibrate)
    results = build_simulation_results(
        simulation, findings.summary(), command, calibrated_directory=CALIBRATED_MODEL_DIRECTORY
    )
    if directory:
        write_simulation(directory, simulation, results)
    return results.model_dump(mode="json")
