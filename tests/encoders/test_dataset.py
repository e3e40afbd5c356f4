from unittest.mock import Mock

import numpy as np
import pytest

import wardround
from tests.support.synthetic_features import IdentityTextEncoder, SyntheticFeatures
from wardround.encoders import dataset as dataset_module
from wardround.encoders.pretrained import PretrainedEncoder


@pytest.mark.parametrize("privacy", ["masked", "private"])
def test_iter_chunks_streams_large_dataset_with_same_predictions(consortium, monkeypatch, privacy):
    study = consortium(privacy)
    study.run_all_rounds()
    model = wardround.Model.load(study.directory / "model")
    expected = model.predict_proba(study.table)

    batch_sizes, encode = [], PretrainedEncoder.encode

    def record_batch_size(encoder, values, pooling):
        batch_sizes.append(len(values))
        return encode(encoder, values, pooling)

    monkeypatch.setattr(PretrainedEncoder, "encode", record_batch_size)
    monkeypatch.setattr(dataset_module, "CHUNK_SIZE", 64)
    monkeypatch.setattr(dataset_module, "MAX_IN_MEMORY_RECORDS", 100)
    np.testing.assert_allclose(model.predict_proba(study.table), expected, atol=1e-9)
    assert max(batch_sizes) == 64 < len(expected)


def test_text_is_prepared_once_and_never_by_an_attribute(monkeypatch):
    dataset = SyntheticFeatures(monkeypatch).create_dataset([0, 1, 0], np.eye(3), np.eye(3))
    monkeypatch.setattr(IdentityTextEncoder, "read_values", read_values := Mock(return_value=np.array(["1", "", "2"])))
    subset = dataset.take(np.array([2, 1]))
    for name in dir(subset):
        getattr(subset, name)
    subset.get_features("image")
    read_values.assert_not_called()

    assert subset.load_values("text").tolist() == ["2", ""]
    assert dataset.get_presence_patterns().tolist() == [1, 0, 1]
    read_values.assert_called_once()
