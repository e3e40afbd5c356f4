import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import transformers as tf
from safetensors.torch import load_file, save_file

import wardround
from tests.encoders import families
from wardround import Study
from wardround.encoders import preprocessing
from wardround.encoders.pretrained import build_standalone_encoder
from wardround.encoders.weights import compute_weights_digest
from wardround.errors import EncoderError
from wardround.study import DEFAULT_IMAGE_ENCODER, ImageSpec, TextSpec


@pytest.fixture
def init_study(clinics, tmp_path):
    def run_init(**options):
        options |= {"text": "note"} if "text_encoder" in options else {}
        options = {name: str(value) if name.endswith("encoder") else value for name, value in options.items()}
        wardround.init(clinics, tmp_path / "study.toml", yes=True, overwrite=True, **options)
        return Study.load(tmp_path / "study.toml")

    return run_init


def rewrite_weights(directory, transform):
    path = directory / "model.safetensors"
    save_file(transform(load_file(path)), path, metadata={"format": "pt"})


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("modality", ["image", "text"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda tensors: {f"backbone.{name}": tensor for name, tensor in tensors.items()},
        lambda tensors: {name: tensor for name, tensor in tensors.items() if ".1." not in name},
        lambda tensors: {name: tensor[:-1].clone() if ".1." in name else tensor for name, tensor in tensors.items()},
    ],
    ids=["prefix", "missing layer", "wrong shape"],
)
def test_init_rejects_weights_that_do_not_load(init_study, tiny_encoders, tmp_path, modality, transform):
    directory = shutil.copytree(tiny_encoders[f"{modality}_encoder"], tmp_path / "encoder")
    rewrite_weights(directory, transform)
    with pytest.raises(EncoderError, match=r"would have random weights: \d+ of its \d+ tensors"):
        init_study(**{f"{modality}_encoder": directory})
    assert not (tmp_path / "study.toml").exists()


def test_init_rejects_non_finite_weights(init_study, tiny_encoders, tmp_path):
    directory = shutil.copytree(tiny_encoders["image_encoder"], tmp_path / "encoder")
    rewrite_weights(directory, lambda tensors: {name: tensor * np.nan for name, tensor in tensors.items()})
    with pytest.raises(EncoderError, match="non-finite"):
        init_study(image_encoder=directory)


@pytest.mark.parametrize(
    ("model_type", "model_class"), [("roberta", "RobertaForMaskedLM"), ("t5", "T5EncoderModel")], ids=str
)
def test_init_accepts_a_checkpoint_without_a_pooler_or_decoder(init_study, tmp_path, model_type, model_class):
    model, _ = families.save_text_encoder(tmp_path / "encoder", model_type)
    getattr(tf, model_class)(model.config).save_pretrained(tmp_path / "encoder")
    assert build_standalone_encoder(init_study(text_encoder=tmp_path / "encoder").text).encode_probe().shape == (16,)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "gpt2", "t5"])
def test_init_rejects_an_encoder_without_a_vocabulary(init_study, tmp_path, model_type):
    directory = tmp_path / "encoder"
    families.build_model(model_type, families.TEXT_FAMILIES[model_type][0]).save_pretrained(directory)
    with pytest.raises(EncoderError, match="no tokenizer vocabulary"):
        init_study(text_encoder=directory)
    tf.AutoTokenizer.from_pretrained(directory).save_pretrained(directory)  # special tokens only
    with pytest.raises(EncoderError, match="no tokenizer vocabulary"):
        init_study(text_encoder=directory)


def test_init_rejects_another_models_tokenizer(init_study, tiny_encoders, tmp_path):
    families.save_text_encoder(tmp_path / "encoder", "bert")
    tf.AutoTokenizer.from_pretrained(tiny_encoders["text_encoder"]).save_pretrained(tmp_path / "encoder")
    with pytest.raises(EncoderError, match="88 tokens, but the model has only 57 embeddings"):
        init_study(text_encoder=tmp_path / "encoder")


def test_init_rejects_a_size_that_the_encoder_cannot_take(init_study, tmp_path):
    families.save_image_encoder(tmp_path / "encoder", "convnext")
    with pytest.raises(EncoderError, match="failed on colour images of 16 px"):
        init_study(image_encoder=tmp_path / "encoder", image_size=16)


@pytest.mark.skipif(find_spec("timm") is not None, reason="timm is installed")
def test_init_names_a_missing_library(init_study, tiny_encoders, tmp_path):
    directory = shutil.copytree(tiny_encoders["image_encoder"], tmp_path / "encoder")
    (directory / "config.json").write_text('{"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {}}')
    with pytest.raises(EncoderError, match=r"requires the timm library.*Install the missing library"):
        init_study(image_encoder=directory)


def test_init_takes_the_processors_size_and_pins_its_file(init_study, tmp_path):
    directory = tmp_path / "encoder"
    families.save_image_encoder(directory, "siglip")
    legacy_spec = ImageSpec(encoder=str(directory))
    legacy_digest = compute_weights_digest(legacy_spec)
    assert init_study(image_encoder=directory, image_size=64).image.size == 64
    config = tf.SiglipImageProcessor(size={"height": 48, "width": 48}).to_json_string()
    update_json(directory / "processor_config.json", image_processor=json.loads(config))
    spec = init_study(image_encoder=directory).image
    assert (spec.size, spec.feature_version) == (48, 2)

    update_json(directory / "processor_config.json", image_processor={"do_normalize": False})
    with pytest.raises(EncoderError, match="other weights"):
        compute_weights_digest(spec)
    assert compute_weights_digest(legacy_spec) == legacy_digest


def test_prepare_keeps_a_nested_processor(init_study, tmp_path, monkeypatch):
    families.save_image_encoder(tmp_path / "encoder", "siglip")
    study = init_study(image_encoder=tmp_path / "encoder")
    monkeypatch.setenv("WARDROUND_ENCODERS", str(wardround.prepare(tmp_path / "prepared", study)))
    shutil.rmtree(tmp_path / "encoder")
    assert compute_weights_digest(study.image) == study.image.weights


@pytest.mark.network
def test_default_encoders_pass_the_validation_that_init_skips():
    for spec in (ImageSpec(size=16, feature_version=2), TextSpec(feature_version=2)):
        assert build_standalone_encoder(spec).has_default_weights()
        assert build_standalone_encoder(spec)._run_validation() == "passed"
    spec = ImageSpec(feature_version=2)
    measured, assumed = preprocessing._measure_processor(spec), preprocessing.get_pixel_transform(spec)
    np.testing.assert_allclose([measured.mean, measured.std], [assumed.mean, assumed.std], atol=1e-6)
    assert (measured.channels, measured.size) == (assumed.channels, spec.size)


@pytest.mark.network
def test_init_with_the_default_encoders_records_the_commit_without_importing_torch(clinics, tmp_path):
    program = (
        f"import sys, wardround; wardround.init(*sys.argv[1:], text='note', image_encoder={DEFAULT_IMAGE_ENCODER!r}, "
        "yes=True); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, clinics, tmp_path / "study.toml"]
    assert subprocess.check_output(command, env=os.environ, text=True) == "False\n"
    spec = Study.load(tmp_path / "study.toml").image
    assert re.fullmatch(f"{DEFAULT_IMAGE_ENCODER}@[0-9a-f]{{40}}", spec.encoder)
    assert spec.size == 112
