"""P-FIN's network as OmniMed-FL adapts it: normalised image and text vectors, concatenated. Missing text is imputed."""

from typing import Literal, override

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, mse_loss, normalize

from wardround.encoders.dataset import EncodedDataset
from wardround.models.neural.fusion import ATTENTION_HEADS, DROPOUT, build_mlp_head
from wardround.models.neural.network import FeatureBatch, Network, NetworkConfig
from wardround.study import Study

WIDTH = 256
BETA = 0.5
LOG_VARIANCE_LIMIT = 10


class Imputer(nn.Module):
    """The deterministic FIN: a learned query attends to the image vector. All vectors are (batch, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())
        self.query = nn.Parameter(0.02 * torch.randn(1, width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, ATTENTION_HEADS, 4 * width, DROPOUT, "gelu", batch_first=True)
                for _ in range(2)
            )
        )
        self.mean = _build_output_layers(width)

    def forward(self, image: Tensor) -> Tensor:
        """Return the imputed text vector."""
        return self.mean(self.encode_image(image))

    def compute_loss(self, image: Tensor, text: Tensor) -> Tensor:
        """Return the scalar imputation loss against the true `text` vector."""
        return mse_loss(self(image), text)

    def encode_image(self, image: Tensor) -> Tensor:
        """Return the query token's final hidden state."""
        tokens = torch.stack([self.query.expand(len(image), -1), self.embed(image)], dim=1)
        return self.layers(tokens)[:, 0]


class GaussianImputer(Imputer):
    """Also predicts a log-variance s for each entry, and attenuates uncertain entries: μ · sigmoid(−s)."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.log_variance = _build_output_layers(width)

    @override
    def forward(self, image: Tensor) -> Tensor:
        mean, log_variance = self.predict_distribution(image)
        return mean * torch.sigmoid(-log_variance)

    @override
    def compute_loss(self, image: Tensor, text: Tensor) -> Tensor:
        return compute_beta_nll(*self.predict_distribution(image), text, BETA)

    def predict_distribution(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log-variance of the text vector."""
        hidden = self.encode_image(image)
        return self.mean(hidden), self.log_variance(hidden).clamp(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT)


IMPUTERS = {"zero": None, "fin": Imputer, "beta-nll": GaussianImputer, "fed-uq-avg": GaussianImputer}


class PFinConfig(NetworkConfig):
    """The settings of P-FIN's network. "fed-uq-avg" has the network of "beta-nll" and differs in aggregation."""

    family = "pfin"

    missing_text: Literal["zero", "fin", "beta-nll", "fed-uq-avg"] = "fed-uq-avg"

    @override
    def create_module(self, study: Study) -> Network:
        return PFinNetwork(study, self)


class PFinNetwork(Network):
    has_static_control_flow = False

    def __init__(self, study: Study, config: PFinConfig) -> None:
        super().__init__(study, config)
        self.projections = nn.ModuleDict({name: nn.Linear(width, WIDTH) for name, width in self.widths.items()})
        self.head = build_mlp_head(2 * WIDTH, len(study.labels), input_dropout=0)
        imputer_class = IMPUTERS[config.missing_text]
        self.imputer = imputer_class(WIDTH) if imputer_class else None
        # The paper's unit vectors have entries near 1/16, on which the head trains too slowly without full tuning.
        self.vector_norm = 1.0 if config.tuning == "full" else WIDTH**0.5

    def forward(self, batch: FeatureBatch) -> Tensor:
        return self._compute_logits(self._project(batch, "image"), self._project(batch, "text"), batch.has_note)

    @override
    def compute_loss(self, batch: FeatureBatch, targets: Tensor) -> Tensor:
        """Return cross-entropy plus the imputation loss on records with a note. Only the latter trains the imputer."""
        image, text, has_note = self._project(batch, "image"), self._project(batch, "text"), batch.has_note
        loss = cross_entropy(self._compute_logits(image, text, has_note), targets)
        if self.imputer and has_note.any():
            loss = loss + self.imputer.compute_loss(image[has_note].detach(), text[has_note].detach())
        return loss

    def compute_uncertainty(self, dataset: EncodedDataset) -> float:
        """Return the mean variance that the imputer predicts for the text vectors of `dataset`."""
        imputer = self.imputer
        assert isinstance(imputer, GaussianImputer)
        log_variances = self.map_batches(
            dataset, lambda batch: imputer.predict_distribution(self._project(batch, "image"))[1]
        )
        return log_variances.exp().mean().item()

    def _project(self, batch: FeatureBatch, name: str) -> Tensor:
        return self.vector_norm * normalize(self.projections[name](batch.features[name]), dim=1)

    def _compute_logits(self, image: Tensor, text: Tensor, has_note: Tensor) -> Tensor:
        imputed = torch.zeros_like(text)
        if self.imputer and not has_note.all():
            detached = {name: parameter.detach() for name, parameter in self.imputer.named_parameters()}
            imputed[~has_note] = functional_call(self.imputer, detached, image[~has_note])
        return self.head(torch.cat([image, torch.where(has_note[:, None], text, imputed)], dim=1))


def compute_beta_nll(mean: Tensor, log_variance: Tensor, target: Tensor, beta: float) -> Tensor:
    """Return the mean Gaussian negative log-likelihood, weighting each entry by its detached variance ** `beta`."""
    nll = 0.5 * (log_variance + (target - mean) ** 2 * torch.exp(-log_variance))
    return (torch.exp(beta * log_variance).detach() * nll).mean()


def _build_output_layers(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
