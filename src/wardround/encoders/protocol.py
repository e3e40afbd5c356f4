"""The interface between a study's inputs and the methods that train on them."""

from collections.abc import Hashable
from pathlib import Path
from typing import Protocol

import numpy as np

from wardround.data.records import Records
from wardround.encoders.pooling_config import PoolingConfig


class Encoder(Protocol):
    """Turns one of a study's inputs into a feature block and a presence mask.

    A back end subclasses this protocol to inherit its defaults, and has one line in `registry.ENCODERS`. It is
    constructed as `cls(study, name)`, which must be cheap and open no file. Attributes marked "stored" are part of
    the file formats.

    Attributes:
        name: The input's key in `study.inputs`. Stored: the tensor prefix and the seed label of the private projection.
        block_name: Stored: the seed label and the shrinkage key of the dense block.
        identity: Everything that `read_values` and `encode` depend on. Their results are memoized by it.
        is_optional: Whether a record may lack the input.
        budget_weight: A record's privacy budget is split among the inputs that it has, in proportion to this weight.
        width_setting: The `[method]` key that caps the width of the dense block, if any.
        hashed_block_name: Stored. Set if the values are strings whose words are also hashed into a second block.
        exact_pooling: The argument of `encode` below the level `private`.
        private_pooling: The argument of `encode` at the level `private`.
    """

    name: str
    block_name: str
    identity: Hashable
    is_optional: bool = True
    budget_weight: float = 0.3
    width_setting: str | None = None
    hashed_block_name: str | None = None
    exact_pooling: PoolingConfig | None = None
    private_pooling: PoolingConfig | None = None

    def read_values(self, records: Records) -> np.ndarray:
        """Return the input's values, (records, ...). This may be slow."""

    def get_presence(self, values: np.ndarray) -> np.ndarray:
        """Return whether each record has the input, (records,) bool."""

    def get_feature_width(self, pooling: PoolingConfig | None) -> int:
        """Return the number of columns that `encode` returns."""

    def encode(self, values: np.ndarray, pooling: PoolingConfig | None) -> np.ndarray:
        """Compute features. Up to rounding, a row depends on its own value only.

        Args:
            values: The result of `read_values`, or any selection of its rows.
            pooling: The hidden states to pool, if the back end has any.

        Returns:
            (records, width) float32, with zeros where the input is absent.
        """

    def fill_cache(self, values: np.ndarray, pooling: PoolingConfig | None) -> None:
        """Write the features of `values` to a disk cache without keeping them in memory. By default, do nothing."""
        return

    def get_basis_path(self) -> Path | None:
        """Return the path of the shipped public projection, which need not exist, or None if there can be none."""
        return None
