"""Features on a CUDA device against those of transformers in float32 on the CPU."""

import numpy as np
import pytest
import torch
import transformers

from wardround.encoders import image_inference
from wardround.encoders.device import DeviceConfig, get_device_config
from wardround.encoders.hardware import REFERENCE_CONFIG
from wardround.encoders.pretrained import PROBE_TOLERANCE, build_standalone_encoder
from wardround.study import ImageSpec, TextSpec
from wardround.synthetic.notes import CLASSES, generate_notes
from wardround.synthetic.xrays import draw_xray

pytestmark = [pytest.mark.network, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]

TOLERANCES = {"float32": 2e-5, "bfloat16": PROBE_TOLERANCE / 2}


@pytest.fixture(params=TOLERANCES)
def gpu(request, monkeypatch):
    monkeypatch.setenv("WARDROUND_DEVICE", "cuda")
    monkeypatch.setenv("WARDROUND_PRECISION", request.param)
    return get_device_config()


@pytest.fixture(params=["dinov2", "resnet", "minilm"])
def case(request, tmp_path):
    """(values, spec) for the optimized image encoder, a convolutional one, and the text encoder."""
    if request.param == "minilm":
        return [*generate_notes(CLASSES, 0), "No effusion; heart enlarged. " * 200], TextSpec()
    images = [draw_xray(label, np.random.default_rng(0)).image for label in CLASSES]
    if request.param == "dinov2":
        return images, ImageSpec()
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[64] * 4, depths=[1] * 4, layer_type="basic")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    return images, ImageSpec(encoder=str(tmp_path), size=128)


def compute_features(values, spec, device_config):
    encoder = build_standalone_encoder(spec)
    return encoder.encode_uncached(values, encoder.exact_pooling, device_config)


def compute_max_distance(actual, expected):
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def test_encode_matches_the_cpu(case, gpu):
    actual = compute_features(*case, gpu)
    assert compute_max_distance(actual, compute_features(*case, REFERENCE_CONFIG)) < TOLERANCES[gpu.precision]


def test_encode_depends_on_the_batch_only_through_rounding(case, gpu):
    values, spec = case
    batched = compute_features(values * 40, spec, gpu)[: len(values)]
    separate = np.vstack([compute_features([record], spec, gpu) for record in values])
    assert compute_max_distance(batched, separate) < TOLERANCES[gpu.precision]


def test_encode_images_is_identical_in_other_batches_and_with_worker_processes(gpu, monkeypatch):
    images, other_images = np.random.default_rng(0).integers(0, 256, (2, 1024, 28, 28, 3), np.uint8)
    other_images[::2] = images[::2]
    spec = ImageSpec()
    monkeypatch.setattr(DeviceConfig, "batch_scale", lambda _: 8)
    monkeypatch.setattr(image_inference, "DECODED_IMAGES", None)
    actual = compute_features(list(other_images), spec, gpu)
    monkeypatch.setattr(image_inference, "MIN_IMAGES_FOR_PROCESSES", 2000)
    np.testing.assert_array_equal(actual[::2], compute_features(list(images), spec, gpu)[::2])
