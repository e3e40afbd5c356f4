"""Read records from one directory per class, a flat directory of images, or one image file."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path, PurePath
from typing import Literal

import numpy as np

from wardround.data.images import is_image
from wardround.data.records import Records
from wardround.data.table_io import TABLE_SUFFIXES
from wardround.data.values import (
    IS_TEST_BY_SPLIT,
    create_placeholder_id,
    normalize_text,
    to_object_array,
    unify_spellings,
)
from wardround.errors import DataError, format_list
from wardround.log import get_logger
from wardround.study import Columns, normalize_label

logger = get_logger(__name__)

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "dicomdir", "@eadir"}

_MASK_WORDS = r"masks?|segmentations?|ground[ _-]?truths?"
# These also name classes and anatomy, so they mark a mask only if an image with the same stem exists.
_AMBIGUOUS_WORDS = r"segs?|gt|labels?|annotations?|anno|lesions?|rois?|outlines?|contours?|superpixels"
_WORDS = f"{_MASK_WORDS}|{_AMBIGUOUS_WORDS}"

_MASK_DIRECTORY = re.compile(rf"(?!(no|non|with|without)[ _-])(.*[ _.-])?({_MASK_WORDS})([ _.-].*)?")
_AMBIGUOUS_DIRECTORY = re.compile(rf"(.*[ _.-])?({_AMBIGUOUS_WORDS})")
# "mask" may be a class, as opposed to "no_mask"; these may not.
_TOP_LEVEL_MASK_DIRECTORY = re.compile(
    r"(?!(no|non|with|without)[ _-])(.*[ _.-])?(masks|segmentations?|ground[ _-]?truth)"
)
_NUMBERED_MASK_STEM = re.compile(rf".*[\d)][ _.-]?({_MASK_WORDS})([ _.-]?\d+)?")
_AFFIXED_STEMS = (
    re.compile(rf"(?P<stem>.+?)([ _.-][a-z]+)??[ _.-]({_MASK_WORDS})([ _.-]?\d+)?"),
    re.compile(rf"(?P<stem>.+)[ _.-]({_WORDS})([ _.-]?\d+)?"),
    re.compile(rf"({_WORDS})[ _.-](?P<stem>.+)"),
)

# "path": the file's own path suffices. "sibling": it is a mask only because an image with the same stem exists.
type MaskEvidence = Literal["path", "sibling"]


def read_directory(path: Path, *, labels: bool, is_release: bool = False) -> Records:
    """Read one record per image, sorted by path, without segmentation masks.

    Args:
        path: A directory or, without `labels`, an image file.
        labels: Whether to read labels and splits from the directory names. Otherwise any layout is accepted.
        is_release: Whether to reject a file that is a mask only on the evidence of another file.
    """
    root = path.resolve() if path.is_dir() else path.parent.resolve()
    files = list(iter_visible_files(root)) if path.is_dir() else [root / path.name]
    images: list[Path] = []
    other_files: list[Path] = []
    for file in files:
        (images if is_image(file) else other_files).append(file)
    if not images:
        raise DataError(f"{path} contains no images. Give a table, a directory per class or a MedMNIST .npz file.")
    if path.is_dir():
        images = _exclude_masks(images, root, is_release=is_release)
    relative_paths = [image.parts[len(root.parts) :] for image in images]
    table_names = [file.name for file in other_files if file.parent == root and file.suffix.lower() in TABLE_SUFFIXES]
    label_cells, held_out = _parse_layout(relative_paths, table_names, path) if labels else (None, None)
    if other_files:
        examples = format_list((file.relative_to(root) for file in other_files), 3)
        logger.warning(f"{path}: skipped files that are not images: {examples}.")
    return Records(
        source=str(path),
        columns=Columns(),
        rows=np.arange(1, len(images) + 1),
        patients=to_object_array(create_placeholder_id("/".join(parts)) for parts in relative_paths),
        notes=to_object_array([""] * len(images)),
        images=to_object_array(images),
        labels=label_cells,
        held_out=held_out,
    )


def iter_visible_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files under `directory`, sorted, except hidden and system files. Link cycles are skipped."""
    if (resolved := directory.resolve()) in ancestors:
        return
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
            continue
        if entry.is_dir():
            yield from iter_visible_files(directory / entry.name, ancestors | {resolved})
        else:
            yield directory / entry.name


def _exclude_masks(images: list[Path], root: Path, *, is_release: bool) -> list[Path]:
    """Return `images` without segmentation masks, and log their names."""
    paths = [image.parts[len(root.parts) :] for image in images]
    has_splits = any(normalize_label(path[0]) in IS_TEST_BY_SPLIT for path in paths if len(path) > 1)
    evidence = find_masks(paths, class_depth=int(has_splits))
    if is_release and "sibling" in evidence:
        names = ("/".join(path) for path, reason in zip(paths, evidence, strict=True) if reason == "sibling")
        raise DataError(
            f"{root} has files that may be segmentation masks of other files: {format_list(names, 3)}. In a private "
            "study, one file may not exclude another. Move the masks out of the directory, or list the images in a "
            "table."
        )
    masks = ["/".join(path) for path in compress(paths, evidence)]
    remedy = "To use such files as images, list them in a table."
    if len(masks) == len(images):
        raise DataError(f"{root} contains only files named as segmentation masks: {format_list(masks, 3)}. {remedy}")
    if masks:
        logger.warning(
            f"{root}: skipped {len(masks):,} files named as segmentation masks: {format_list(masks, 3)}. {remedy}"
        )
    return [image for image, excluded in zip(images, evidence, strict=True) if not excluded]


def _parse_layout(
    relative_paths: list[tuple[str, ...]], table_names: list[str], path: Path
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return (images,) labels and, if there are train, val or test directories, the (images,) test mask."""
    top_names = {normalize_label(parts[0]) for parts in relative_paths if len(parts) > 1}
    depth = 1 if top_names & IS_TEST_BY_SPLIT.keys() else 0
    remedy = (
        f"Give the table ({format_list(table_names)}) instead of the directory"
        if table_names
        else "Create one directory per class"
    )
    if depth and top_names - IS_TEST_BY_SPLIT.keys():
        raise DataError(
            f"{path} has {format_list(sorted(top_names - IS_TEST_BY_SPLIT.keys()))} beside its train, val or test "
            "directories. Move each class directory inside one of those."
        )
    if unclassified := ["/".join(parts) for parts in relative_paths if len(parts) < depth + 2]:
        raise DataError(f"{path} has images outside any class directory: {format_list(unclassified, 3)}. {remedy}.")
    if any(normalize_label(parts[depth]) == "images" for parts in relative_paths):
        raise DataError(f"{path} has a directory named 'images' instead of a class directory. {remedy}.")
    held_out = np.array([IS_TEST_BY_SPLIT[normalize_label(parts[0])] for parts in relative_paths]) if depth else None
    return unify_spellings([normalize_text(parts[depth]) for parts in relative_paths]), held_out


def find_masks(paths: Sequence[tuple[str, ...]], class_depth: int) -> list[MaskEvidence | None]:
    """Return the evidence that each image file is a segmentation mask, or None if it is not one.

    Args:
        paths: The components of each file's path, relative to the data directory.
        class_depth: The index of the component that names the class.
    """
    files = [(tuple(name.casefold() for name in path[:-1]), PurePath(path[-1]).stem.casefold()) for path in paths]
    image_keys = {
        (directories[: class_depth + 1], stem)
        for directories, stem in files
        if not any(map(_AMBIGUOUS_DIRECTORY.fullmatch, directories[class_depth + 1 :]))
    }

    def find_evidence(directories: tuple[str, ...], stem: str) -> MaskEvidence | None:
        class_path, subdirectories = directories[: class_depth + 1], directories[class_depth + 1 :]
        image_stems = [match["stem"] for pattern in _AFFIXED_STEMS if (match := pattern.fullmatch(stem))]
        if any(map(_AMBIGUOUS_DIRECTORY.fullmatch, subdirectories)):
            image_stems.append(stem)
        if (
            any(map(_TOP_LEVEL_MASK_DIRECTORY.fullmatch, class_path))
            or any(map(_MASK_DIRECTORY.fullmatch, subdirectories))
            or _NUMBERED_MASK_STEM.fullmatch(stem)
        ):
            return "path"
        return "sibling" if any((class_path, image_stem) in image_keys for image_stem in image_stems) else None

    return [find_evidence(directories, stem) for directories, stem in files]
