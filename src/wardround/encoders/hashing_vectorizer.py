"""Position-aware bag-of-words features. Words are hashed, so sites need no shared vocabulary."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from wardround.data.label_masking import UNSPACED_SCRIPTS

FREQUENCY_COUNT = 3

_TOKEN = re.compile(rf"[^\W{UNSPACED_SCRIPTS}]+|\S")  # in a script without spaces, each character is a token


def compute_hashed_features(texts: Sequence[str] | np.ndarray, width: int) -> np.ndarray:
    """Hash the tokens of each text into `width` buckets.

    Token t of T adds ±cos(π k (t + ½) / T) to one bucket for each k below `FREQUENCY_COUNT`. Frequency 0 counts the
    token, and the higher frequencies encode its position.

    Args:
        texts: One string per record.
        width: The number of buckets.

    Returns:
        (texts, width) float64 rows of norm 1, or of zeros for an empty text.
    """
    features = np.zeros((len(texts), width))
    for row, text in zip(features, texts, strict=True):
        if tokens := hash_words(text):
            hashes = np.frombuffer(b"".join(tokens), "<i4").reshape(-1, FREQUENCY_COUNT)
            cosines = np.cos(np.outer(np.arange(len(tokens)) + 0.5, np.arange(FREQUENCY_COUNT) * np.pi / len(tokens)))
            np.add.at(row, (hashes >> 1) % width, np.where(hashes & 1, cosines, -cosines))
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)


def hash_words(text: str) -> list[bytes]:
    """Return the hash of each token of `text`, in order."""
    return list(map(_hash_token, _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())))


@lru_cache(maxsize=2**16)
def _hash_token(token: str) -> bytes:
    return hashlib.blake2b(token.encode(), digest_size=4 * FREQUENCY_COUNT).digest()
