"""The contract of `Encoder`, for every back end in the registry."""

import subprocess
import sys

import numpy as np
import pytest

from wardround import Study
from wardround.data.records import Records
from wardround.data.values import to_object_array
from wardround.encoders.registry import ENCODERS, build_encoder, build_encoders
from wardround.errors import ConfigurationError
from wardround.study import Columns

LABELS = ("a", "b")
# In every input, rows 0 and 3 are equal, and row 2 is absent if the input is optional.
RECORDS = Records(
    source="records",
    columns=Columns(),
    rows=np.arange(1, 5),
    patients=to_object_array(["p", "q", "r", "s"]),
    notes=to_object_array(["mild pain", "sky seen today", "", "mild pain"]),
    images=to_object_array(list(np.random.default_rng(0).integers(0, 256, (3, 20, 20, 3), np.uint8)[[0, 1, 2, 0]])),
)


@pytest.fixture
def sections(tiny_encoders):
    """The study fields of one input of each kind, named after it. A newly registered kind needs an entry."""
    return {
        "image": {"image": {"encoder": tiny_encoders["image_encoder"], "size": 32}},
        "text": {"text": {"encoder": tiny_encoders["text_encoder"]}},
    }


@pytest.fixture(params=ENCODERS)
def study(request, sections, tmp_path, monkeypatch):
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WARDROUND_PRECISION", "float32")
    return Study(labels=LABELS, **sections[request.param])


@pytest.fixture
def encoder(study):
    [encoder] = build_encoders(study).values()
    return encoder


@pytest.fixture(params=["exact_pooling", "private_pooling"])
def pooling(request, encoder):
    return getattr(encoder, request.param)


def test_constructor_creates_no_cache_and_has_a_stable_identity(study, encoder, tmp_path):
    assert [encoder.name] == list(study.inputs)
    assert len({encoder.identity, build_encoder(study.replace(id="other"), encoder.name).identity}) == 1
    assert 0 < encoder.budget_weight <= 1
    assert not (tmp_path / "cache").exists()


def test_encode_returns_float32_with_zeros_exactly_where_absent(encoder, pooling):
    values = encoder.read_values(RECORDS)
    presence, features = encoder.get_presence(values), encoder.encode(values, pooling)
    assert (presence.dtype, presence.tolist()) == (bool, [True, True, not encoder.is_optional, True])
    assert (features.dtype, features.shape) == (np.float32, (4, encoder.get_feature_width(pooling)))
    assert np.isfinite(features).all()
    np.testing.assert_array_equal(features.any(axis=1), presence)
    np.testing.assert_array_equal(features[0], features[3])
    assert not np.allclose(features[0], features[1])


def test_encode_computes_each_row_independently(encoder, pooling, tmp_path, monkeypatch):
    expected = encoder.encode(encoder.read_values(RECORDS), pooling)
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "empty"))
    rows = [encoder.encode(encoder.read_values(RECORDS.take(np.array([index]))), pooling) for index in range(4)]
    np.testing.assert_allclose(np.vstack(rows), expected, atol=1e-5)


def test_encode_accepts_zero_records(encoder, pooling):
    assert encoder.encode(encoder.read_values(RECORDS)[:0], pooling).shape == (0, encoder.get_feature_width(pooling))


def test_fill_cache_does_not_change_features(encoder, pooling, tmp_path, monkeypatch):
    values = encoder.read_values(RECORDS)
    expected = encoder.encode(values, pooling)
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "empty"))
    encoder.fill_cache(values, pooling)
    np.testing.assert_array_equal(encoder.encode(values, pooling), expected)


def test_build_encoders_imports_neither_torch_nor_pandas(study):
    program = (
        "import sys; from wardround import Study; from wardround.encoders.registry import build_encoders; "
        "build_encoders(Study.model_validate_json(sys.argv[1])); print({'torch', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, study.model_dump_json()], text=True) == "set()\n"


def test_build_encoders_rejects_an_unregistered_kind(monkeypatch):
    monkeypatch.delitem(ENCODERS, "text")
    with pytest.raises(ConfigurationError, match="unknown kind 'text'"):
        build_encoders(Study(labels=LABELS, text={}))
