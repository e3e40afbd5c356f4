"""Configuring a new study's encoders, and running each once so that a failure shows at `init`."""

from wardround.encoders.pretrained import build_pretrained_encoders
from wardround.encoders.weights import pin_commit, pin_encoder_weights
from wardround.study import FEATURE_VERSION, Study


def configure_encoders(study: Study, *, use_native_size: bool) -> Study:
    """Pin and validate the pretrained encoders of a new study.

    Args:
        study: A study whose encoders are not pinned.
        use_native_size: Whether an image encoder other than the default one sets `image.size`.

    Returns:
        The study with each encoder's `feature_version`, hub commit and `weights` set.

    Raises:
        EncoderError: An encoder cannot be downloaded, loaded or run.
    """
    for kind, spec in study.encoders.items():
        study = study.replace(**{kind: pin_commit(spec.model_copy(update={"feature_version": FEATURE_VERSION}))})
    study = pin_encoder_weights(study)
    for name, encoder in build_pretrained_encoders(study).items():
        if use_native_size and not encoder.has_default_weights():
            study = study.replace(**{name: dict(encoder.spec) | encoder.read_native_settings()})
    for encoder in build_pretrained_encoders(study).values():
        encoder.validate()
    return study
