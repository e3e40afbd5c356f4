import numpy as np
import pytest

from wardround.data import medmnist
from wardround.data.reader import read_records
from wardround.errors import DataError


@pytest.fixture
def write_archive(tmp_path):
    def write_archive(**overrides):
        arrays = {}
        for split, number in (("test", 2), ("val", 1), ("train", 0)):
            arrays[f"{split}_images"] = np.full((2, 8, 8), number, np.uint8)
            arrays[f"{split}_labels"] = np.array([[number], [10]])
        np.savez(tmp_path / "a.npz", **arrays | overrides)
        return tmp_path / "a.npz"

    return write_archive


def test_read_medmnist_orders_splits_and_holds_out_test(write_archive):
    records = read_records(write_archive())
    assert [image[0, 0] for image in records.images] == [0, 0, 1, 1, 2, 2]
    assert records.labels.tolist() == ["0", "10", "1", "10", "2", "10"]
    assert records.held_out.tolist() == [False] * 4 + [True] * 2
    assert records.take(records.held_out).images[0].shape == (8, 8)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train_labels": np.full((2, 14), 2)}, "a 0 or 1"),
        ({"train_labels": np.zeros(3)}, "one label for each"),
        ({"train_labels": np.array([0.5, np.nan])}, "whole class numbers"),
        ({"train_labels": np.array([{}, {}])}, "plain arrays"),
        ({"train_images": np.zeros((2, 8, 8, 8), np.uint8)}, "volumes"),
        ({"train_images": np.zeros((2, 8, 8))}, "uint8"),
    ],
)
def test_read_medmnist_rejects_invalid_arrays(write_archive, overrides, message):
    with pytest.raises(DataError, match=message):
        read_records(write_archive(**overrides))


def test_read_medmnist_rejects_a_truncated_or_oversized_archive(write_archive, monkeypatch):
    path = write_archive()
    monkeypatch.setattr(medmnist, "MAX_ARCHIVE_BYTES", 100)
    with pytest.raises(DataError, match="the limit"):
        read_records(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(DataError, match="cannot be read"):
        read_records(path)


def test_read_medmnist_labels_an_image_without_findings_as_none(tmp_path):
    np.savez(tmp_path / "a.npz", train_images=np.zeros((2, 4, 4), np.uint8), train_labels=[[0, 0], [1, 1]])
    assert read_records(tmp_path / "a.npz").labels.tolist() == ["none", "0|1"]
