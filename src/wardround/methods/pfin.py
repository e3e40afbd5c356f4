"""P-FIN (Shahid et al., 2026): FedAvg among sites of which some have no notes, optionally weighted by Fed-UQ-Avg.

    wₖ = (1 − ρ) nₖ/n + ρ softmaxₖ(−uₖ/T),  where uₖ is the imputer's mean variance on the site's records

The softmax is a ratio of two sums over sites, so each delta is sent twice: times nₖ, and times exp(−uₖ/T). Two weighted
sums of the same deltas can be solved for one site's delta, so Fed-UQ-Avg does not satisfy the `masked` level.
"""

import math
from typing import override

import numpy as np
from pydantic import Field

from wardround.errors import ConfigurationError
from wardround.methods.fedavg import (
    DELTA_PREFIX,
    RECORD_COUNT,
    AveragingMethod,
    AveragingSettings,
    get_global_weights,
    release_weighted,
)
from wardround.methods.protocol import Release, ServerState, Shapes, Site
from wardround.methods.training import Trainer, get_prefixed_shapes
from wardround.models.classifier import Tensors
from wardround.models.neural.pfin import PFinConfig, PFinNetwork
from wardround.study import Study

# Secure aggregation uses fixed point. Scaling a confidence up and bounding it below preserves its precision.
CONFIDENCE_SCALE = 2.0**16
MAX_EXPONENT = 20

# Stored: the tensor names that P-FIN adds to an update. Those "with notes" are 0 at a site without notes.
RECORD_COUNT_WITH_NOTES = "records with notes"
CONFIDENCE = "confidence"
CONFIDENCE_WITH_NOTES = "confidence with notes"
CONFIDENCE_DELTA_PREFIX = "confident change"


class PFinSettings(PFinConfig, AveragingSettings):
    """`balance` is ρ and `temperature` is T."""

    balance: float = Field(0.6, ge=0, le=1)
    temperature: float = Field(0.2, gt=0)


class PFin(AveragingMethod[PFinSettings]):
    name = "pfin"
    settings_class = PFinSettings

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        if not (study.image and study.text):
            raise ConfigurationError("pfin imputes notes from images, so it needs both. With one input, use fedavg.")
        if study.privacy.level == "masked" and self._uses_uncertainty:
            if "missing_text" in study.method.settings:
                raise ConfigurationError(
                    'missing_text = "fed-uq-avg" cannot run masked: its two weighted sums can be solved for one '
                    "site's update. Set missing_text to beta-nll, or use the open level."
                )
            self.settings = self.settings.model_copy(update={"missing_text": "beta-nll"})

    @property
    def _uses_uncertainty(self) -> bool:
        return self.settings.missing_text == "fed-uq-avg"

    @override
    def get_update_shapes(self, state: ServerState) -> Shapes:
        shapes = super().get_update_shapes(state) | {RECORD_COUNT_WITH_NOTES: (1,)}
        if self._uses_uncertainty:
            shapes |= {CONFIDENCE: (1,), CONFIDENCE_WITH_NOTES: (1,)}
            shapes |= get_prefixed_shapes(CONFIDENCE_DELTA_PREFIX, get_global_weights(state))
        return shapes

    @override
    def finish_update(
        self, state: ServerState, site: Site, trainer: Trainer | None, delta: Tensors, release: Release
    ) -> None:
        has_notes = bool(site.dataset.get_presence("text").any())
        release(RECORD_COUNT_WITH_NOTES, np.array([len(site.dataset) * has_notes]))
        if self._uses_uncertainty:
            confidence = self._compute_confidence(trainer) if trainer else 0.0
            release(CONFIDENCE, np.array([confidence]))
            release(CONFIDENCE_WITH_NOTES, np.array([confidence * has_notes]))
            release_weighted(release, CONFIDENCE_DELTA_PREFIX, confidence, delta)

    @override
    def compute_mean_delta(self, name: str, sums: Tensors) -> np.ndarray:
        delta = self._compute_weighted_mean(sums, f"{DELTA_PREFIX}/{name}", f"{CONFIDENCE_DELTA_PREFIX}/{name}")
        if not name.startswith("imputer."):
            return delta
        # Only sites with notes train the imputer, so their weights are renormalised to sum to 1.
        total_weight = self._compute_weighted_mean(sums, RECORD_COUNT_WITH_NOTES, CONFIDENCE_WITH_NOTES).item()
        return delta / total_weight if total_weight else delta

    def _compute_weighted_mean(self, sums: Tensors, count_weighted: str, confidence_weighted: str) -> np.ndarray:
        """Return Σₖ wₖ xₖ, given the names in `sums` of Σₖ nₖ xₖ and Σₖ exp(−uₖ/T) xₖ."""
        mean = sums[count_weighted] / sums[RECORD_COUNT].item()
        if not self._uses_uncertainty:
            return mean
        balance = self.settings.balance
        return (1 - balance) * mean + balance * sums[confidence_weighted] / sums[CONFIDENCE].item()

    def _compute_confidence(self, trainer: Trainer) -> float:
        assert isinstance(trainer.network, PFinNetwork)
        exponent = trainer.network.compute_uncertainty(trainer.site.dataset) / self.settings.temperature
        return CONFIDENCE_SCALE * math.exp(-min(exponent, MAX_EXPONENT))
