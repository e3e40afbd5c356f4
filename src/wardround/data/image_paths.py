"""Resolve a table's image references to files."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from wardround.data.directories import iter_visible_files
from wardround.data.images import DICOM_SUFFIXES, IMAGE_SUFFIXES
from wardround.data.problems import Problem, reject_rows
from wardround.data.values import normalize_text
from wardround.errors import DataError, format_list
from wardround.log import get_logger

logger = get_logger(__name__)

# The depth of published collections' images below their table, as in NIH's images_001/images.
MAX_SEARCH_DEPTH = 2


def locate_images(
    references: Sequence[str],
    rows: Sequence[int],
    table_directory: Path,
    image_root: Path | None,
    problems: list[Problem],
    *,
    is_release: bool = False,
) -> list[Path | None]:
    """Find the file for each image reference, by path or else by file name.

    Args:
        references: Each row's path or id.
        rows: The row numbers, for messages.
        table_directory: The search root if `image_root` is None.
        image_root: The directory that the caller named. It is searched by file name to any depth.
        problems: Receives one error for all missing and ambiguous references.
        is_release: Whether an ambiguous reference makes that error unskippable.

    Returns:
        Each row's absolute path; None where it is missing or ambiguous.
    """
    root = _resolve_root(table_directory, image_root)
    matches = _match_by_path(root, references)
    if unresolved := [index for index, paths in enumerate(matches) if not paths and references[index]]:
        path_rows = [row for row, paths in zip(rows, matches, strict=True) if paths]
        name_matches = _match_by_name(root, [references[index] for index in unresolved], is_recursive=bool(image_root))
        resolved = []
        for index, paths in zip(unresolved, name_matches, strict=True):
            matches[index] = paths
            resolved += [(rows[index], references[index], paths[0])] if len(paths) == 1 else []
        _check_name_matches(resolved, path_rows, root)
        if directories := {os.path.relpath(parent, root) for parent in {path.parent for _, _, path in resolved}}:
            logger.warning(f"The images were found by name under {root}, in {format_list(sorted(directories), 3)}.")
    failures = {
        row: _describe_mismatch(reference, paths, root)
        for row, reference, paths in zip(rows, references, matches, strict=True)
        if len(paths) != 1
    }
    remedy = f"Searched {root} and its images directory. Correct these rows, or name the directory with --image-root."
    details = [f"row {row}: {reason}" for row, reason in failures.items()]
    errors = reject_rows("A missing image", list(failures), remedy, details)
    if is_release and any(len(paths) > 1 for paths in matches):
        remedy += " An ambiguous name cannot be skipped in a private study, since another patient's file may cause it."
        errors = [replace(error, remedy=remedy, is_skippable=False) for error in errors]
    problems += errors
    return [paths[0] if len(paths) == 1 else None for paths in matches]


def matches_dicom_files(ids: Sequence[str], table_directory: Path, image_root: Path | None) -> bool:
    """Return whether any of `ids` is the name of a DICOM file."""
    root = _resolve_root(table_directory, image_root)
    matches = _match_by_path(root, ids)
    if unresolved := [name for name, matches in zip(ids, matches, strict=True) if not matches]:
        matches += _match_by_name(root, unresolved, is_recursive=bool(image_root))
    return any(path.suffix.lower() in DICOM_SUFFIXES for matches in matches for path in matches)


def _check_name_matches(resolved: Sequence[tuple[int, str, Path]], path_rows: Sequence[int], root: Path) -> None:
    """Reject the table if a match by file name may be the wrong image.

    Args:
        resolved: (row number, reference, file) for each row that was matched by file name.
        path_rows: The rows that were matched by path. Skipping a doubtful row would make its fate depend on them.
        root: The directory that was searched.
    """
    first_references: dict[Path, tuple[int, str]] = {}
    for row, reference, path in resolved:
        if path_rows:
            raise DataError(
                f"Row {path_rows[0]} gives its image's path under {root}, but row {row} ({reference!r}) matches "
                f"{os.path.relpath(path, root)!r} by file name only, which may be another image. Write the path in row "
                f"{row}, remove that row, or name the directory that holds all images with --image-root."
            )
        first_row, first_reference = first_references.setdefault(path, (row, reference))
        if len({_normalize_name(_split_reference(name)[0]) for name in (first_reference, reference)}) > 1:
            raise DataError(
                f"Rows {first_row} ({first_reference!r}) and {row} ({reference!r}) both match {path} by file name "
                "only. Correct these paths, or name the directory that they start from with --image-root."
            )


def _resolve_root(table_directory: Path, image_root: Path | None) -> Path:
    if image_root and not image_root.is_dir():
        raise DataError(f"There is no directory {image_root}. Correct --image-root.")
    return (image_root or table_directory).resolve()


def _match_by_path(root: Path, references: Sequence[str]) -> list[list[Path]]:
    return list(map(_PathResolver(root).find, references))


def _match_by_name(root: Path, references: Sequence[str], *, is_recursive: bool) -> list[list[Path]]:
    """Match by file name. `is_recursive` searches to any depth and ignores the references' directories."""
    names = {reference: _split_reference(reference)[1] if is_recursive else reference for reference in references}
    index = _DirectoryIndex()
    keys = set(map(_normalize_name, names.values()))
    for path in iter_visible_files(root) if is_recursive else _iter_files(root, MAX_SEARCH_DEPTH):
        if _normalize_name(path.name) in keys or _normalize_name(path.stem) in keys:
            index.add_file(path)
    matches = {
        name: _deduplicate_files(index.find_by_name(name) or index.find_by_id(name)) for name in set(names.values())
    }
    return [matches[names[reference]] for reference in references]


def _iter_files(directory: Path, max_depth: int) -> Iterator[Path]:
    """Yield the files down to `max_depth`, skipping unreadable directories, since the caller did not name them."""
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not entry.is_dir():
                yield directory / entry.name
            elif max_depth and not entry.name.startswith("."):
                yield from _iter_files(directory / entry.name, max_depth - 1)


def _deduplicate_files(matches: list[Path]) -> list[Path]:
    """Reduce identical files to one. One distribution of HAM10000 contains every image twice."""
    return matches[:1] if all(filecmp.cmp(matches[0], other, shallow=False) for other in matches[1:]) else matches


def _split_reference(reference: str) -> tuple[str, str]:
    directory, slash, name = reference.replace("\\", "/").rpartition("/")
    return directory + slash, name


def _describe_mismatch(name: str, matches: list[Path], root: Path) -> str:
    if matches:
        examples = format_list(os.path.relpath(path, root) for path in matches[:3])
        return f"{name!r} could be {examples}{', …' * (len(matches) > 3)}; give its path and extension"
    if name and os.path.isdir(root / name.replace("\\", "/")):  # noqa: PTH112 - it never raises
        return f"{name!r} is a directory; a series or volume is not supported, so name one image in it"
    return f"{name!r} was not found" if name else "the image cell is empty"


@dataclass
class _DirectoryIndex:
    """A directory's entries by name. Letter case is ignored unless it distinguishes entries."""

    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    ids: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    directories: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def add_file(self, path: Path) -> None:
        self.files[_normalize_name(path.name)].append(path)
        if path.suffix.lower() in IMAGE_SUFFIXES:
            self.ids[_normalize_name(path.stem)].append(path)

    def find_by_name(self, name: str) -> list[Path]:
        matches = self.files.get(_normalize_name(name), [])
        return [path for path in matches if path.name == name] or matches

    def find_by_id(self, name: str) -> list[Path]:
        matches = self.ids.get(_normalize_name(name), [])
        return [path for path in matches if path.stem == name] or matches


def _normalize_name(name: str) -> str:
    return normalize_text(name).casefold()


class _PathResolver:
    """Resolves references under a root and its `images` subdirectory, listing each directory once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._indexes: dict[Path, _DirectoryIndex] = {}
        self._indexes_by_prefix: dict[str, list[_DirectoryIndex]] = {}

    def find(self, reference: str) -> list[Path]:
        directory, name = _split_reference(reference)
        indexes = self._get_indexes(directory)
        for index in indexes:
            if matches := index.find_by_name(name):
                return matches
        return list(dict.fromkeys(path for index in indexes for path in index.find_by_id(name)))

    def _get_indexes(self, directory: str) -> list[_DirectoryIndex]:
        if directory not in self._indexes_by_prefix:
            paths = [self._root / directory, self._root / "images" / directory]
            # A path may start with the root's own name, as in CheXpert.
            parts, root_parts = [list(map(_normalize_name, path.parts)) for path in (Path(directory), self._root)]
            overlaps = [count for count in range(1, len(parts) + 1) if parts[:count] == root_parts[1:][-count:]]
            paths += [self._root.joinpath(*Path(directory).parts[count:]) for count in overlaps]
            self._indexes_by_prefix[directory] = [
                self._index_directory(matches) for path in paths if (matches := self._resolve_directory(path))
            ]
        return self._indexes_by_prefix[directory]

    def _resolve_directory(self, path: Path) -> Path | None:
        """Return the directory at `path`, ignoring letter case if there is no exact match."""
        if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it returns False for a name that is too long
            return path.resolve()
        parent = self._resolve_directory(path.parent) if path.parent != path else None
        matches = self._index_directory(parent).directories.get(_normalize_name(path.name), []) if parent else []
        return matches[0].resolve() if len(matches) == 1 else None

    def _index_directory(self, directory: Path) -> _DirectoryIndex:
        if directory not in self._indexes:
            index = self._indexes[directory] = _DirectoryIndex()
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.is_dir():
                        index.directories[_normalize_name(entry.name)].append(directory / entry.name)
                    elif entry.is_file():
                        index.add_file(directory / entry.name)
        return self._indexes[directory]
