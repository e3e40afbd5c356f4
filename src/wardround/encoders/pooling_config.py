"""The selection of hidden states that become features. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

type Pool = Literal["first", "mean", "all"]


@dataclass(frozen=True)
class PoolingConfig:
    """Features are the concatenation of one block per depth and pool, ordered by depth first.

    Attributes:
        depths: The layers to pool, as fractions of the layer count.
        pools: `first` is the class token, `mean` the mean of the other tokens and `all` the mean of every token.
            Without a class token, `first` is the maximum over an image's positions, a causal text model's last token,
            or another text model's mean.
        unit: Whether each block is L2-normalized.
        max_tokens: The length at which a note is truncated. If None, the whole note is encoded in windows.
    """

    depths: tuple[float, ...]
    pools: tuple[Pool, ...]
    unit: bool = True
    max_tokens: int | None = None

    @property
    def blocks(self) -> int:
        """The number of concatenated blocks."""
        return len(self.depths) * len(self.pools)

    def get_layer_indices(self, layer_count: int) -> list[int]:
        """Return the 1-based index of the layer at each depth."""
        return [max(1, round(depth * layer_count)) for depth in self.depths]

    def serialize(self) -> dict[str, object]:
        """Return the stored form. Its keys are hashed into cache keys and basis file names, so they never change."""
        return {"depths": self.depths, "pools": self.pools, "unit": self.unit, "max_tokens": self.max_tokens}


IMAGE_POOLING = PoolingConfig(depths=(0.25, 0.5, 0.75, 1.0), pools=("first", "mean"))
TEXT_POOLING = PoolingConfig(depths=(1.0,), pools=("all",))
# For a head without noise. The middle layer retains more lexical detail than the last, which is tuned for similarity.
EXACT_TEXT_POOLING = PoolingConfig(depths=(0.5,), pools=("all",))
