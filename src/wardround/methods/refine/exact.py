"""`refine` without noise: Newton's method on summed derivatives, with cross-validation in every round.

The sums do not depend on how the patients are partitioned, so label skew has no effect.
"""

from dataclasses import replace
from typing import override

import numpy as np

from wardround.data.values import is_placeholder
from wardround.encoders.dataset import EncodedDataset
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.statistics import SufficientStatistics
from wardround.methods.protocol import Aggregate, Release, ServerState, Shapes, Site
from wardround.methods.refine.base import Refine, advance_state
from wardround.methods.refine.newton import NewtonState
from wardround.methods.refine.objective import Objective
from wardround.models.leave_one_out import LeaveOneOutTransform
from wardround.models.linear import LinearClassifier
from wardround.models.refined import BasePredictions, RefinedClassifier
from wardround.models.word_attention import ATTENTION_HEAD_COUNT, WordCounts
from wardround.seeds import derive_seed

FOLD_COUNT = 4
HEAD_SCALES = np.array([0.0, 0.25, 0.5, 0.75, 1.0])  # the multiples of the head that validation chooses among
MIN_GAIN_Z_SCORE = 1.0  # the standard errors by which a head must improve on the base classifier

_FOLD_SEED_LABEL = "refine fold"  # stored
_BEST_GAIN_KEY = "sure_gain"  # stored in `ServerState.info`


class ExactRefine(Refine):
    """Trains one head per fold, on the patients outside that fold. The model has the mean of their weights."""

    version = ClosedForm.version  # plus one for each change to the later rounds
    levels = ("masked", "open")
    update_description = (
        "sums over this site's records: of their features and words, or of a small head's loss and derivatives"
    )
    base_method: ClosedForm

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        if state.round == 0:
            words: Shapes = {"words": (self._bucket_count, len(self.study.labels))} if self._bucket_count else {}
            return self.base_method.get_update_shapes(state) | words
        shapes: Shapes = {"held_out": HEAD_SCALES.shape, "spread": HEAD_SCALES.shape, "patients": (1,)}
        if self._takes_step(state):
            width, triangle = self._term_count, self._term_count * (self._term_count + 1) // 2
            shapes |= {"loss": (FOLD_COUNT,), "gradient": (FOLD_COUNT, width), "hessian": (FOLD_COUNT, triangle)}
        return shapes

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        dataset = site.dataset
        if state.round == 0:
            self.base_method.compute_update(state, site, release)
            if self._bucket_count:
                release("words", WordCounts.from_dataset(dataset, self._bucket_count).counts)
            return
        objective, folds = self.build_objective(state, dataset), assign_folds(dataset)
        heads = NewtonState.from_tensors(state.tensors).trial_weights
        losses = objective.compute_patient_losses((heads[:, None] * HEAD_SCALES[:, None]).reshape(-1, self._term_count))
        held_out = losses.reshape(-1, FOLD_COUNT, len(HEAD_SCALES))[np.arange(len(folds)), folds]
        release("held_out", held_out.sum(axis=0))
        release("spread", ((held_out - held_out[:, :1]) ** 2).sum(axis=0))
        release("patients", np.array([len(folds)]))
        if self._takes_step(state):
            record_folds = folds[dataset.patients]
            derivatives = (objective.compute_derivatives(head, record_folds != fold) for fold, head in enumerate(heads))
            loss, gradient, hessian = map(np.array, zip(*derivatives, strict=True))
            release("loss", loss)
            release("gradient", gradient)
            release("hessian", hessian[:, *np.triu_indices(self._term_count)])

    @override
    def aggregate_updates(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        if state.round == 0:
            return self._aggregate_first_round(state, aggregate)
        sums, newton = aggregate.sums, NewtonState.from_tensors(state.tensors)
        tensors, best_gain = {}, state.info.get(_BEST_GAIN_KEY, 0.0)
        gains = sums["held_out"][0] - sums["held_out"] - MIN_GAIN_Z_SCORE * np.sqrt(sums["spread"])
        losses = sums["held_out"] / max(sums["patients"].item(), 1)
        progress = state.info.get("progress", {"held_out_loss": float(losses[0])})
        if gains.max() > best_gain:
            tensors["weights"] = HEAD_SCALES[gains.argmax()] * newton.trial_weights.mean(axis=0)
            best_gain, progress = float(gains.max()), {"held_out_loss": float(losses[gains.argmax()])}
        if self._takes_step(state):
            upper = np.triu_indices(self._term_count)
            hessian = np.empty((FOLD_COUNT, self._term_count, self._term_count))
            hessian[:, *upper] = hessian[:, *upper[::-1]] = sums["hessian"]
            newton = newton.take_step(sums["loss"], sums["gradient"], hessian, self.settings.ridge)
        return advance_state(state, tensors | newton.to_tensors(), {_BEST_GAIN_KEY: best_gain, "progress": progress})

    @override
    def build_classifier(self, state: ServerState) -> RefinedClassifier:
        # The evidence is a function of the word counts, so the state does not hold it.
        evidence = {"evidence": WordCounts(state.tensors["words"]).compute_evidence()} if self._bucket_count else {}
        return super().build_classifier(ServerState(state.round, state.tensors | evidence, state.info))

    def build_objective(self, state: ServerState, dataset: EncodedDataset) -> Objective:
        """Return the loss on training records, each scored as if its patient had been left out of round 1."""
        base = self.build_classifier(state).base
        assert isinstance(base, LinearClassifier)
        base = replace(base, leave_one_out=LeaveOneOutTransform.from_tensors(state.tensors))
        probabilities, required = (base.predict_leave_one_out(dataset, required_only=flag) for flag in (False, True))
        assert probabilities is not None and required is not None
        if self._bucket_count:
            votes = WordCounts(state.tensors["words"]).compute_leave_one_out_votes(dataset)
        else:
            votes = np.zeros((*probabilities.shape, 0))
        adjustment = state.tensors["adjustment"][dataset.get_presence_patterns()]
        return Objective(BasePredictions(probabilities, required, votes), adjustment, dataset.targets, dataset.patients)

    @property
    def _bucket_count(self) -> int:
        return self.settings.buckets if self.inputs.hashed_names else 0

    @property
    def _term_count(self) -> int:
        return BasePredictions.count_terms(len(self.study.labels), ATTENTION_HEAD_COUNT if self._bucket_count else 0)

    def _takes_step(self, state: ServerState) -> bool:
        """The last round only validates, because no later round could validate its step."""
        return state.round + 1 < self.rounds

    def _aggregate_first_round(self, state: ServerState, aggregate: Aggregate) -> ServerState:
        base_state = self.base_method.aggregate_updates(state, aggregate)
        statistics = SufficientStatistics.from_tensors(aggregate.sums)
        transform = LeaveOneOutTransform.from_tensors(base_state.tensors)
        assert transform
        tensors = transform.to_tensors() | NewtonState.from_zero(FOLD_COUNT, self._term_count).to_tensors()
        tensors["adjustment"] = _compute_presence_adjustment(statistics.case_counts)
        if self._bucket_count:
            tensors["words"] = WordCounts(aggregate.sums["words"]).drop_rare_words().counts
        base = self.base_method.build_classifier(base_state)
        classifier = RefinedClassifier(base, np.zeros(self._term_count), statistics.record_counts[1:] > 0)
        return self.build_first_state(base_state, classifier, tensors)


def assign_folds(dataset: EncodedDataset) -> np.ndarray:
    """Return (patients,) folds, derived from the patient id or else the record's digest, and so equal at every site."""
    rows = np.unique(dataset.patients, return_index=True)[1]
    patient_ids = dataset.raw_records.get_hash_ids(dataset.study.format)
    has_ids = not all(map(is_placeholder, patient_ids))
    keys = (str(patient_ids[row]) if has_ids else dataset.content_digests[row].hex() for row in rows)
    return np.array([derive_seed(dataset.study.seed, _FOLD_SEED_LABEL, key) % FOLD_COUNT for key in keys], np.int64)


def _compute_presence_adjustment(case_counts: np.ndarray) -> np.ndarray:
    """Return (patterns, labels) the smoothed log P(presence pattern | label).

    Which inputs a record has depends on its site, and so correlates with its label. The head must not learn that.
    """
    marginal = case_counts.sum(axis=1, keepdims=True) / case_counts.sum()
    return np.log(np.maximum(case_counts + marginal, 1e-9) / (case_counts.sum(axis=0) + 1))
