import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from wardround.encoders import image_inference
from wardround.encoders.device import DeviceConfig
from wardround.encoders.image_inference import compute_hidden_states
from wardround.encoders.optimized import kernels
from wardround.encoders.optimized.checkpoint import _build_model, load_optimized_model
from wardround.encoders.optimized.dinov2 import Dinov2
from wardround.encoders.pooling_config import IMAGE_POOLING, TEXT_POOLING, PoolingConfig
from wardround.encoders.pretrained import PROBE_TOLERANCE, build_standalone_encoder
from wardround.errors import DataError, EncoderError
from wardround.study import ImageSpec, TextSpec
from wardround.synthetic.notes import CLASSES, generate_notes
from wardround.synthetic.xrays import draw_xray

CPU = torch.device("cpu")
FLOAT32, BFLOAT16 = DeviceConfig(CPU, torch.float32), DeviceConfig(CPU, torch.bfloat16)
REFERENCE = DeviceConfig(CPU, torch.float32, force_transformers=True)
XRAYS = [draw_xray(label, np.random.default_rng(0)).image for label in CLASSES]
NOTES = [*generate_notes(CLASSES, 0), "Fièvre à 39 °C, 咳嗽 [SEP] 🙂", " ", "No effusion; heart enlarged. " * 400]

OPERATOR_NAMES = ("_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise")

pytestmark = pytest.mark.network


def compute_features(values, spec, device_config, pooling=None):
    encoder = build_standalone_encoder(spec)
    return encoder.encode_uncached(values, pooling or encoder.exact_pooling, device_config)


def compute_distances(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize(
    ("values", "spec", "pooling"),
    [
        (XRAYS[:2], ImageSpec(), None),
        (
            XRAYS,
            ImageSpec(size=50),
            PoolingConfig((0.5, 0.1), ("all", "first"), unit=False),
        ),  # not a multiple of the patch
        (NOTES, TextSpec(), None),
        (NOTES, TextSpec(), PoolingConfig((1.0,), ("first", "mean"), max_tokens=16)),
    ],
)
def test_default_encoders_match_transformers(values, spec, pooling):
    expected = compute_features(values, spec, REFERENCE, pooling)
    assert compute_distances(compute_features(values, spec, FLOAT32, pooling), expected).max() < 2e-5
    assert (
        1e-4
        < compute_distances(compute_features(values, spec, BFLOAT16, pooling), expected).max()
        < PROBE_TOLERANCE / 2
    )


def test_encode_notes_averages_the_windows_of_a_long_note(tiny_encoders):
    directory, note = tiny_encoders["text_encoder"], "mild pain today sky " * 700
    model, tokenizer = (
        loader.from_pretrained(directory) for loader in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    windows = tokenizer(note, truncation=True, max_length=128, return_overflowing_tokens=True)["input_ids"]
    with torch.no_grad():
        mean = torch.cat([model(torch.tensor([ids])).last_hidden_state[0] for ids in windows]).mean(dim=0)
    for device_config in (FLOAT32, REFERENCE):
        actual = compute_features(["sea", note, "rose"], TextSpec(encoder=directory), device_config, TEXT_POOLING)
        np.testing.assert_allclose(actual[1], mean / mean.norm(), atol=1e-5)


@pytest.mark.parametrize("device_config", [FLOAT32, BFLOAT16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(("values", "spec"), [(XRAYS, ImageSpec(size=56)), (NOTES[:-1], TextSpec())])
def test_encode_is_independent_of_the_batch(values, spec, device_config):
    batched = compute_features(values, spec, device_config)
    np.testing.assert_array_equal(compute_features(values[::-1], spec, device_config), batched[::-1])
    unbatched = np.vstack([compute_features([value], spec, device_config) for value in values])
    assert compute_distances(unbatched, batched).max() < (1e-5 if device_config is FLOAT32 else PROBE_TOLERANCE / 4)


def test_dinov2_halves_the_bfloat16_error_of_the_early_class_token():
    spec, pooling = ImageSpec(size=112), PoolingConfig((0.25,), ("first",))
    baseline_config = DeviceConfig(CPU, torch.bfloat16, force_transformers=True)
    expected, actual, baseline = (
        compute_features(XRAYS, spec, device_config, pooling)
        for device_config in (REFERENCE, BFLOAT16, baseline_config)
    )
    assert compute_distances(actual, expected).mean() < compute_distances(baseline, expected).mean() / 2


def test_dinov2_matches_transformers_without_onednn(monkeypatch):
    spec = ImageSpec(size=28)
    expected = compute_features(XRAYS, spec, REFERENCE)
    _build_model.cache_clear()
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert compute_distances(compute_features(XRAYS, spec, FLOAT32), expected).max() < 2e-5
    assert compute_distances(compute_features(XRAYS, spec, BFLOAT16), expected).max() < PROBE_TOLERANCE
    _build_model.cache_clear()


def raise_runtime_error(*_):
    raise RuntimeError("could not create a primitive")


@pytest.mark.skipif(not kernels.has_onednn(torch.float32), reason="torch has no oneDNN on this CPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_missing", [True, False], ids=["missing", "failing"])
@pytest.mark.parametrize("broken_name", OPERATOR_NAMES)
def test_linear_falls_back_without_a_working_operator(monkeypatch, broken_name, is_missing, dtype):
    operators = {name: getattr(torch.ops.mkldnn, name) for name in OPERATOR_NAMES if name != broken_name}
    operators |= {} if is_missing else {broken_name: raise_runtime_error}
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    generator = torch.Generator().manual_seed(0)
    weight, bias, rows = (torch.randn(shape, generator=generator) / 8 for shape in ((70, 100), (70,), (5, 100)))
    expected = torch.nn.functional.gelu(rows @ weight.T + bias)
    layer = kernels.Linear(weight, bias, dtype, gelu=True)
    for _ in range(2):
        with torch.inference_mode():
            actual = layer(rows)
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual.float(), expected, atol=1e-5 if dtype == torch.float32 else 0.01)


@given(st.integers(1, 40), st.sampled_from([0.125, 1.0, 32.0]), st.integers(0, 1000))
def test_compute_attention_equals_softmax_when_bfloat16_scores_overflow(tokens, scale, seed):
    # Small integers and an integer mean keep the scores exact, so that only the softmax is tested.
    rng = torch.Generator().manual_seed(seed)
    queries, keys = torch.randint(-2, 3, (2, 2, tokens, 2), generator=rng).float()
    queries, keys[:, :: kernels.CENTERING_STRIDE] = queries * scale, 1
    values = torch.randn(keys.shape, generator=rng).bfloat16().float()
    actual = kernels.compute_attention(torch.cat([queries, keys, values], dim=2).bfloat16(), head_count=1)
    np.testing.assert_allclose(actual.float(), (queries @ keys.mT * np.log(2)).softmax(dim=2) @ values, atol=0.04)


def test_dinov2_keeps_all_tensors_on_its_device():
    device_config = DeviceConfig(torch.device("meta"), torch.bfloat16)
    model = load_optimized_model(Dinov2, ImageSpec(), device_config, 28)
    pixels = torch.zeros(3, 28, 28, 3, dtype=torch.uint8, device="meta")
    states = model.compute_hidden_states(image_inference.normalize_pixels(pixels, ImageSpec()), IMAGE_POOLING)
    assert [(state.is_meta, state.dtype, state.shape) for state in states] == [(True, torch.float32, (3, 5, 384))] * 4


def test_compute_hidden_states_matches_transformers(monkeypatch):
    spec, pixels = ImageSpec(size=42), torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, 42, 42, 3), "u1"))
    actual = []
    for device_config in (FLOAT32, REFERENCE):
        monkeypatch.setattr(image_inference, "get_device_config", lambda device_config=device_config: device_config)
        actual.append(torch.stack(compute_hidden_states(pixels, spec)))
    assert actual[0].shape == (13, 2, 10, 384)
    assert compute_distances(*actual).max() < 1e-4


@pytest.mark.parametrize("change", [{"use_swiglu_ffn": True}, {"hidden_act": "relu"}, {"qkv_bias": False}, {}])
def test_dinov2_variants_match_transformers(tmp_path, change):
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.Dinov2Config(**sizes, initializer_range=0.3, layerscale_value=0.5, **change)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    spec = ImageSpec(encoder=str(tmp_path), size=32)
    assert (
        compute_distances(compute_features(XRAYS, spec, FLOAT32), compute_features(XRAYS, spec, REFERENCE)).max() < 2e-5
    )


def test_encode_notes_matches_transformers_when_tokenizer_files_disagree(tiny_encoders, tmp_path):
    directory = shutil.copytree(tiny_encoders["text_encoder"], tmp_path / "encoder")
    settings = json.loads((directory / "tokenizer_config.json").read_text())
    (directory / "tokenizer_config.json").write_text(json.dumps(settings | {"do_lower_case": False}))
    spec, notes = TextSpec(encoder=str(directory)), ["Mild PAIN"]
    np.testing.assert_allclose(
        compute_features(notes, spec, FLOAT32), compute_features(notes, spec, REFERENCE), atol=1e-6
    )


def test_encode_names_corrupt_weights_and_a_corrupt_image(tiny_encoders, tmp_path):
    directory = shutil.copytree(tiny_encoders["text_encoder"], tmp_path / "encoder")
    (directory / "model.safetensors").write_bytes((directory / "model.safetensors").read_bytes()[:-99])
    with pytest.raises(EncoderError, match="cannot be loaded"):
        compute_features(["pain"], TextSpec(encoder=str(directory)), FLOAT32)
    (tmp_path / "truncated.png").write_bytes(b"\x89PNG")
    with pytest.raises(DataError, match=r"truncated\.png cannot be read"):
        compute_features([*XRAYS, tmp_path / "truncated.png"], ImageSpec(size=28), FLOAT32)


def test_default_encoders_do_not_import_transformers():
    program = (
        "import sys, wardround; from wardround.encoders.pretrained import encode_probes; "
        "encode_probes(wardround.Study(labels=('a', 'b'), image={'size': 70}, text={})); "
        "print('transformers' in sys.modules)"
    )
    environment = os.environ | {"WARDROUND_DEVICE": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "False\n"
