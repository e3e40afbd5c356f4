"""On-disk reuse of work between the one-shot methods of a simulation: the sites' trained networks and distillation."""

from dataclasses import dataclass
from pathlib import Path

from wardround.encoders.weights import pin_encoder_weights
from wardround.methods.distillation.base import DistillationMethod
from wardround.methods.protocol import Method, ServerState, Site
from wardround.methods.sgd import SgdTrainingConfig
from wardround.methods.training import Trainer
from wardround.models.neural.network import Network
from wardround.serialization import TensorFile
from wardround.study import compute_json_digest


@dataclass(frozen=True)
class _CachedTrainer:
    """Loads the trained weights from `path`, after training and writing them if the file is absent."""

    trainer: Trainer
    path: Path

    @property
    def network(self) -> Network:
        return self.trainer.network

    def run_epochs(self) -> float:
        if not self.path.is_file():
            loss = self.trainer.run_epochs()
            TensorFile("checkpoint", {"loss": loss}, self.network.get_weights()).write(self.path, private=True)
        checkpoint = TensorFile.read(self.path, "checkpoint")
        self.network.load_weights(checkpoint.tensors)
        return checkpoint.header["loss"]


def enable_teacher_cache(method: Method, teacher_directory: Path, checkpoint_directory: Path) -> Method:
    """Make a one-shot method with FedMME's recipe reuse trained networks, and checkpoint its distillation.

    Args:
        method: Any method. One with another recipe or with several rounds is returned unchanged.
        teacher_directory: Holds each site's network, keyed by the training settings, the encoders and its records.
        checkpoint_directory: Holds the distillation's checkpoint.

    Returns:
        A method that produces the same model.
    """
    if not isinstance(method.settings, SgdTrainingConfig) or method.rounds > 1:
        return method
    study = pin_encoder_weights(method.study)
    encoders = {modality: spec.model_dump(exclude={"encoder"}) for modality, spec in study.encoders.items()}
    settings = method.settings.model_dump(include=set(SgdTrainingConfig.model_fields))
    vote = getattr(method.settings, "vote", "equal")  # the class-aware vote changes the sites' loss
    study_key = [settings, vote, study.format, study.seed, study.labels, encoders]

    class CachedMethod(type(method)):  # type: ignore[misc]
        def create_trainer(self, network: Network, state: ServerState, site: Site) -> _CachedTrainer:
            name = compute_json_digest(
                [study_key, site.name, [digest.hex() for digest in site.dataset.compute_record_digests()]]
            )
            path = teacher_directory / f"{name[:20]}.safetensors"
            return _CachedTrainer(super().create_trainer(network, state, site), path)

    cached_method = CachedMethod(method.study)
    if isinstance(cached_method, DistillationMethod):
        cached_method.checkpoint_directory = checkpoint_directory
    return cached_method
