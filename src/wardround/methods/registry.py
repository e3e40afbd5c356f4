"""The methods by name. Each is imported on demand, because only some need torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Literal

from wardround.encoders.builtin import BUILTIN_ENCODER
from wardround.errors import ConfigurationError, format_list
from wardround.methods.protocol import Method
from wardround.study import DEFAULT_IMAGE_ENCODER, DEFAULT_METHOD, DEFAULT_TEXT_ENCODER, Study


@dataclass(frozen=True)
class MethodEntry:
    """How to build a method, and its defaults for a new study.

    Attributes:
        builder: "module:callable", which is called with the study.
        text: Whether the method reads text. With "always", a study without notes gets generated reports.
    """

    builder: str
    image_encoder: str = DEFAULT_IMAGE_ENCODER
    text_encoder: str = DEFAULT_TEXT_ENCODER
    text: Literal["never", "if given", "always"] = "if given"


OMNIMED_ENCODERS = ("google/vit-base-patch16-224", "distilbert/distilbert-base-uncased")
FEDMME_ENCODERS = ("microsoft/resnet-18", "google-bert/bert-base-uncased")

METHODS = {
    "closed-form": MethodEntry("wardround.methods.closed_form:build_closed_form"),
    "refine": MethodEntry("wardround.methods.refine:build_refine"),
    "fedavg": MethodEntry("wardround.methods.fedavg:FedAvg", *OMNIMED_ENCODERS),
    "fedprox": MethodEntry("wardround.methods.fedprox:FedProx", *OMNIMED_ENCODERS),
    "scaffold": MethodEntry("wardround.methods.scaffold:Scaffold", *OMNIMED_ENCODERS),
    "pfin": MethodEntry("wardround.methods.pfin:PFin", *OMNIMED_ENCODERS),
    "fedensemble": MethodEntry("wardround.methods.fedensemble:FedEnsemble", *OMNIMED_ENCODERS),
    "fedmme": MethodEntry("wardround.methods.fedmme:build_fedmme", *FEDMME_ENCODERS, text="always"),
    "dafl": MethodEntry("wardround.methods.distillation.dafl:Dafl", *FEDMME_ENCODERS, text="never"),
    "dense": MethodEntry("wardround.methods.distillation.dense:Dense", *FEDMME_ENCODERS, text="never"),
    "fedisca": MethodEntry("wardround.methods.distillation.fedisca:FedIsca", *FEDMME_ENCODERS, text="never"),
}

# Variants that train another paper's network, by method name and the stored value of the setting `recipe`.
RECIPES = {
    "fedavg": {"fedmme": MethodEntry("wardround.methods.fedavg:OneShotFedAvg", *FEDMME_ENCODERS, text="never")},
    "fedensemble": {
        "fedmme": MethodEntry("wardround.methods.fedensemble:SgdFedEnsemble", *FEDMME_ENCODERS, text="never")
    },
}


def get_method_entry(name: str, recipe: object = None) -> MethodEntry:
    """Return the registry entry of the method `name`, or of its variant `recipe` if it has variants."""
    if name not in METHODS:
        raise ConfigurationError(f"There is no method {name!r}. Choose one of {format_list(METHODS, 50)}.")
    if recipe is None or name not in RECIPES:
        return METHODS[name]
    if str(recipe) not in RECIPES[name]:
        raise ConfigurationError(
            f"The method {name} has no recipe {recipe!r}. Choose {format_list(RECIPES[name])}, or omit recipe."
        )
    return RECIPES[name][str(recipe)]


def get_method_defaults(name: str, settings: Mapping[str, object]) -> MethodEntry:
    """Return the defaults of a new study with the method `name` and its `settings`."""
    entry = get_method_entry(name, settings.get("recipe"))
    return replace(entry, image_encoder=BUILTIN_ENCODER) if settings.get("stem") == "small" else entry


def instantiate_method(study: Study) -> Method:
    """Return the study's method with validated settings, without checking the privacy level."""
    entry = get_method_entry(study.method.name, study.method.settings.get("recipe"))
    method: Method = resolve_name(entry.builder)(study)
    if study.multi_label and not method.multi_label:
        raise ConfigurationError(
            f"The method {study.method.name} needs one label for each record, and this study is multi-label. "
            f"Choose {DEFAULT_METHOD}, or give each record one label."
        )
    return method


def build_method(study: Study) -> Method:
    """Return the study's method, or raise if it does not support the study's privacy level."""
    method = instantiate_method(study)
    if study.privacy.level not in method.levels:
        raise ConfigurationError(
            f"The method {study.method.name} cannot meet the privacy level {study.privacy.level!r}. "
            f"Choose another method, or one of {format_list(method.levels)} if the sites' agreement covers it."
        )
    return method
