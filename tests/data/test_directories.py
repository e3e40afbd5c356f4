import pytest

from wardround.data.options import DataOptions, Purpose
from wardround.data.reader import read_records
from wardround.errors import ConfigurationError, DataError
from wardround.study import Columns


def test_read_directory_reads_one_directory_per_class(write_images, tmp_path, capsys):
    write_images("ill/1.png", "ill/visit/2.JPG", "well/1.png", "well/._1.png", ".cache/3.png", "well/Thumbs.db")
    (tmp_path / "well/IM7").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "well/readme.txt").touch()
    (tmp_path / "well/loop").symlink_to(tmp_path)
    records = read_records(tmp_path)
    assert [path.name for path in records.images] == ["1.png", "2.JPG", "1.png", "IM7"]
    assert (records.labels.tolist(), records.held_out) == (["ill", "ill", "well", "well"], None)
    assert len(set(records.patients)) == 4
    assert "readme.txt" in capsys.readouterr().err


def test_read_directory_reads_split_directories(write_images, tmp_path):
    write_images("Test/ILL/1.png", "train/ill/1.png", "val/ill/1.png")
    records = read_records(tmp_path)
    assert (records.labels.tolist(), records.held_out.tolist()) == (["ill"] * 3, [True, False, False])


def test_read_directory_accepts_a_flat_directory_or_a_file_for_prediction(write_images, tmp_path):
    write_images("b.png", "a.png")
    assert read_records(tmp_path, purpose=Purpose.PREDICTION).images.tolist() == [
        tmp_path / "a.png",
        tmp_path / "b.png",
    ]
    assert read_records(tmp_path / "b.png", purpose=Purpose.PREDICTION).images.tolist() == [tmp_path / "b.png"]


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ([], {}, "no images"),
        (["a.png", "ill/b.png"], {}, "outside any class directory: 'a.png'"),
        (["train/a.png"], {}, "outside any class directory"),
        (["train/ill/a.png", "well/b.png"], {}, "'well' beside"),
        (["images/a.png", "records.csv"], {}, r"Give the table \('records.csv'\)"),
        (["ill/a.png"], {"images": "ignored", "notes": "search"}, "notes are needed"),
    ],
)
def test_read_directory_rejects_ambiguous_layouts(write_images, tmp_path, files, arguments, message):
    write_images(*files)
    with pytest.raises(DataError, match=message):
        read_records(tmp_path, **arguments)


def test_read_directory_rejects_column_options(write_images, tmp_path):
    write_images("ill/a.png")
    with pytest.raises(ConfigurationError, match="--patient"):
        read_records(tmp_path, DataOptions(Columns(patient="id")))
