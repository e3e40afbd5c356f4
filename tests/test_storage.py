import pytest

from wardround.storage import write_atomically, write_directory_atomically


def test_atomic_write_keeps_the_old_file_on_failure(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), write_directory_atomically(tmp_path / "directory") as temporary_path:
        (temporary_path / "part").write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_write_directory_atomically_keeps_other_files(tmp_path):
    for text in ("first", "second"):
        with write_directory_atomically(tmp_path / "out") as temporary_path:
            (temporary_path / "model").mkdir()
            (temporary_path / "model" / "weights").write_text(text)
        if text == "first":
            (tmp_path / "out" / "mine").write_text("mine")
            (tmp_path / "out" / "model" / "also mine").write_text("mine")
    actual = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert actual == {"weights": "second", "mine": "mine", "also mine": "mine"}
