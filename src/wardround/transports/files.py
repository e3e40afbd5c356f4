"""The file transport: reading states and updates, and aggregating one round's files.

An evaluation file is a site's signed update plus, where allowed, a copy of the model for the coordinator.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from wardround.errors import ConfigurationError, ProtocolError, format_list
from wardround.federation.aggregator import RoundAggregator, build_final_model
from wardround.federation.client import LEVELS
from wardround.federation.closed_rosters import close_roster
from wardround.federation.messages import StateMessage, UpdateHeader
from wardround.federation.phases import EvaluationPhase, Phase, TrainingPhase
from wardround.log import get_logger
from wardround.models.model import Model
from wardround.privacy.enrollment import check_remaining_sites, check_roster
from wardround.progress import track_progress
from wardround.serialization import TensorFile, read_kind
from wardround.storage import PathLike
from wardround.study import Study, format_fingerprint, validate_config
from wardround.transports.costs import Costs

logger = get_logger(__name__)

MAX_EMBEDDED_MODEL_BYTES = 64 * 2**20  # a larger model is passed to `combine`, not sent again by every site
MODEL_TENSOR = "model"  # stored: the embedded model's bytes


def read_state(path: PathLike | None, phase: TrainingPhase) -> StateMessage:
    """Return the state in the file `path` or, if it is None, the state before round 1."""
    check_roster(phase.study)
    if path is None:
        return phase.create_initial_state()
    return StateMessage.deserialize(TensorFile.read(path, "state"), phase.method, phase.study, str(path))


def combine_updates(
    files: Sequence[PathLike],
    phase: TrainingPhase,
    state_path: PathLike | None,
    without: Iterable[str],
    home: PathLike | None,
) -> tuple[Model, Costs | None] | None:
    """Aggregate one training round. A repeated call with the same files changes nothing.

    Args:
        files: The sites' updates.
        phase: The study and its method.
        state_path: Holds the state between rounds: read if it exists, and replaced unless this is the last round.
        without: The sites to exclude.
        home: The directory that records that the roster is closed.

    Returns:
        None while rounds remain. Otherwise the model, and the costs if this round was the only one.
    """
    method, costs = phase.method, Costs()
    if state_path is None and method.rounds > 1:
        raise ConfigurationError(f"The study has {method.rounds} rounds. Name a file for their state with --state.")
    message = read_state(state_path if state_path and Path(state_path).expanduser().exists() else None, phase)
    is_repeat = 0 < len(files) == len(message.updates) and all(
        _read_update(path).checksum in message.updates for path in files
    )
    if not is_repeat:
        with costs.measure():
            message, state_file = _aggregate_files(files, phase, message, without, _read_update)
        close_roster(phase.study, home)
        if state_path and message.state.round < method.rounds:
            state_file.write(Path(state_path))
    if message.state.round < method.rounds:
        text = "Round %d of %d is combined. Send %s to the sites, for their --state."
        logger.warning(text, message.state.round, method.rounds, state_path)
        return None
    model = build_final_model(method, message)
    costs.bytes_up = sum(Path(path).expanduser().stat().st_size for path in files)
    costs.bytes_down = len(files) * model.serialize().compute_size()
    return model, costs if method.rounds == 1 else None


def can_embed_model(model_file: TensorFile, phase: EvaluationPhase) -> bool:
    """Return whether evaluation files may embed the model. One of a weaker level may be the site's own, so may not."""
    is_small = sum(tensor.nbytes for tensor in model_file.tensors.values()) <= MAX_EMBEDDED_MODEL_BYTES
    return is_small and LEVELS.index(phase.model.study.privacy.level) <= LEVELS.index(phase.study.privacy.level)


def create_evaluation_file(update: TensorFile, model_file: TensorFile | None) -> TensorFile:
    """Return the evaluation file for `update`, with `model_file` embedded if it is given."""
    embedded = {MODEL_TENSOR: np.frombuffer(model_file.to_bytes(), np.uint8)} if model_file else {}
    return TensorFile("evaluation", update.header, update.tensors | embedded, update.signature)


def is_evaluation(path: PathLike) -> bool:
    """Return whether the metadata of the file `path` declares an evaluation."""
    return read_kind(path) == "evaluation"


def find_embedded_model(files: Iterable[PathLike], study: Study) -> Model | None:
    """Return the first model embedded in `files`. `combine_evaluations` checks it against each signed checksum."""
    for path in files:
        if (content := TensorFile.read(path, "evaluation").tensors.get(MODEL_TENSOR)) is not None:
            source = f"The model in {path}"
            return Model.deserialize(
                TensorFile.from_bytes(content.tobytes(), "model", source), source, local_study=study
            )
    return None


def combine_evaluations(files: Sequence[PathLike], phase: EvaluationPhase, without: Iterable[str]) -> Model:
    """Return the model of `phase`, calibrated and with the scores pooled over `files`."""

    def read_evaluation(path: PathLike) -> TensorFile:
        file = TensorFile.read(path, "evaluation")
        header = validate_config(UpdateHeader, file.header, str(path))
        if header.terms.state != phase.model.checksum:
            raise ProtocolError(
                f"{path} (site {header.site!r}) evaluates the model {format_fingerprint(header.terms.state)}, not "
                f"{format_fingerprint(phase.model.checksum)}. Have every site evaluate the same model, and give that "
                "one as --model."
            )
        tensors = {name: tensor for name, tensor in file.tensors.items() if name != MODEL_TENSOR}
        return TensorFile("update", file.header, tensors, file.signature)

    final, _ = _aggregate_files(files, phase, phase.create_initial_state(), without, read_evaluation)
    return phase.method.build_calibrated_model(final.state)


def _read_update(path: PathLike) -> TensorFile:
    return TensorFile.read(path, "update")


def _aggregate_files(
    files: Sequence[PathLike],
    phase: Phase,
    previous: StateMessage,
    without: Iterable[str],
    read_update: Callable[[PathLike], TensorFile],
) -> tuple[StateMessage, TensorFile]:
    """Aggregate one round, with one update in memory at a time."""
    if not files:
        raise ConfigurationError("There is nothing to combine. Name the sites' update files.")
    excluded = tuple(map(phase.study.resolve_site_name, without))
    if previous.sites and (unknown := sorted(set(excluded) - {*previous.sites, *previous.absent})):
        raise ConfigurationError(
            f"--without names {format_list(unknown)}, but the study's sites are "
            f"{format_list(previous.sites, 50)}. Check the name."
        )
    aggregator = RoundAggregator(phase, previous, len(files), excluded)
    check_remaining_sites(phase.study, aggregator.config.absent)
    with track_progress("Adding updates", len(files)) as advance:
        for path in files:
            aggregator.add_update(read_update(path), str(Path(path)))
            advance(1)
    return aggregator.advance_state(aggregator.compute_aggregate())
