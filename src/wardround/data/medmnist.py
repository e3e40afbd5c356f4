"""Read records from an archive in MedMNIST's layout."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from wardround.data.labels import join_labels
from wardround.data.records import Records
from wardround.data.table_io import get_unzipped_size
from wardround.data.values import IS_TEST_BY_SPLIT, create_content_ids, create_placeholder_id, to_object_array
from wardround.errors import DataError, format_list
from wardround.study import Columns

SPLIT_NAMES = ("train", "val", "test")
NO_FINDING = "none"
MAX_ARCHIVE_BYTES = 32 * 2**30  # uncompressed; 100,000 color images of 224 px take 14 GiB


def read_medmnist(path: Path, *, labels: bool) -> Records:
    """Read an .npz archive. Rows are in the order train, val, test, and only test is held out.

    Args:
        path: The archive.
        labels: Whether to read the split and the labels: "0", "1", ..., or "3|7" and `NO_FINDING` if multi-label.
    """
    arrays = _load_arrays(path)
    images = {
        split: _validate_images(arrays[f"{split}_images"], path) for split in SPLIT_NAMES if f"{split}_images" in arrays
    }
    image_count = sum(map(len, images.values()))
    if not image_count:
        raise DataError(f"{path} has no train_images, val_images or test_images. Give a MedMNIST .npz file.")
    label_cells = held_out = None
    if labels:
        label_cells = to_object_array(label for split in images for label in _parse_labels(arrays, split, path))
        held_out = np.concatenate([np.full(len(images[split]), IS_TEST_BY_SPLIT[split]) for split in images])
    pixels = to_object_array(image for split in images.values() for image in split)
    patients = to_object_array(map(create_placeholder_id, range(1, image_count + 1)))
    if (
        label_cells is not None and "test" not in images
    ):  # the hold-out hashes the ids, so they must not depend on order
        patients = create_content_ids(
            image.tobytes() + label.encode() for image, label in zip(pixels, label_cells, strict=True)
        )
    return Records(
        source=str(path),
        columns=Columns(),
        rows=np.arange(1, image_count + 1),
        patients=patients,
        notes=to_object_array([""] * image_count),
        images=pixels,
        labels=label_cells,
        held_out=held_out if "test" in images else None,
    )


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    expected_names = {f"{split}_{kind}" for split in SPLIT_NAMES for kind in ("images", "labels")}
    try:
        if (size := get_unzipped_size(path)) > MAX_ARCHIVE_BYTES:
            raise DataError(
                f"{path} unpacks to {size / 2**30:.0f} GiB; the limit is {MAX_ARCHIVE_BYTES // 2**30} GiB. "
                "Save its images as files, with a table."
            )
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files if name in expected_names}
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"{path} cannot be read as an archive of plain arrays ({error}). Download or export it again."
        ) from None


def _validate_images(images: np.ndarray, path: Path) -> np.ndarray:
    if images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)) or 0 in images.shape[1:]:
        raise DataError(
            f"{path} has images of shape {images.shape}; volumes are not supported. "
            "Give two-dimensional images as (count, height, width) or (count, height, width, 3)."
        )
    if images.dtype != np.uint8:
        raise DataError(f"{path} has {images.dtype} pixels. Save them as uint8, from 0 to 255, as MedMNIST does.")
    return images


def _parse_labels(arrays: dict[str, np.ndarray], split: str, path: Path) -> list[str]:
    labels, count = arrays.get(f"{split}_labels"), len(arrays[f"{split}_images"])
    if labels is None or labels.shape[:1] != (count,):
        raise DataError(f"{path} needs {split}_labels with one label for each of its {count} {split} images.")
    if labels.size != count:
        if labels.ndim != 2 or not np.isin(labels, (0, 1)).all():
            raise DataError(f"{path} has several values per image in {split}_labels. Give a 0 or 1 for each label.")
        return [join_labels([str(index) for index in np.flatnonzero(row)], NO_FINDING) for row in labels]
    values = labels.ravel().tolist()
    if invalid_values := {str(value) for value in values if not (isinstance(value, int | float) and value % 1 == 0)}:
        raise DataError(f"{path} has the labels {format_list(sorted(invalid_values))}. Give whole class numbers.")
    return [str(int(value)) for value in values]
