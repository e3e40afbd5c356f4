import os
import stat
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.encoders.families import VISION, WIDTHS
from wardround import Study
from wardround.data.values import to_object_array
from wardround.encoders.pooling_config import IMAGE_POOLING, PoolingConfig
from wardround.encoders.pretrained import build_standalone_encoder, check_probes, encode_probes
from wardround.encoders.registry import build_encoder
from wardround.errors import EncoderError
from wardround.study import DEFAULT_IMAGE_ENCODER, DEFAULT_TEXT_ENCODER, ImageSpec, TextSpec

LAST_LAYER_MEAN = PoolingConfig(depths=(1.0,), pools=("all",), unit=False)


@pytest.fixture(autouse=True)
def use_empty_float32_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WARDROUND_PRECISION", "float32")


@pytest.fixture
def image_paths(clinics):
    return to_object_array(sorted(clinics.parent.rglob("*.png")))


@pytest.mark.network
def test_encode_images_matches_transformers(image_paths):
    actual = build_standalone_encoder(ImageSpec(size=112)).encode(image_paths[:3], IMAGE_POOLING)

    pixels = np.stack([Image.open(path).resize((112, 112), Image.Resampling.BICUBIC) for path in image_paths[:3]]) / 255
    inputs = torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(0, 3, 1, 2).float()
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(DEFAULT_IMAGE_ENCODER)(inputs, output_hidden_states=True)
    layers = [output.hidden_states[round(12 * depth)] for depth in IMAGE_POOLING.depths]
    blocks = [block for layer in layers for block in (layer[:, 0], layer[:, 1:].mean(1))]
    expected = torch.cat([block / block.norm(dim=1, keepdim=True) for block in blocks], 1)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.network
def test_encode_notes_matches_unbatched_transformers():
    notes = ["Dry cough for a week, with fever. " * 9, "", "Afebrile.", "Pas de douleur thoracique.", "Afebrile."]
    actual = build_standalone_encoder(TextSpec()).encode(to_object_array(notes), LAST_LAYER_MEAN)
    model = transformers.AutoModel.from_pretrained(DEFAULT_TEXT_ENCODER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_TEXT_ENCODER)
    for note, vector in zip(notes, actual, strict=True):
        with torch.no_grad():
            expected = model(**tokenizer(note, return_tensors="pt")).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(vector, expected if note else 0, atol=1e-5)


@pytest.mark.network
def test_get_basis_path_finds_the_shipped_basis():
    path = build_standalone_encoder(ImageSpec()).get_basis_path()
    assert path.name == "066e9c78186106ed.safetensors"
    assert path.is_file()


def test_serialize_keeps_the_stored_keys():
    expected = {"depths": (0.25, 0.5, 0.75, 1.0), "pools": ("first", "mean"), "unit": True, "max_tokens": None}
    assert IMAGE_POOLING.serialize() == expected


def test_encode_truncates_a_long_note_only_with_max_tokens(tiny_encoders):
    notes = to_object_array(["mild pain " * 400 + word for word in ("sky", "rose")])
    encoder = build_standalone_encoder(TextSpec(encoder=tiny_encoders["text_encoder"]))
    full, truncated = (encoder.encode(notes, replace(LAST_LAYER_MEAN, max_tokens=limit)) for limit in (None, 64))
    assert np.abs(full[0] - full[1]).max() > 1e-4
    np.testing.assert_allclose(truncated[0], truncated[1], atol=1e-6)


@pytest.mark.parametrize(
    ("config", "width"),
    [
        (transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 12, 16], depths=[1] * 4), 2 * 40),
        (transformers.CLIPConfig(vision_config=VISION, text_config=WIDTHS), 8 * 16),
        (transformers.SiglipVisionConfig(**VISION), 8 * 16),
        (transformers.ViTMAEConfig(**VISION), 8 * 16),
        (transformers.SwinConfig(image_size=32, embed_dim=4, depths=[1, 1], num_heads=[1, 1], window_size=2), 8 * 8),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_encode_is_deterministic_for_other_architectures(image_paths, tmp_path, monkeypatch, config, width):
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "encoder")
    encoder = build_standalone_encoder(ImageSpec(encoder=str(tmp_path / "encoder"), size=48))
    expected = encoder.encode(image_paths[:2], IMAGE_POOLING)
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "empty"))
    assert expected.shape == (2, width)
    assert not np.allclose(expected[0], expected[1])
    np.testing.assert_allclose(encoder.encode(image_paths[:2], IMAGE_POOLING), expected, atol=1e-6)


def test_encode_probe_rejects_another_modality_and_pickled_weights(tiny_encoders, tmp_path):
    with pytest.raises(EncoderError, match="does not take images"):
        build_standalone_encoder(ImageSpec(encoder=tiny_encoders["text_encoder"])).encode_probe()
    for name in ("config.json", "pytorch_model.bin"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(EncoderError, match="pickled weights"):
        build_standalone_encoder(ImageSpec(encoder=str(tmp_path))).encode_probe()


def test_encode_resumes_from_the_cache_after_an_interrupt(image_paths, tiny_encoders, tmp_path, monkeypatch):
    encoder = build_standalone_encoder(ImageSpec(encoder=tiny_encoders["image_encoder"], size=128))
    paths, run_model, encoded_indices = image_paths[:100], encoder.run_model, []
    encoder.encode_probe()

    def run_until_interrupt(values, pooling, device_config):
        for batch_index, (indices, vectors) in enumerate(run_model(values, pooling, device_config)):
            if batch_index == 2 and len(values) == 100:
                raise KeyboardInterrupt
            encoded_indices.extend(indices)
            yield indices, vectors

    monkeypatch.setattr(encoder, "run_model", run_until_interrupt)
    with pytest.raises(KeyboardInterrupt):
        encoder.encode(paths, IMAGE_POOLING)
    assert 0 < len(encoded_indices) < 100
    expected = encoder.encode(paths, IMAGE_POOLING)
    np.testing.assert_array_equal(encoder.encode(paths[::-1], IMAGE_POOLING), expected[::-1])
    assert len(encoded_indices) == 100
    for path in [tmp_path / "cache", *(tmp_path / "cache").glob("features/*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_fill_cache_leaves_nothing_to_compute(image_paths, tiny_encoders, monkeypatch):
    encoder = build_standalone_encoder(ImageSpec(encoder=tiny_encoders["image_encoder"], size=32))
    encoder.encode_probe()
    encoder.fill_cache(image_paths[:3], IMAGE_POOLING)
    monkeypatch.setattr(encoder, "run_model", lambda *_: pytest.fail("cache miss"))
    assert encoder.encode(image_paths[:3], IMAGE_POOLING).any(axis=1).all()


def test_encode_caches_by_content_and_size_not_by_file_name(image_paths, tiny_encoders, tmp_path):
    path, features = tmp_path / "scan.png", set()
    for index, size in ((0, 32), (1, 32), (1, 48)):
        path.write_bytes(image_paths[index].read_bytes())
        encoder = build_standalone_encoder(ImageSpec(encoder=tiny_encoders["image_encoder"], size=size))
        features.add(encoder.encode(to_object_array([path]), IMAGE_POOLING).tobytes())
    assert len(features) == 3


@pytest.mark.network
def test_check_probes_accepts_bfloat16_and_rejects_another_resampler(monkeypatch):
    study = Study(labels=("a", "b"), image={"size": 112}, text={})
    encoder = build_standalone_encoder(study.image)
    with monkeypatch.context() as patch:
        patch.setenv("WARDROUND_PRECISION", "bfloat16")
        probes = encode_probes(study)
    assert not np.array_equal(probes["image"], encoder.encode_probe())
    check_probes(probes, study, "The update")

    resized = np.asarray(Image.fromarray(encoder.create_probe()).resize((112, 112), Image.Resampling.BILINEAR))
    [probes["image"]] = encoder.encode_uncached([resized], IMAGE_POOLING)
    with pytest.raises(EncoderError, match="image encoder gives other features"):
        check_probes(probes, study, "The update")


@pytest.mark.slow
def test_simulate_with_cached_features_does_not_import_torch(tiny_encoders, clinics):
    options = {"text": "note", "compare": False, **tiny_encoders}
    program = (
        f"import sys, wardround; wardround.simulate({str(clinics)!r}, **{options!r}); print('torch' in sys.modules)"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", program], env=os.environ, text=True) for _ in range(2)]
    assert outputs == ["True\n", "False\n"]


@pytest.mark.parametrize("kind", ["image", "text"])
def test_encode_at_private_runs_each_record_alone_and_ignores_batched_features(
    tiny_encoders, image_paths, monkeypatch, kind
):
    values = image_paths[:6] if kind == "image" else to_object_array("sky " * count for count in range(1, 7))
    section = {"encoder": tiny_encoders[f"{kind}_encoder"]} | ({"size": 32} if kind == "image" else {})
    monkeypatch.setattr("wardround.encoders.text_inference.load_optimized_model", lambda *_: None)
    batch_sizes = {}
    for level in ("masked", "private", "open"):
        encoder = build_encoder(Study(labels=("a", "b"), privacy={"level": level}, **{kind: section}), kind)
        encoder.encode_probe()
        sizes = batch_sizes[level] = []

        def record_batches(*arguments, run_model=encoder.run_model, sizes=sizes):
            for indices, vectors in run_model(*arguments):
                sizes.append(len(indices))
                yield indices, vectors

        monkeypatch.setattr(encoder, "run_model", record_batches)
        encoder.encode(values, None)
    assert batch_sizes == {"masked": [6], "private": [1] * 6, "open": []}
