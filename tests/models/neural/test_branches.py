import numpy as np
import pandas as pd
import pytest
import torch

from tests.support.datasets import read_dataset
from tests.support.neural_networks import build_test_method, read_site_datasets
from wardround.data.images import load_image
from wardround.encoders.registry import build_encoder
from wardround.models.neural import branches, image_loader


def test_create_loader_warns_once_about_truncation(tiny_encoders, capsys):
    study = build_test_method(tiny_encoders, modalities=("text",)).study
    branch, warned = branches.TuningConfig().create_branch(build_encoder(study, "text"), study.format), []
    branches._log_truncation.cache_clear()
    for words in (20, 300, 300):
        branch.create_loader(
            read_dataset(pd.DataFrame({"label": ["red"], "note": ["pain " * words]}), study, text="note")
        )
        warned.append("fedavg reads only the first 128 tokens" in capsys.readouterr().err)
    assert warned == [False, True, False]


@pytest.mark.parametrize(("max_bytes", "expected_decodes"), [(2**31, 6), (0, 4)])
def test_create_image_loader_decodes_once_within_budget(
    clinics, tiny_encoders, monkeypatch, max_bytes, expected_decodes
):
    dataset, decoded = read_site_datasets(clinics, build_test_method(tiny_encoders), ash=6)["ash"], []
    monkeypatch.setattr(image_loader, "MAX_CACHED_BYTES", max_bytes)
    monkeypatch.setattr(
        "wardround.encoders.image_inference.load_image",
        lambda source, size: decoded.append(source) or load_image(source, size),
    )
    for _ in range(2):
        actual = image_loader.create_image_loader(dataset, 16, torch.device("cpu"))(np.array([4, 1]))
    np.testing.assert_array_equal(actual, [load_image(dataset.raw_records.images[index], 16) for index in (4, 1)])
    assert len(decoded) == expected_decodes
