"""The `combine` command."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from wardround.api.arguments import resolve_study, to_list
from wardround.errors import ConfigurationError, WardroundError
from wardround.federation.aggregator import warn_low_snr_labels
from wardround.federation.phases import EvaluationPhase, TrainingPhase
from wardround.methods.registry import build_method
from wardround.models.model import Model, read_model_file
from wardround.outputs.directories import MODEL_LAYOUT, check_output_directory, replace_output_directory
from wardround.outputs.files import check_output
from wardround.privacy.enrollment import check_roster
from wardround.report.results import build_federation_results, write_results
from wardround.storage import PathLike
from wardround.study import Study
from wardround.transports.files import combine_evaluations, combine_updates, find_embedded_model, is_evaluation


def combine(
    files: Iterable[PathLike],
    study: Study | PathLike,
    out: PathLike,
    *,
    state: PathLike | None = None,
    without: Iterable[str] = (),
    model: Model | PathLike | None = None,
    home: PathLike | None = None,
    overwrite: bool = False,
) -> Model | None:
    """Aggregate one round's updates, or the sites' evaluations.

    Args:
        files: One update, or one evaluation file, from each site.
        study: The study, with its roster.
        out: The directory for the model and its report, written after the last round.
        state: For a method with several rounds, the state file. It is read from round 2 on, and then replaced.
        without: The sites that the round excludes.
        model: The evaluated model, if the evaluation files embed none and it is not in `out`.
        home: The directory that records that the roster is closed.
        overwrite: Replace an earlier model in `out`.

    Returns:
        The trained model, or None while rounds remain. For evaluations, the calibrated model with its pooled scores.
    """
    files = to_list(files)
    check_output_directory(out, MODEL_LAYOUT, overwrite=True, inputs=[*files, study, state])
    study = resolve_study(study)
    if files and is_evaluation(files[0]):
        return _combine_evaluations(files, study, out, tuple(to_list(without)), model, overwrite)
    if model:
        raise ConfigurationError("--model is for the files that `evaluate` writes, and these are not. Leave it out.")
    phase = TrainingPhase(build_method(study), study)
    check_output_directory(out, MODEL_LAYOUT, overwrite)
    if state:
        check_output(state, overwrite=True)
    if not (result := combine_updates(files, phase, state, to_list(without), home)):
        return None
    trained, costs = result
    save_with_results(trained, out, costs=costs)
    warn_low_snr_labels(trained)
    return trained


def save_with_results(model: Model, out: PathLike, **fields: Any) -> None:
    """Write a federation's model, its card, results.json and report.html. `build_federation_results` gets `fields`."""
    with replace_output_directory(out, MODEL_LAYOUT) as directory:
        model.write_files(directory)
        write_results(directory, build_federation_results(model, **fields))


def _combine_evaluations(
    files: Sequence[PathLike],
    study: Study,
    out: PathLike,
    without: tuple[str, ...],
    given_model: Model | PathLike | None,
    overwrite: bool,
) -> Model:
    check_roster(study)
    existing_model = None
    with suppress(WardroundError):
        existing_model = Model.deserialize(read_model_file(out), str(out), local_study=study)
    if isinstance(given_model, Model):
        model: Model | None = given_model
    elif given_model:
        model = Model.deserialize(read_model_file(given_model), str(given_model), local_study=study)
    else:
        model = find_embedded_model(files, study) or existing_model
    if model is None:
        raise ConfigurationError(
            "These files carry no copy of the model that was evaluated. Name its directory with --model."
        )
    # Calibrating a model in place loses nothing, unless it has been evaluated before.
    is_in_place = existing_model and existing_model.checksum == model.checksum and not existing_model.evaluation
    check_output_directory(out, MODEL_LAYOUT, overwrite or bool(is_in_place))

    calibrated = combine_evaluations(files, EvaluationPhase(study, model), without)
    save_with_results(calibrated, out)
    return calibrated
