"""The GPU pipeline. All of it but pinned memory and streams also runs on a CPU."""

import threading
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from wardround.data.images import load_image
from wardround.encoders import image_inference
from wardround.encoders.device import get_device_config
from wardround.errors import DataError


@pytest.fixture(params=["threads", "processes"])
def encode_files(request, monkeypatch):
    """Run the pipeline with an encoder that returns each image's first pixel."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(image_inference, "IMAGES_PER_TASK", 2)
    monkeypatch.setattr(image_inference, "DECODED_IMAGES", None)
    if request.param == "processes":
        monkeypatch.setattr(image_inference, "MIN_IMAGES_FOR_PROCESSES", 1)
    children, threads = set(psutil.Process().children()), set(threading.enumerate())

    def encode(pixels: torch.Tensor):
        return pixels[:, 0, 0].cpu().numpy()

    yield partial(
        image_inference.iter_gpu_features,
        encode,
        partial(load_image, size=8),
        batch_size=4,
        device_config=get_device_config(),
    )
    assert set(psutil.Process().children()) <= children
    assert set(threading.enumerate()) <= threads


@pytest.fixture
def paths(tmp_path):
    for value in range(61):
        Image.new("RGB", (10, 10), (value, 0, 200)).save(tmp_path / f"{value:02}.png")
    return sorted(tmp_path.glob("*.png"))


def test_iter_gpu_features_preserves_order(encode_files, paths):
    batches = list(encode_files(paths))
    assert [len(batch) for batch in batches] == [4] * 15 + [1]
    assert np.concatenate(batches).tolist() == [[value, 0, 200] for value in range(61)]


def test_iter_gpu_features_names_a_corrupt_file(encode_files, paths):
    paths[9].write_bytes(b"\x89PNG")
    with pytest.raises(DataError, match=r"09\.png cannot be read"):
        list(encode_files(paths))


def test_iter_gpu_features_stops_all_workers_on_close(encode_files, paths):
    batches = encode_files(paths)
    assert next(batches)[:, 0].tolist() == [0, 1, 2, 3]
    batches.close()
