"""A third kind of input, which exists only in tests. This module and one registry line are all that it needs."""

import numpy as np

from wardround.encoders.protocol import Encoder


class NumericEncoder(Encoder):
    """Encodes numeric table columns as (value - center) / scale, with a constant feature that preserves magnitude."""

    budget_weight = 0.5

    def __init__(self, study, name):
        self.name = self.block_name = name
        self.spec = self.identity = study.extra_inputs[name]
        self.is_optional = not self.spec.settings.get("required")

    def read_values(self, records):
        values = [[float(cells[column] or "nan") for column in self.spec.columns] for cells in records.extra_cells]
        return np.reshape(values, (len(records), len(self.spec.columns)))

    def get_presence(self, values):
        return ~np.isnan(values).any(axis=1)

    def get_feature_width(self, pooling):
        return len(self.spec.columns) + 1

    def encode(self, values, pooling):
        scaled = (values - self.spec.settings.get("center", 0)) / self.spec.settings.get("scale", 1)
        features = np.column_stack([scaled, np.full(len(values), 4)])
        return np.where(self.get_presence(values)[:, None], features, 0).astype(np.float32)
