"""The variants of `refine` in which round 1 is `closed-form`, and later rounds train a residual head."""

from functools import cached_property
from typing import Any, override

from pydantic import Field

from wardround.encoders.inputs import StudyInputs
from wardround.methods.closed_form.exact import ClosedForm, ClosedFormSettings
from wardround.methods.closed_form.private import LOW_SNR_KEY, PrivateClosedForm
from wardround.methods.protocol import Aggregate, Method, ServerState
from wardround.models.classifier import Tensors
from wardround.models.refined import RefinedClassifier
from wardround.study import Study

# The Gram matrix is nearly all of the traffic. These defaults offset the blocks that an input with words adds to it.
WIDTHS_WITH_HASHED_WORDS = {"image_width": 2304}


class RefineSettings(ClosedFormSettings):
    """`rounds` includes the closed-form round. `buckets` and `ridge` apply below `private`, and `start_share` at it."""

    rounds: int = Field(5, ge=3, le=100)
    buckets: int = Field(8192, ge=0, le=2**20)
    ridge: float = Field(1.0, ge=1e-3, le=1e6)
    start_share: float = Field(0.85, ge=0.1, le=0.99)


class Refine(Method[RefineSettings]):
    """From round 1 on, a state holds the serialized classifier and the tensors that only training needs."""

    name = "refine"
    settings_class = RefineSettings

    @property
    @override
    def rounds(self) -> int:
        return self.settings.rounds

    @cached_property
    def inputs(self) -> StudyInputs:
        return StudyInputs(self.study)

    @cached_property
    def base_method(self) -> Method:
        """The closed-form method that runs round 1."""
        defaults = WIDTHS_WITH_HASHED_WORDS if self.inputs.hashed_names else {}
        study = build_closed_form_study(self.study, self.settings, **defaults)
        if study.privacy.level == "private":
            return PrivateClosedForm(study, budget_fraction=self.settings.start_share)
        return ClosedForm(study)

    @override
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        return self.base_method.initialize_state(enrollment)

    @override
    def build_classifier(self, state: ServerState) -> RefinedClassifier:
        return RefinedClassifier.deserialize(self.study, state.info["classifier"], state.tensors)

    @override
    def get_low_snr_labels(self, state: ServerState) -> tuple[str, ...]:
        return self.base_method.get_low_snr_labels(state)

    def build_first_state(
        self, base_state: ServerState, classifier: RefinedClassifier, training_tensors: Tensors
    ) -> ServerState:
        """Return the state after round 1, from the final state of `base_method`."""
        config, tensors = classifier.serialize()
        info = {"classifier": config, LOW_SNR_KEY: list(self.get_low_snr_labels(base_state))}
        return ServerState(1, tensors | training_tensors, info)


def build_closed_form_study(study: Study, settings: RefineSettings, **defaults: int) -> Study:
    """Return `study` with the method `closed-form`, and with those of the explicit `settings` that it has too."""
    shared = settings.model_dump(include=set(ClosedFormSettings.model_fields), exclude_unset=True)
    return study.replace(method={"name": ClosedForm.name, **defaults, **shared})


def advance_state(state: ServerState, tensors: Tensors, info: dict[str, Any]) -> ServerState:
    """Return the next round's state, with some `tensors` and `info` entries replaced."""
    return ServerState(state.round + 1, state.tensors | tensors, state.info | info)
