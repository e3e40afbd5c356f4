"""Training through CUDA graphs against eager training. Skipped without a CUDA device."""

import numpy as np
import pytest
import torch
from transformers import DistilBertConfig, DistilBertModel, ViTConfig, ViTModel

from tests.support.neural_networks import build_test_method, read_site_datasets
from tests.support.resnets import write_resnet
from wardround.encoders.loading import load_tokenizer
from wardround.study import TextSpec
from wardround.transports.in_process import run_federation

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
OMNIMED = {"rounds": 2, "batch_size": 4, "mixed_precision": False}
FEDMME = {"recipe": "fedmme", "local_epochs": 8, "batch_size": 8, "mixed_precision": False, "modalities": ["image"]}
DISTILLATION = FEDMME | {"cycles": 4, "steps": 5, "synthetic_batch": 8}


@pytest.fixture(scope="module")
def encoders(tiny_encoders, tmp_path_factory):
    directory = tmp_path_factory.mktemp("capturable")
    tokenizer = load_tokenizer(TextSpec(encoder=tiny_encoders["text_encoder"]))
    tokenizer.save_pretrained(directory / "text")
    text_config = DistilBertConfig(vocab_size=len(tokenizer), dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    DistilBertModel(text_config).save_pretrained(directory / "text")
    image_config = ViTConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    ViTModel(image_config).save_pretrained(directory / "image")
    return {"image_encoder": str(directory / "image"), "text_encoder": str(directory / "text")}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fedavg", OMNIMED | {"tuning": "full"}),
        ("fedprox", OMNIMED | {"tuning": "lora", "fusion": "decoder-b"}),
        ("scaffold", OMNIMED | {"tuning": "frozen", "fusion": "token-encoder"}),
        ("fedensemble", FEDMME),
        ("dafl", DISTILLATION | {"synthesis_rate": 1e-3}),
        ("dense", DISTILLATION),
        ("fedisca", DISTILLATION),
    ],
)
def test_graph_training_equals_eager_training(clinics, encoders, tmp_path, monkeypatch, name, settings):
    if "recipe" in settings:
        encoders = encoders | {"image_encoder": write_resnet(tmp_path, (4, 8))}
    method, replays, replay = build_test_method(encoders, name, **settings), [], torch.cuda.CUDAGraph.replay
    sites = read_site_datasets(clinics, method, ash=30, fir=16)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(True) or replay(graph))
    monkeypatch.setenv("WARDROUND_CUDA_GRAPHS", "1")
    actual = run_federation(method, sites).model.compute_probabilities(sites["ash"])
    monkeypatch.delenv("WARDROUND_CUDA_GRAPHS")
    expected = run_federation(method, sites).model.compute_probabilities(sites["ash"])
    assert replays
    np.testing.assert_allclose(actual, expected, atol=2e-3)
