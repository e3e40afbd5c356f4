import pytest

from wardround.data.options import Purpose
from wardround.data.reader import read_records
from wardround.errors import DataError


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("ill/images/1.png", "ill/masks/1.png"),
        ("train/ill/images/1.png", "train/ill/Lung Masks/m1.png"),
        ("ill/1.png", "ill/ground_truth/1.png"),
        ("ill/img/1.png", "ill/labels/1.png"),
        ("ill/1.png", "masks/ill/1.png"),
        ("ill/benign (1).png", "ill/benign (1)_mask_1.png"),
        ("ill/ISIC_1.jpg", "ill/ISIC_1_segmentation.png"),
        ("ill/left.png", "ill/left_lung_mask.png"),
        ("ill/left.png", "ill/mask_left.png"),
        ("ill/1.png", "ill/1-GT.png"),
        ("ill/1_image.png", "ill/1_mask.png"),
    ],
)
@pytest.mark.parametrize("purpose", [Purpose.TRAINING, Purpose.PREDICTION])
def test_read_directory_skips_and_logs_masks(write_images, tmp_path, capsys, image, mask, purpose):
    write_images(image, mask)
    assert read_records(tmp_path, purpose=purpose).images.tolist() == [tmp_path / image]
    assert mask in capsys.readouterr().err


def test_read_directory_keeps_images_with_similar_names(write_images, tmp_path):
    names = ["mask/1.png", "no_mask/1.png", "seg/1.png", "ill/oxygen_mask.png", "ill/7_lesion.png", "ill/seg/2.png"]
    write_images(*names, "ill/without_mask/3.png", "ill/Damascus/4.png")
    assert len(read_records(tmp_path)) == 8


def test_read_directory_rejects_a_directory_of_only_masks(write_images, tmp_path):
    write_images("ill/masks/1.png", "well/masks/1.png")
    with pytest.raises(DataError, match="only files named as segmentation masks: 'ill/masks/1"):
        read_records(tmp_path)


def test_read_directory_for_release_rejects_a_mask_that_depends_on_another_file(write_images, tmp_path):
    write_images("ill/0_lesion.png", "ill/1.png", "ill/1_mask.png")
    assert [path.stem for path in read_records(tmp_path, purpose=Purpose.RELEASE).images] == ["0_lesion", "1"]
    write_images("ill/0.png")
    assert [path.stem for path in read_records(tmp_path).images] == ["0", "1"]
    with pytest.raises(DataError, match=r"'ill/0_lesion\.png'"):
        read_records(tmp_path, purpose=Purpose.RELEASE)
