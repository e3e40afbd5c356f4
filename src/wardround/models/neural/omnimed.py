"""OmniMed-FL's network: projected encoder outputs, a fusion rule and a two-layer head, trained with its eq. 2."""

import math
from typing import Literal, override

from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from wardround.models.neural.fusion import FUSION_RULES, IMAGE_WIDTH, TEXT_WIDTH, FusionRule, build_mlp_head
from wardround.models.neural.network import FeatureBatch, Network, NetworkConfig
from wardround.study import Study

PROJECTION_WIDTHS = {"image": IMAGE_WIDTH, "text": TEXT_WIDTH}
FOCAL_EXPONENT = 2
LABEL_SMOOTHING = 0.05
ENTROPY_THRESHOLD = 0.7
CONFIDENCE_LIMIT = 0.9
CONFIDENCE_WEIGHT = 5


class OmniMedConfig(NetworkConfig):
    """The settings of OmniMed-FL's network. `diversity_weight` is λ in eq. 2. With one input, `fusion` is unused."""

    family = "omnimed"

    fusion: FusionRule = "concat"
    loss: Literal["anti-collapse", "cross-entropy"] = "anti-collapse"
    diversity_weight: float = Field(1.0, ge=0)

    @override
    def create_module(self, study: Study) -> Network:
        return OmniMedNetwork(study, self)


class OmniMedNetwork(Network):
    config: OmniMedConfig

    def __init__(self, study: Study, config: OmniMedConfig) -> None:
        super().__init__(study, config)
        widths = {name: PROJECTION_WIDTHS[name] for name in self.widths}
        self.projections = nn.ModuleDict({name: nn.Linear(self.widths[name], widths[name]) for name in widths})
        self.fusion = FUSION_RULES[config.fusion]() if len(widths) > 1 else None
        self.head = build_mlp_head(self.fusion.width if self.fusion else sum(widths.values()), len(study.labels))

    def forward(self, batch: FeatureBatch) -> Tensor:
        vectors = {name: project(batch.features[name]) for name, project in self.projections.items()}
        return self.head(self.fusion(**vectors) if self.fusion else next(iter(vectors.values())))

    @override
    def compute_loss(self, batch: FeatureBatch, targets: Tensor) -> Tensor:
        if self.config.loss == "cross-entropy":
            return super().compute_loss(batch, targets)
        return compute_anti_collapse_loss(self(batch), targets, self.config.diversity_weight)


def compute_anti_collapse_loss(logits: Tensor, targets: Tensor, diversity_weight: float) -> Tensor:
    """Compute eq. 2: mean (1 − p_y)² CE_ε + λ φ(h) + 5 [q − 0.9]₊.

    h is the normalised entropy of the batch's mean prediction, and q the mean top probability.

    Args:
        logits: (batch, labels).
        targets: (batch,) label indices.
        diversity_weight: λ.
    """
    probabilities = logits.softmax(dim=1)
    focal_weights = (1 - probabilities.gather(1, targets[:, None])[:, 0]) ** FOCAL_EXPONENT
    losses = cross_entropy(logits, targets, reduction="none", label_smoothing=LABEL_SMOOTHING)
    mean = probabilities.mean(dim=0)
    entropy = -(mean * (mean + 1e-8).log()).sum() / math.log(len(mean))
    overconfidence = (probabilities.amax(dim=1).mean() - CONFIDENCE_LIMIT).relu()
    return (
        (focal_weights * losses).mean()
        + diversity_weight * compute_entropy_penalty(entropy)
        + CONFIDENCE_WEIGHT * overconfidence
    )


def compute_entropy_penalty(entropy: Tensor) -> Tensor:
    """Compute φ(h) of eq. 2, which is 1 at h = 0, falls faster above `ENTROPY_THRESHOLD`, and is 0 at h = 1."""
    return (1 - entropy) * (1 - 8 / 3 * (entropy - ENTROPY_THRESHOLD).relu())
