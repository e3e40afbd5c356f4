"""The encoder back end of each kind of input."""

from pkgutil import resolve_name

from wardround.encoders.protocol import Encoder
from wardround.errors import ConfigurationError, format_list
from wardround.study import Study

# A back end is imported only when a study uses it.
ENCODERS: dict[str, str] = {
    "image": "wardround.encoders.image:ImageEncoder",
    "text": "wardround.encoders.text:TextEncoder",
}


def build_encoder(study: Study, name: str) -> Encoder:
    """Return the encoder of `study.inputs[name]`. Raises `ConfigurationError` if its kind is not registered."""
    kind = study.inputs[name].kind
    if kind not in ENCODERS:
        raise ConfigurationError(
            f"The study's input {name!r} has the unknown kind {kind!r}. Choose from {format_list(ENCODERS)}, "
            "or install the version of wardround that wrote the study."
        )
    return resolve_name(ENCODERS[kind])(study, name)


def build_encoders(study: Study) -> dict[str, Encoder]:
    """Return the encoder of each input by name, in the order of `study.inputs`."""
    return {name: build_encoder(study, name) for name in study.inputs}
