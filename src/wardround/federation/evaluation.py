"""The evaluation as a one-round method: sites count a model's predictions on their held-out patients."""

from dataclasses import replace
from functools import cached_property
from typing import override

import numpy as np

from wardround.data.splits import compute_holdout_mask
from wardround.errors import ConfigurationError, format_list
from wardround.evaluation import ood_detection
from wardround.evaluation.conformal import fit_label_sets, score_cross_fitted_sets
from wardround.evaluation.counts import CountLayout, Counts, LabeledPredictions, compute_counts
from wardround.evaluation.metrics import compute_scores
from wardround.evaluation.results import Evaluation
from wardround.evaluation.temperature import compute_cross_fitted_error, fit_temperature
from wardround.methods.closed_form.projection import build_public_projection
from wardround.methods.protocol import Aggregate, Method, Release, ServerState, Shapes, Site
from wardround.models.calibration import Calibration, CalibrationHeader
from wardround.models.centred import Projection
from wardround.models.classifier import Classifier
from wardround.models.model import Model
from wardround.seeds import derive_seed
from wardround.study import FrozenConfig, Study

FOLD_SEED_LABEL = "halves"  # stored

# By stored tensor name. They are renormalized over the tensors that a study has.
BUDGET_FRACTIONS = {
    "confusion": 0.27,
    "exact": 0.02,
    "positives": 0.23,
    "negatives": 0.2,
    "reliability": 0.08,
    "overconfidence": 0.08,
    "directions": 0.14,
}


class FederatedEvaluation(Method[FrozenConfig]):
    """Scores and calibrates `model`. `study` gives the privacy level and the sites."""

    name = "evaluation"
    update_description = (
        "counts of right and wrong answers, histograms of probabilities and, with images, their mean features"
    )
    multi_label = True

    def __init__(self, study: Study, model: Model) -> None:
        if model.simulated:
            raise ConfigurationError(
                "This model comes from a simulation of a private study and is not shareable, so sites cannot pool "
                "its scores. Give the model that `combine` wrote, or leave out --out."
            )
        if not model.shareable:
            raise ConfigurationError(
                "This model holds one site's own records and must stay there, so other sites cannot score it too. "
                "Give the shared model, or leave out --out."
            )
        if (study.labels, study.multi_label) != (model.labels, model.study.multi_label):
            raise ConfigurationError(
                f"The model's labels ({format_list(model.labels)}) are not the study's ({format_list(study.labels)}). "
                "Give the study that the model came from."
            )
        if study.privacy.level == "private" != model.study.privacy.level and model.study.reports:
            raise ConfigurationError(
                "This model's reports are generated in batches, where one patient can change another's, so they cannot "
                "be counted at the private level. Give a model from a private study."
            )
        self.study, self.settings, self.model = study, FrozenConfig(), model
        self.layout = CountLayout.create_mergeable(
            study.labels, study.multi_label, noisy=study.privacy.level == "private"
        )

    @override
    def initialize_state(self, enrollments: Aggregate) -> ServerState:
        return ServerState()

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        return self._shapes

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        dataset = site.dataset.with_study(self.model.study)
        fold_mask = compute_holdout_mask(
            dataset.raw_records.get_hash_ids(self.study.format), 0.5, derive_seed(self.study.seed, FOLD_SEED_LABEL)
        )
        probabilities, predicted = replace(self.model, sanitizes_probabilities=True).classify(dataset)
        sums = compute_counts(
            self.layout, LabeledPredictions(dataset.indicators, probabilities, predicted, dataset.patients), fold_mask
        )
        if self._projection:
            sums["directions"] = ood_detection.sum_directions(self._projection, dataset)
        sensitivities = self.layout.sensitivities | {"directions": ood_detection.SENSITIVITY}
        total_fraction = sum(BUDGET_FRACTIONS.get(name, 0) for name in sums)
        for name, tensor in sums.items():
            release(name, tensor, sensitivities.get(name), BUDGET_FRACTIONS.get(name, 0) / total_fraction)

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        counts, temperature = Counts(self.layout, aggregate.sums, aggregate.noise), self.model.temperature
        if sets := fit_label_sets(counts):
            sets = sets.model_copy(update={"temperature": temperature})
        detector = None
        if self._projection:
            detector = ood_detection.fit_ood_detector(
                self._projection, aggregate.sums["directions"], aggregate.noise["directions"]
            )
        calibration, tensors = Calibration(temperature * fit_temperature(counts), sets, detector).serialize()
        evaluation = Evaluation(
            scores=compute_scores(counts),
            sites=aggregate.sites,
            privacy=str(self.study.privacy),
            sets=score_cross_fitted_sets(counts),
            calibrated_error=compute_cross_fitted_error(counts),
        )
        info = {"calibration": calibration.model_dump(mode="json"), "evaluation": evaluation.model_dump(mode="json")}
        return ServerState(state.round + 1, tensors, info)

    @override
    def build_classifier(self, state: ServerState) -> Classifier:
        return self.model.classifier

    def build_calibrated_model(self, state: ServerState) -> Model:
        """Return the model with the calibration and the pooled scores in the final `state`."""
        calibration = Calibration.deserialize(CalibrationHeader(**state.info["calibration"]), state.tensors)
        return replace(self.model, calibration=calibration, evaluation=state.info["evaluation"])

    @cached_property
    def _projection(self) -> Projection | None:
        return (
            build_public_projection(self.model.study, "image", ood_detection.OOD_DIMENSION)
            if self.model.study.image
            else None
        )

    @cached_property
    def _shapes(self) -> Shapes:
        empty = np.zeros((0, len(self.study.labels)), bool)
        sums = compute_counts(self.layout, LabeledPredictions(empty, empty.astype(float), empty, np.zeros(0, int)))
        shapes = {name: tensor.shape for name, tensor in sums.items()}
        return shapes | ({"directions": (self._projection.width + 1,)} if self._projection else {})
