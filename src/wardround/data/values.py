"""Normalize cell values, and create placeholder patient ids."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from wardround.errors import format_list
from wardround.log import get_logger
from wardround.study import normalize_label

logger = get_logger(__name__)

# Whether the rows of a split are held out.
IS_TEST_BY_SPLIT = dict.fromkeys(("train", "training", "val", "valid", "validate", "validation", "dev"), False) | {
    "test": True,
    "testing": True,
}

_INVISIBLE = {0x00A0: " ", 0x202F: " ", 0x200B: None, 0xFEFF: None, 0x00AD: None}  # special spaces, soft hyphen


def normalize_text(text: str) -> str:
    """Normalize line endings, Unicode composition and special spaces, and strip surrounding whitespace."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_INVISIBLE)
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def to_object_array(items: Iterable[object]) -> np.ndarray:
    """Return a one-dimensional object array, even if the items are arrays."""
    return np.fromiter(items, dtype=object)


def unify_spellings(names: Sequence[str]) -> np.ndarray:
    """Replace names that differ only in letter case or spacing by their most frequent spelling."""
    counts = Counter(names)
    spelling_by_key: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spelling_by_key.setdefault(normalize_label(name), " ".join(name.split()))
    _warn_about_similar_names(spelling_by_key.values())
    spelling = {name: spelling_by_key[normalize_label(name)] for name in counts}
    return to_object_array(spelling[name] for name in names)


def _warn_about_similar_names(names: Iterable[str]) -> None:
    """Warn about pairs such as `Normal.` and `Normal`. Signs and decimal points are significant."""
    groups = defaultdict(list)
    for name in names:
        key = normalize_label(unicodedata.normalize("NFKC", name))
        groups[re.sub(r"\.0*$|[ _]|(?<=\w)-(?=\w)", "", key)].append(name)
    for group in groups.values():
        if len(group) > 1:
            logger.warning(
                f"{format_list(group)} look alike but are treated as distinct. If they are equal, use one spelling."
            )


def create_placeholder_id(location: int | str) -> str:
    """Return the id of a patient who is known only by a row number or an image name."""
    return f"(row {location})" if isinstance(location, int) else f"({location})"


def is_placeholder(patient: str) -> bool:
    """Return whether an id comes from `create_placeholder_id`."""
    return str(patient).startswith("(") and str(patient).endswith(")")


def create_content_ids(contents: Iterable[bytes]) -> np.ndarray:
    """Return a placeholder id from each row's content, which does not change when other rows do."""
    occurrences: Counter[str] = Counter()
    ids = []
    for content in contents:
        occurrences[digest := hashlib.sha256(content).hexdigest()[:16]] += 1
        ids.append(create_placeholder_id(f"{digest}-{occurrences[digest]}"))
    return to_object_array(ids)


def format_row_numbers(rows: Sequence[int] | np.ndarray, limit: int = 50) -> str:
    """Format row numbers for a message: "row 4", or "3 rows: 4, 9, 12"."""
    if len(rows) == 1:
        return f"row {rows[0]}"
    return f"{len(rows)} rows: {', '.join(map(str, rows[:limit]))}{', …' if len(rows) > limit else ''}"
