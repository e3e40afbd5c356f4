import numpy as np
import pytest

from wardround import FileFormatError
from wardround.serialization import FORMAT_VERSIONS, MAX_BYTES, TensorFile


def test_tensor_file_round_trips_strided_scalar_and_empty_tensors(tmp_path):
    tensors = {"strided": np.arange(12.0).reshape(3, 4).T, "scalar": np.array(7, np.uint64), "empty": np.zeros((0, 2))}
    original = TensorFile("state", {"name": "é"}, tensors)
    original.write(tmp_path / "file")
    loaded = TensorFile.read(tmp_path / "file", "state")
    assert loaded.header == {"name": "é"}
    assert original.compute_size() == (tmp_path / "file").stat().st_size
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(loaded.tensors[name], tensor, strict=True)


def test_read_rejects_a_newer_format_version(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(FORMAT_VERSIONS, "model", FORMAT_VERSIONS["model"] + 1)
        TensorFile("model", {}, {}).write(tmp_path / "file")
    with pytest.raises(FileFormatError, match="newer wardround"):
        TensorFile.read(tmp_path / "file")


def test_from_bytes_matches_the_file_and_rejects_invalid_content(tmp_path):
    original = TensorFile("update", {"site": "é"}, {"sum": np.arange(6.0).reshape(2, 3).T, "none": np.zeros((0, 2))})
    original.with_signature("signature").write(tmp_path / "file")
    data = original.with_signature("signature").to_bytes()
    assert data == (tmp_path / "file").read_bytes()
    loaded = TensorFile.from_bytes(data, "update")
    assert (loaded.header, loaded.signature) == ({"site": "é"}, "signature")
    np.testing.assert_array_equal(loaded.tensors["sum"], [[0, 3], [1, 4], [2, 5]])
    invalid_contents = {
        "truncated": data[:-1],
        "checksum fails": data[:-1] + b"\1",
        "is not a wardround": b"",
        "not the": data,
    }
    for message, content in invalid_contents.items():
        with pytest.raises(FileFormatError, match=f"^Ash's reply .*{message}"):
            TensorFile.from_bytes(content, "state", "Ash's reply")


def test_read_and_write_reject_a_file_over_the_size_limit(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(FileFormatError, match="the limit is 8 GiB"):
        TensorFile.read(tmp_path / "sparse")
    with pytest.raises(FileFormatError, match="the limit is 8 GiB"):
        TensorFile("update", {}, {"sum": np.broadcast_to(np.uint8(0), MAX_BYTES + 1)}).write(tmp_path / "file")
    assert not (tmp_path / "file").exists()
