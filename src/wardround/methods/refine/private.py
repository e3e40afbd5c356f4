"""`refine` at `private` in study format 1: full-batch DP-SGD (Abadi et al. 2016) on the residual head."""

from typing import override

import numpy as np

from wardround.data.records import compute_patient_weights
from wardround.methods.closed_form.private import PrivateClosedForm
from wardround.methods.protocol import Aggregate, Release, ServerState, Shapes, Site
from wardround.methods.refine.base import Refine, advance_state
from wardround.methods.refine.objective import Objective
from wardround.models.refined import BasePredictions, RefinedClassifier

COUNTS_BUDGET_FRACTION = 0.07  # of the budget that round 1 leaves; the gradient steps divide the rest evenly
CLIP_NORM = 1.0
LEARNING_RATE = 3.0
TYPICAL_STEP_SIZE = 0.15  # per weight. A step whose noise has this standard deviation is halved
LOGIT_ADJUSTMENT_SCALE = 0.5
MIN_LABEL_COUNT = 10.0


class PrivateRefine(Refine):
    """The head reads no words, because at a typical budget their counts would be mostly noise."""

    version = PrivateClosedForm.version  # plus one for each change to the later rounds
    levels = ("private",)
    update_description = (
        "sums over this site's records: of their features, or of a small head's gradient, clipped per patient"
    )

    @override
    def compute_enrollment(self, site: Site, release: Release) -> None:
        self.base_method.compute_enrollment(site, release)

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        if state.round == 0:
            return self.base_method.get_update_shapes(state) | {"patients": (len(self.study.labels),)}
        return {"gradient": state.tensors["weights"].shape}

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        dataset, remaining_fraction = site.dataset, 1 - self.settings.start_share
        if state.round == 0:
            self.base_method.compute_update(state, site, release)
            counts = np.bincount(dataset.targets, compute_patient_weights(dataset.patients), len(self.study.labels))
            release("patients", counts, sensitivity=1.0, share=remaining_fraction * COUNTS_BUDGET_FRACTION)
            return
        classifier = self.build_classifier(state)
        # Logit adjustment (Menon et al. 2021). Without it, the head would undo the base's bias towards rare labels.
        adjustment = np.tile(LOGIT_ADJUSTMENT_SCALE * np.log(state.tensors["patients"]), (len(dataset), 1))
        predictions = BasePredictions.compute(classifier.base, dataset)
        objective = Objective(predictions, adjustment, dataset.targets, dataset.patients)
        gradients = objective.compute_patient_gradients(classifier.weights)
        if all(np.isfinite(dataset.get_features(name)).all() for name in self.study.inputs):
            # A crafted state can overflow for a single patient. Raising an error would reveal that they are present.
            gradients[~np.isfinite(gradients).all(axis=1)] = 0
        gradients /= np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True) / CLIP_NORM, 1)
        step_fraction = remaining_fraction * (1 - COUNTS_BUDGET_FRACTION) / (self.rounds - 1)
        release("gradient", gradients.sum(axis=0), sensitivity=CLIP_NORM, share=step_fraction)

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        if state.round == 0:
            base_state, label_count = self.base_method.aggregate_updates(state, aggregate), len(self.study.labels)
            classifier = RefinedClassifier(
                self.base_method.build_classifier(base_state),
                weights=np.zeros(BasePredictions.count_terms(label_count, head_count=0)),
                seen_labels=np.zeros((self.inputs.pattern_count - 1, label_count), dtype=bool),
            )
            counts = np.maximum(aggregate.sums["patients"], max(aggregate.noise["patients"], MIN_LABEL_COUNT))
            return self.build_first_state(base_state, classifier, {"patients": counts})
        rate = LEARNING_RATE / state.tensors["patients"].sum()
        damping = float(1 / (1 + (rate * aggregate.noise["gradient"] / TYPICAL_STEP_SIZE) ** 2))
        weights = state.tensors["weights"] - damping * rate * aggregate.sums["gradient"]
        return advance_state(state, {"weights": weights}, {"progress": {"trust": damping}})
