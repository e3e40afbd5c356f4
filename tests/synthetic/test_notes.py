import numpy as np
import pytest

from wardround.errors import DataError
from wardround.synthetic.notes import CLASSES, generate_notes
from wardround.synthetic.phrases import PHRASES

LABELS = CLASSES * 2000


def find_source_classes(note, bank):
    """The classes whose phrases from one bank are in a note, in the note's order."""
    matches = [(note.find(phrase), name) for name, banks in PHRASES.items() for phrase in getattr(banks, bank)]
    return [name for position, name in sorted(matches) if position >= 0]


@pytest.fixture(scope="module")
def slots():
    banks = ("observations", "signs", "contexts", "indicators")
    return [[find_source_classes(note, bank) for bank in banks] for note in generate_notes(LABELS, 0)]


def test_phrases_have_the_paper_counts_and_name_no_class():
    phrases = [phrase for banks in PHRASES.values() for bank in banks for phrase in bank]
    assert {tuple(map(len, banks)) for banks in PHRASES.values()} == {(6, 6, 5, 4)}
    assert len(set(phrases)) == len(phrases)
    assert not [word for name in CLASSES for word in name.lower().split() if word in " ".join(phrases).lower()]


def test_generate_notes_matches_the_paper_tier_and_template_rates(slots):
    true_signs = [signs.count(label) for label, (_, signs, _, _) in zip(LABELS, slots, strict=True)]
    np.testing.assert_allclose(np.bincount(true_signs) / len(LABELS), [0.40, 0.35, 0.25], atol=0.015)
    assert np.mean([not context for _, _, context, _ in slots]) == pytest.approx(2 / 7, abs=0.015)


def test_generate_notes_has_the_expected_bayes_accuracy(slots):
    expected_accuracies = []
    for label, ([observation], signs, _, [indicator]) in zip(LABELS, slots, strict=True):
        if observation == signs[0]:
            candidate_labels = {observation}
        elif indicator != observation:
            candidate_labels = {indicator}
        else:
            candidate_labels = set(CLASSES) - {observation, signs[0]}
        expected_accuracies.append((label in candidate_labels) / len(candidate_labels))
    assert set(expected_accuracies) == {1, 1 / 3}
    assert np.mean(expected_accuracies) == pytest.approx(0.893, abs=0.008)


def test_generate_notes_is_seeded_and_rejects_unknown_labels():
    assert generate_notes(["covid-19 "], 1) == generate_notes(["COVID-19"], 1) != generate_notes(["COVID-19"], 2)
    with pytest.raises(DataError, match="not for 'melanoma'"):
        generate_notes(["Normal", "melanoma"], 0)
