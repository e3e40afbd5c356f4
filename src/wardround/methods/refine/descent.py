"""`refine` at `private` from study format 2: noisy full-batch gradient descent on all features.

The setup rounds standardize and precondition the features, and each later round is one Nesterov step. A round's share
of the budget depends on its index and the study only, so no state can make the shares exceed 1.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import compress
from typing import Any, override

import numpy as np
from pydantic import Field

from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.inputs import StudyInputs
from wardround.errors import ProtocolError
from wardround.methods.closed_form.private import LOW_SNR_KEY
from wardround.methods.closed_form.private_fit import MIN_COUNT_Z_SCORE, compute_shortfall, get_min_patient_count
from wardround.methods.closed_form.private_statistics import (
    CLASS_SUMS_FRACTION,
    ENROLLMENT_BUDGET_FRACTION,
    compute_amplitudes,
    compute_record_weights,
)
from wardround.methods.closed_form.projection import build_public_projection
from wardround.methods.protocol import Aggregate, Method, Release, ServerState, Shapes, Site
from wardround.methods.refine.base import RefineSettings, advance_state
from wardround.methods.refine.standardization import (
    NoisyMean,
    compute_moments,
    compute_sketch,
    update_axes,
    update_centre,
    update_scale,
)
from wardround.models.centred import Projection
from wardround.models.classifier import Tensors
from wardround.models.standardized import StandardizedClassifier, Standardizer
from wardround.privacy.accounting import compute_mu
from wardround.study import FrozenConfig, Study, validate_config

CARD_SHARE = 0.005
MAX_SETUP_ROUNDS, MIN_MOMENT_ROUNDS = 4, 2
# The fractions of a moment round's share. The last of several rounds also estimates the spread of each feature.
MOMENT_FRACTIONS = {"counts": 0.15, "radii": 0.1, "deviations": 0.75}
LAST_MOMENT_FRACTIONS = MOMENT_FRACTIONS | {"deviations": 0.4, "spreads": 0.35}

# The centre's error grows with √width, so features are summed down to about `WIDTH_SCALE` · patients · μ coordinates.
WIDTH_SCALE, WIDTH_STEP, MIN_WIDTH, MIN_BLOCK_WIDTH = 0.9, 64, 256, 32
MAX_WIDTH_WITH_BASIS = 1536  # up to this planned width, a shipped basis loses less than summing features does
TARGET_CENTRE_ERROR = 0.01
SKETCH_RANK = 32

MOMENTUM = 0.6
LOGIT_NOISE = 1.1  # limits the learning rate: about the standard deviation that all steps' noise adds to a logit
INITIAL_LEARNING_RATE = 30.0  # doubled by each stage of the preconditioner
MAX_LEARNING_RATE_PER_COORDINATE = 2.0  # initially. With few coordinates, the curvature along each is large
ADAPTATION_RATE = 0.7  # the log learning rate changes by this times the cosine between consecutive gradients
COSINE_Z_SCORE = 4.0

MAX_STATE_MAGNITUDE = 1e4


class DescentSettings(RefineSettings):
    """`rounds` includes the setup rounds. `start_share` is the part of the budget that they and the card get."""

    rounds: int = Field(16, ge=3, le=100)
    start_share: float = Field(0.16, ge=0.1, le=0.99)


class DescentPlan(FrozenConfig):
    """The settings that follow from ε and the enrollment count. The field names are stored."""

    max_width: int = Field(ge=1)
    sketch_rounds: int = Field(ge=0, le=MAX_SETUP_ROUNDS - MIN_MOMENT_ROUNDS)


class DescentRefine(Method[DescentSettings]):
    """A state holds the serialized classifier, the `DescentPlan`, the noisy counts and the optimizer's state.

    It omits the public bases, which every party derives from the study and the plan.
    """

    name = "refine"
    settings_class = DescentSettings
    levels = ("private",)
    update_description = (
        "sums over this site's records: of their features, or of a linear model's gradient, clipped per patient"
    )

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._load_basis = cache(self._build_basis)

    @property
    @override
    def rounds(self) -> int:
        return self.settings.rounds

    @property
    def setup_rounds(self) -> int:
        return min(MAX_SETUP_ROUNDS, (self.rounds + 1) // 2)

    @property
    def mu(self) -> float:
        """The Gaussian DP parameter of the whole study."""
        return compute_mu(self.study.privacy.epsilon, self.study.privacy.delta)

    @cached_property
    def inputs(self) -> StudyInputs:
        return StudyInputs(self.study)

    @override
    def compute_enrollment(self, site: Site, release: Release) -> None:
        release("patients", np.array([float(len(np.unique(site.dataset.patients)))]), sensitivity=1.0, share=CARD_SHARE)

    @override
    def initialize_state(self, enrollment: Aggregate) -> ServerState:
        if np.shape(enrollment.sums.get("patients", ())) != (1,):
            raise ProtocolError(
                "The cards on the roster hold no patient count, which this study needs. Install the same version of "
                "wardround at every site, and enroll in a new study."
            )
        signal = max(float(enrollment.sums["patients"][0]), 1.0) * self.mu
        max_width = max(MIN_WIDTH, WIDTH_STEP * round(WIDTH_SCALE * signal / WIDTH_STEP))
        width = max(math.prod(self._get_block_shape(name, max_width)) for name in self.inputs.encoders)
        # Each moment round multiplies the centre's error by this factor. The setup rounds left over release sketches.
        contraction = math.sqrt(width / (self._setup_share * MOMENT_FRACTIONS["deviations"])) / signal
        candidates = range(MIN_MOMENT_ROUNDS, self.setup_rounds)
        moment_rounds = next((n for n in candidates if contraction**n <= TARGET_CENTRE_ERROR), self.setup_rounds)
        return self._create_state(DescentPlan(max_width=max_width, sketch_rounds=self.setup_rounds - moment_rounds))

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        width, label_count = len(state.tensors["weights"]) - 1, len(self.study.labels)
        shapes = {
            "counts": (len(self.inputs.encoders), label_count),
            "radii": state.tensors["log_radii"].shape,
            "deviations": (width,),
            "spreads": (width,),
            "sketch": (width, self._get_sketch_rank(self._get_plan(state))),
            "gradient": (width + 1, label_count),
        }
        return {name: shapes[name] for name in self._get_shares(state)}

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        self._check_state(state, site.name)
        shares, classifier, dataset = self._get_shares(state), self.build_classifier(state), site.dataset
        if "gradient" in shares:
            gradients = (batch.rows.T @ batch.residuals for batch in classifier.iter_patient_batches(dataset))
            sums = {"gradient": sum(gradients, np.zeros(classifier.weights.shape))}
        elif "sketch" in shares:
            stage = state.round - self._count_moment_rounds(state)
            sketches = [
                compute_sketch(classifier.standardizers[name], stage, dataset, name, weights)
                for name, weights in compute_record_weights(dataset).items()
            ]
            sums = {"sketch": np.vstack(sketches)}
        else:
            sums = _compute_moment_sums(classifier, state.tensors["log_radii"], dataset)
        for name, share in shares.items():
            release(name, sums[name], sensitivity=1.0, share=share)

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        shares = self._get_shares(state)
        if "gradient" in shares:
            return self._aggregate_gradient(state, aggregate)
        return (
            self._aggregate_sketch(state, aggregate)
            if "sketch" in shares
            else self._aggregate_moments(state, aggregate)
        )

    @override
    def build_classifier(self, state: ServerState) -> StandardizedClassifier:
        classifier = StandardizedClassifier.deserialize(self.study, state.info["classifier"], state.tensors)
        max_width = self._get_plan(state).max_width
        return _replace_bases(classifier, {name: self._load_basis(name, max_width) for name in self.inputs.encoders})

    @override
    def get_low_snr_labels(self, state: ServerState) -> tuple[str, ...]:
        return tuple(state.info.get(LOW_SNR_KEY, ()))

    @property
    def _setup_share(self) -> float:
        return (self.settings.start_share - CARD_SHARE) / self.setup_rounds

    def _get_plan(self, state: ServerState) -> DescentPlan:
        return validate_config(DescentPlan, state.info.get("plan", {}), "The state's plan")

    def _count_moment_rounds(self, state: ServerState) -> int:
        return self.setup_rounds - self._get_plan(state).sketch_rounds

    def _get_shares(self, state: ServerState) -> dict[str, float]:
        """Return the share of each tensor that the round after `state` releases."""
        if state.round >= self.setup_rounds:
            return {"gradient": (1 - self.settings.start_share) / (self.rounds - self.setup_rounds)}
        if state.round >= (moment_rounds := self._count_moment_rounds(state)):
            return {"sketch": self._setup_share}
        fractions = LAST_MOMENT_FRACTIONS if 0 < state.round == moment_rounds - 1 else MOMENT_FRACTIONS
        return {name: fraction * self._setup_share for name, fraction in fractions.items()}

    def _build_basis(self, name: str, max_width: int) -> Projection | None:
        encoder = self.inputs.encoders[name]
        if max_width > MAX_WIDTH_WITH_BASIS or not ((path := encoder.get_basis_path()) and path.is_file()):
            return None
        return build_public_projection(self.study, name, min(max_width, self.settings.get_max_width(encoder)))

    def _get_block_shape(self, name: str, max_width: int) -> tuple[int, int]:
        if basis := self._load_basis(name, max_width):
            return 1, basis.width
        encoder = self.inputs.encoders[name]
        pooling = encoder.private_pooling
        width = min(encoder.get_feature_width(pooling), self.settings.get_max_width(encoder), max_width)
        block_count = pooling.blocks if pooling and width >= pooling.blocks * MIN_BLOCK_WIDTH else 1
        return block_count, width // block_count

    def _get_sketch_rank(self, plan: DescentPlan) -> int:
        min_width = min(math.prod(self._get_block_shape(name, plan.max_width)) for name in self.inputs.encoders)
        return min(SKETCH_RANK, math.ceil(min_width / 2))

    def _create_state(self, plan: DescentPlan) -> ServerState:
        label_count, rank, standardizers = len(self.study.labels), self._get_sketch_rank(plan), {}
        for name, amplitudes in compute_amplitudes(self.inputs).items():
            shape = self._get_block_shape(name, plan.max_width)
            axes = np.zeros((plan.sketch_rounds, math.prod(shape), rank), np.float32)
            standardizers[name] = Standardizer(
                np.zeros(shape), np.ones(shape), axes, amplitudes, np.ones(label_count, bool)
            )
        weights = np.zeros((sum(item.centre.size for item in standardizers.values()) + 1, label_count))
        config, tensors = StandardizedClassifier(self.study, standardizers, weights, np.zeros(label_count)).serialize()
        block_counts = [len(item.centre) for item in standardizers.values()]
        tensors["log_radii"] = np.repeat(-np.log(block_counts) / 2, block_counts)
        return ServerState(0, tensors, {"classifier": config, "plan": plan.model_dump()})

    def _check_state(self, state: ServerState, site_name: str) -> None:
        """Reject a state that could overflow, broadcast over records or amplify rounding errors. Reads no record."""
        for name, expected in self._create_state(self._get_plan(state)).tensors.items():
            tensor = state.tensors.get(name)
            if tensor is None or (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
                problem = f"does not have the shape {expected.shape} and the type {expected.dtype}"
            elif not (np.abs(tensor) <= MAX_STATE_MAGNITUDE).all():
                problem = f"has NaN or a magnitude above {MAX_STATE_MAGNITUDE:g}"
            elif name.endswith("/axes") and any(np.linalg.norm(axes, 2) > 1.001 for axes in tensor):
                problem = "has a spectral norm above 1"
            elif name.endswith("/amplitudes") and np.abs(tensor - expected).max() > 1e-9:
                problem = "differs from the study's"
            else:
                continue
            raise ProtocolError(
                f"Site {site_name!r} cannot use the state of round {state.round}: its tensor {name!r} {problem}. "
                "Ask the coordinator for the state that `combine` wrote."
            )

    def _aggregate_moments(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        # Every moment round releases the counts with the same share, so their mean over the rounds is kept.
        counts = (state.round * state.tensors.get("counts", 0) + aggregate.sums["counts"]) / (state.round + 1)
        counts_noise = aggregate.noise["counts"] / math.sqrt(state.round + 1)
        totals = np.maximum(counts.sum(axis=1), max(counts_noise * math.sqrt(counts.shape[1]), 1.0))
        classifier, standardizers, all_log_radii = self.build_classifier(state), {}, []
        for index, (name, standardizer) in enumerate(classifier.standardizers.items()):
            columns, blocks = _get_input_slices(classifier)[name]
            means = {
                key: NoisyMean(sums[blocks if key == "radii" else columns] / totals[index], noise / totals[index])
                for key, noise in aggregate.noise.items()
                if (sums := aggregate.sums[key]).ndim == 1
            }
            standardizer, log_radii = update_centre(
                standardizer, state.tensors["log_radii"][blocks], means["deviations"], means["radii"]
            )
            if "spreads" in means:
                standardizer = update_scale(standardizer, means["spreads"])
            if self.inputs.bits[name] and len(counts) > 1:
                standardizer = replace(standardizer, scored_labels=counts[index] > MIN_COUNT_Z_SCORE * counts_noise)
            standardizers[name] = standardizer
            all_log_radii.append(log_radii)
        log_counts = np.log(np.maximum(counts[0], max(counts_noise, 1.0)))
        classifier = replace(classifier, standardizers=standardizers, log_prior=log_counts - log_counts.mean())
        tensors = {"counts": counts, "totals": totals, "log_radii": np.concatenate(all_log_radii)}

        # The criterion is that of `closed-form` with the whole budget, which is what `price` forecasts.
        study_noise = aggregate.noise["counts"] * math.sqrt(self._get_shares(state)["counts"])
        min_count = get_min_patient_count(
            study_noise / math.sqrt((1 - ENROLLMENT_BUDGET_FRACTION) * CLASS_SUMS_FRACTION)
        )
        low_snr_labels = list(compress(self.study.labels, compute_shortfall(counts, min_count) > 1))
        return _advance_state(state, classifier, tensors, {LOW_SNR_KEY: low_snr_labels})

    def _aggregate_sketch(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        classifier, stage = self.build_classifier(state), state.round - self._count_moment_rounds(state)
        standardizers = {}
        for (name, (columns, _)), total in zip(
            _get_input_slices(classifier).items(), state.tensors["totals"], strict=True
        ):
            sketch = NoisyMean(aggregate.sums["sketch"][columns] / total, aggregate.noise["sketch"] / total)
            standardizers[name] = update_axes(classifier.standardizers[name], stage, sketch, self.settings.shrinkage)
        return _advance_state(state, replace(classifier, standardizers=standardizers), {}, {})

    def _aggregate_gradient(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        classifier, patient_count = self.build_classifier(state), float(np.linalg.norm(state.tensors["totals"]))
        gradient, noise = aggregate.sums["gradient"] / patient_count, aggregate.noise["gradient"] / patient_count
        gradient -= gradient.mean(axis=1, keepdims=True)  # the true gradient sums to 0 over the labels
        if "previous_gradient" in state.tensors:
            cosine = _estimate_cosine(gradient, state.tensors["previous_gradient"], noise)
            learning_rate = state.info["progress"]["learning_rate"] * math.exp(ADAPTATION_RATE * cosine)
        else:
            learning_rate = min(
                INITIAL_LEARNING_RATE * 2 ** self._get_plan(state).sketch_rounds,
                MAX_LEARNING_RATE_PER_COORDINATE * len(gradient),
            )
        total_noise = noise * math.sqrt(self.rounds - self.setup_rounds) / (1 - MOMENTUM)
        learning_rate = min(learning_rate, LOGIT_NOISE / max(total_noise, 1e-12))

        velocity, step = _compute_nesterov_step(state.tensors.get("velocity", 0.0), learning_rate * gradient)
        # The same recursion on a gradient of 1 gives the total weight of one patient's gradients.
        unit_velocity, unit_step = _compute_nesterov_step(
            state.info.get("velocity", 0.0), learning_rate / patient_count
        )
        classifier = replace(
            classifier,
            weights=np.clip(classifier.weights - step, -MAX_STATE_MAGNITUDE, MAX_STATE_MAGNITUDE),
            total_step_size=classifier.total_step_size + unit_step,
        )
        info = {"velocity": unit_velocity, "progress": {"learning_rate": learning_rate}}
        return _advance_state(state, classifier, {"velocity": velocity, "previous_gradient": gradient}, info)


def _replace_bases(
    classifier: StandardizedClassifier, bases: Mapping[str, Projection | None]
) -> StandardizedClassifier:
    standardizers = {name: replace(item, basis=bases.get(name)) for name, item in classifier.standardizers.items()}
    return replace(classifier, standardizers=standardizers)


def _advance_state(
    state: ServerState, classifier: StandardizedClassifier, tensors: Tensors, info: dict[str, Any]
) -> ServerState:
    config, classifier_tensors = _replace_bases(classifier, {}).serialize()
    return advance_state(state, classifier_tensors | tensors, {"classifier": config} | info)


def _get_input_slices(classifier: StandardizedClassifier) -> dict[str, tuple[slice, slice]]:
    """Return each input's range of coordinates and its range of blocks, in tensors that concatenate the inputs."""
    slices, column, block = {}, 0, 0
    for name, standardizer in classifier.standardizers.items():
        width, block_count = standardizer.centre.size, len(standardizer.centre)
        slices[name] = slice(column, column + width), slice(block, block + block_count)
        column, block = column + width, block + block_count
    return slices


def _compute_moment_sums(classifier: StandardizedClassifier, log_radii: np.ndarray, dataset: EncodedDataset) -> Tensors:
    weights = compute_record_weights(dataset)
    moments = [
        compute_moments(classifier.standardizers[name], log_radii[blocks], dataset, name, weights[name])
        for name, (_, blocks) in _get_input_slices(classifier).items()
    ]
    sums = {key: np.concatenate([input_moments[key] for input_moments in moments]) for key in moments[0]}
    return sums | {"counts": np.array(list(weights.values())) @ dataset.indicators}


def _compute_nesterov_step[T: (float, np.ndarray)](velocity: T | float, scaled_gradient: T) -> tuple[T, T]:
    """Return the new velocity, and the step to subtract from the weights."""
    new_velocity = MOMENTUM * velocity + scaled_gradient
    return new_velocity, MOMENTUM * new_velocity + scaled_gradient


def _estimate_cosine(first: np.ndarray, second: np.ndarray, noise: float) -> float:
    """Estimate the cosine between two gradients (width, labels) with independent `noise`. It tends to 0 in noise."""
    degrees_of_freedom = first.size - len(first)
    energy = (np.vdot(first, first) + np.vdot(second, second)) / 2 - noise**2 * degrees_of_freedom
    floor = max(COSINE_Z_SCORE * noise**2 * math.sqrt(degrees_of_freedom), 1e-300)
    return float(np.clip(np.vdot(first, second) / max(energy, floor), -1, 1))
