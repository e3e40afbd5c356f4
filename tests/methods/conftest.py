import numpy as np
import pytest

from tests.support.synthetic_features import SyntheticFeatures


@pytest.fixture
def synthetic(monkeypatch):
    return SyntheticFeatures(monkeypatch)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
