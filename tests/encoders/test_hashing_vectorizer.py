import hashlib

import numpy as np
import pytest

from wardround.encoders.hashing_vectorizer import compute_hashed_features


def compute_similarity(first, second):
    left, right = compute_hashed_features([first, second], 4096)
    return left @ right


def test_compute_hashed_features_matches_hand_calculation():
    expected = np.zeros(101)
    for word, waves in {"dry": [1, 0.5**0.5, 0], "cough": [1, -(0.5**0.5), 0]}.items():
        digest = hashlib.blake2b(word.encode(), digest_size=12).digest()
        for wave, value in enumerate(waves):
            number = int.from_bytes(digest[4 * wave : 4 * wave + 4], "little", signed=True)
            expected[number // 2 % 101] += value if number % 2 else -value
    np.testing.assert_allclose(
        compute_hashed_features(["dry cough"], 101)[0], expected / np.linalg.norm(expected), atol=1e-12
    )


def test_compute_hashed_features_encodes_word_order():
    assert compute_similarity("fever cough", "cough fever") == pytest.approx(1 / 3)


def test_compute_hashed_features_ignores_case_spacing_and_unicode_form():
    assert compute_similarity("Fièvre,  ＴＯＵＸ", "fie\u0300vre , toux") == pytest.approx(1)


@pytest.mark.parametrize(
    ("note", "is_similar", "dissimilar_note"),
    [
        ("右肺有积液", "左肺有积液", "心脏增大"),
        ("сухой кашель", "сильный кашель", "боль в груди"),
        ("سعال جاف", "سعال شديد", "ألم الصدر"),
        ("सूखी खांसी", "तेज खांसी", "पेट दर्द"),
    ],
)
def test_compute_hashed_features_matches_shared_words_in_any_script(note, is_similar, dissimilar_note):
    assert compute_similarity(note, is_similar) > compute_similarity(note, dissimilar_note) + 0.3


def test_compute_hashed_features_is_zero_for_empty_text():
    assert not compute_hashed_features(["", " \n"], 16).any()
