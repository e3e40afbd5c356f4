"""Each row's image is located independently of the other rows, or the table is rejected."""

import pytest

from wardround.data.image_paths import locate_images
from wardround.errors import DataError


def locate(names, directory, image_root=None):
    return locate_images(names, range(2, len(names) + 2), directory, image_root, [])


@pytest.mark.parametrize("prefix", ["chest-set", "Downloads/Chest-Set"])
def test_locate_images_accepts_paths_that_start_with_the_table_directory(write_images, tmp_path, prefix):
    write_images("downloads/chest-set/train/p0/view.png", "downloads/chest-set/train/p1/view.png")
    root = tmp_path / "downloads/chest-set"
    actual = locate([f"{prefix}/train/p0/view.png", "train/p1/view.png", "other/train/p1/view.png"], root)
    assert actual == [root / "train/p0/view.png", root / "train/p1/view.png", None]


def test_locate_images_rejects_a_mix_of_path_and_name_matches(write_images, tmp_path):
    write_images("part_1/a.png", "b.png")
    assert locate(["a.png"], tmp_path) == [tmp_path / "part_1/a.png"]
    with pytest.raises(DataError, match=r"Row 3 gives its image's path.*row 2 \('a.png'\) matches"):
        locate(["a.png", "b.png"], tmp_path)


def test_locate_images_searches_by_name_although_other_rows_share_a_name(write_images, tmp_path):
    write_images("part_1/a.png")
    actual = locate(["D:\\export\\a.png", "ann/x.png", "bob/x.png"], tmp_path, tmp_path)
    assert actual == [tmp_path / "part_1/a.png", None, None]
