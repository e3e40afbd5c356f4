"""Each encoder family that the manual lists, against the outputs of transformers' own processor and model."""

from math import isqrt

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.encoders.families import (
    IMAGE_FAMILIES,
    SIZE,
    TEXT_FAMILIES,
    save_image_encoder,
    save_text_encoder,
)
from wardround import Study
from wardround.data.reader import read_study_records
from wardround.encoders.configuration import configure_encoders
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.image_inference import compute_hidden_states
from wardround.encoders.pooling_config import PoolingConfig
from wardround.encoders.pretrained import build_standalone_encoder
from wardround.explanation.heat_maps import _view_patches
from wardround.models.neural.branches import TunedImageBranch, TunedTextBranch, TuningConfig
from wardround.study import ImageSpec, TextSpec

POOLING = PoolingConfig(depths=(0.5, 1.0), pools=("first", "mean", "all"), unit=False)
IMAGES = np.random.default_rng(0).integers(0, (256, 160, 90), (2, SIZE, SIZE, 3), np.uint8)
NOTES = ["Dry cough for a week.", "Dry skin."]


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setenv("WARDROUND_PRECISION", "float32")


def configure_spec(modality, directory):
    study = Study(labels=("a", "b"), **{modality: {"encoder": str(directory)}})
    return configure_encoders(study, use_native_size=True).encoders[modality]


def select_layers(states):
    return [states[round(depth * (len(states) - 1))] for depth in POOLING.depths]


@torch.no_grad()
def compute_image_states(model, processor):
    """Return every hidden state, and then `last_hidden_state`."""
    inputs = dict(processor(images=[Image.fromarray(image) for image in IMAGES], return_tensors="pt"))
    inputs["pixel_values"] = inputs["pixel_values"].float()
    if model.config.model_type != "vit_mae":
        output = getattr(model, "vision_model", model)(**inputs, output_hidden_states=True)
        return [*output.hidden_states, output.last_hidden_state]
    model.config.mask_ratio = 0.0
    output = model(**inputs, output_hidden_states=True)
    order = torch.nn.functional.pad(output.ids_restore + 1, (1, 0))[..., None]
    return [state.take_along_dim(order, dim=1) for state in [*output.hidden_states, output.last_hidden_state]]


@pytest.mark.parametrize("model_type", IMAGE_FAMILIES)
def test_image_features_and_patch_grids_match_transformers(tmp_path, model_type):
    *states, output = compute_image_states(*save_image_encoder(tmp_path, model_type))
    prefix_count = IMAGE_FAMILIES[model_type][-1]
    spec = configure_spec("image", tmp_path)
    assert spec.size == SIZE

    blocks = []
    actual_layers = select_layers(compute_hidden_states(torch.from_numpy(IMAGES), spec))
    for layer, actual_layer in zip(select_layers(states), actual_layers, strict=True):
        patches = layer.flatten(2).mT if layer.ndim == 4 else layer[:, prefix_count:]
        first = layer[:, 0] if prefix_count else patches.amax(1)
        tokens = torch.cat([layer[:, :1], patches], 1) if prefix_count else patches
        blocks += [first, patches.mean(1), tokens.mean(1)]
        grid = patches.mT.unflatten(2, (isqrt(patches.shape[1]), -1))
        np.testing.assert_allclose(_view_patches(actual_layer), grid, atol=1e-4 * grid.abs().max().item())
    expected = torch.cat(blocks, 1).numpy()
    actual = build_standalone_encoder(spec).encode_uncached(list(IMAGES), POOLING)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    if model_type != "aimv2_vision_model":  # it cannot interpolate its position embeddings
        resized_encoder = build_standalone_encoder(spec.model_copy(update={"size": 2 * SIZE}))
        assert resized_encoder.get_feature_width(POOLING) == expected.shape[1]

    tokens = output.flatten(2).mT if output.ndim == 4 else output
    expected = torch.cat([tokens[:, : min(1, prefix_count)], tokens[:, prefix_count:]], 1).mean(1)
    branch = TunedImageBranch(build_standalone_encoder(spec), TuningConfig(tuning="lora")).eval()
    actual = branch.encode({"pixels": torch.from_numpy(IMAGES)}).detach()
    assert actual.shape == (2, branch.width)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("model_type", TEXT_FAMILIES)
def test_text_features_match_transformers(tmp_path, model_type):
    model, tokenizer = save_text_encoder(tmp_path, model_type)
    encoder = model.encoder if model_type == "t5" else model
    spec = configure_spec("text", tmp_path)
    actual = build_standalone_encoder(spec).encode_uncached(NOTES, POOLING)
    for note, features in zip(NOTES, actual, strict=True):
        with torch.no_grad():
            states = encoder(tokenizer(note, return_tensors="pt").input_ids, output_hidden_states=True).hidden_states
        blocks = []
        for [tokens] in select_layers(states):
            blocks += {
                "first": [tokens[0], tokens[1:].mean(0), tokens.mean(0)],
                "last": [tokens[-1], tokens[:-1].mean(0), tokens.mean(0)],
                "mean": [tokens.mean(0)] * 3,
            }[TEXT_FAMILIES[model_type][-1]]
        np.testing.assert_allclose(features, torch.cat(blocks), atol=1e-5)

    study = Study(labels=("a", "b"), text=spec.model_copy(update={"mask": False}))
    dataset = EncodedDataset(read_study_records(pd.DataFrame({"label": ["a", "b"], "note": NOTES}), study), study)
    for tuning in ("lora", "full"):
        branch = TunedTextBranch(build_standalone_encoder(spec), TuningConfig(tuning=tuning)).eval()
        inputs = branch.create_loader(dataset)(np.arange(2)) | {"has_note": torch.ones(2)}
        np.testing.assert_allclose(branch.encode(inputs).detach(), actual[:, 3 * 16 : 4 * 16], atol=1e-5)


@pytest.mark.parametrize("model_type", ["siglip", "dinov2_with_registers", "mobilevit"])
def test_feature_version_1_keeps_its_image_features(tmp_path, model_type):
    model, _ = save_image_encoder(tmp_path, model_type)
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": false, "do_flip_channel_order": true}')
    inputs = torch.tensor((IMAGES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(0, 3, 1, 2).float()
    with torch.no_grad():
        layer = getattr(model, "vision_model", model)(inputs, output_hidden_states=True).hidden_states[-1]
    blocks = [layer.amax((2, 3)), layer.mean((2, 3))] if layer.ndim == 4 else [layer[:, 0], layer[:, 1:].mean(1)]
    spec, pooling = ImageSpec(encoder=str(tmp_path), size=SIZE), PoolingConfig((1.0,), ("first", "mean"), unit=False)
    actual = build_standalone_encoder(spec).encode_uncached(list(IMAGES), pooling)
    np.testing.assert_allclose(actual, torch.cat(blocks, 1), atol=1e-4 * np.abs(actual).max())


def test_feature_version_selects_the_pooling_the_cache_entry_and_the_fingerprint(tmp_path):
    save_text_encoder(tmp_path, "gpt2")
    specs = [TextSpec(encoder=str(tmp_path), feature_version=version) for version in (1, 2)]
    pooling = PoolingConfig((1.0,), ("first",))
    old, new = (build_standalone_encoder(spec).encode_uncached(NOTES, pooling) for spec in specs)
    np.testing.assert_allclose(old[0], old[1], atol=1e-6)  # both notes start with the same token
    assert np.abs(new[0] - new[1]).max() > 1e-3
    assert not np.allclose(*(build_standalone_encoder(spec).encode_probe(pooling) for spec in specs))
    assert len({Study(labels=("a", "b"), text=spec).fingerprint for spec in specs}) == 2
