"""Models saved by 0.1.0 load completely and predict as they did."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import wardround
from tests.released_formats.support import FIXTURE_DIRECTORY, assert_predictions_match, extract_archive, read_json

pytestmark = pytest.mark.usefixtures("fixture_copy")

MODELS = [
    path.removesuffix("/model.safetensors")
    for path in read_json(FIXTURE_DIRECTORY / "expected-inspections.json")
    if path.endswith("/model.safetensors")
]
NEURAL_MODELS = [path for path in MODELS if path.startswith("neural-models/")]
DEFAULT_ENCODER_MODEL = "studies/default-encoder/model"
LINEAR_MODELS = [path for path in MODELS if path not in (*NEURAL_MODELS, DEFAULT_ENCODER_MODEL)]


@pytest.fixture(scope="module")
def neural_model_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("neural")
    extract_archive(FIXTURE_DIRECTORY / "neural-models.tar.xz", directory)
    return directory


@pytest.mark.parametrize("path", LINEAR_MODELS)
def test_linear_model_reproduces_predictions_and_keeps_tensors_when_saved(path):
    assert_predictions_match(path, f"{path}/predictions.csv")

    wardround.Model.load(path).save("saved-again")
    actual = load_file("saved-again/model.safetensors")
    for name, expected in load_file(f"{path}/model.safetensors").items():
        np.testing.assert_array_equal(actual[name], expected, err_msg=name)
    assert_predictions_match("saved-again", f"{path}/predictions.csv")


@pytest.mark.parametrize("path", NEURAL_MODELS)
def test_neural_model_reproduces_predictions(neural_model_root, path):
    assert_predictions_match(neural_model_root / path, neural_model_root / path / "predictions.csv")


def test_default_encoder_model_reproduces_predictions(monkeypatch):
    monkeypatch.delenv("WARDROUND_ENCODERS")
    assert_predictions_match(DEFAULT_ENCODER_MODEL, f"{DEFAULT_ENCODER_MODEL}/predictions.csv", tolerance=2e-3)


def test_model_accepts_encoder_directories_instead_of_bundle(monkeypatch):
    monkeypatch.delenv("WARDROUND_ENCODERS")
    image_encoder, text_encoder = (str(next(Path("encoders").glob(pattern))) for pattern in ("vit-*", "bert-*"))
    model = wardround.Model.load("studies/private/model", image_encoder=image_encoder, text_encoder=text_encoder)
    assert_predictions_match(model, "studies/private/model/predictions.csv")
