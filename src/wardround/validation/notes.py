"""Find missing notes, and notes that leak their label, which inflates a model's scores."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from wardround.data.label_masking import LabelMasker
from wardround.data.problems import Problem, Severity
from wardround.data.records import Records
from wardround.errors import format_list
from wardround.seeds import create_rng
from wardround.validation.labels import ClassIndices
from wardround.validation.locations import get_row_numbers

LABEL_IN_NOTE, LEAKING_WORD = "A note that states its label", "A word that gives the label away"
MAX_EXAMPLES, CONTEXT_CHARACTERS = 5, 45
MAX_SAMPLED_PATIENTS = 5000

# A word leaks a label if this fraction of the label's patients have it, it is this many times rarer among the others,
# and this fraction of all who have it have the label. Signs and symptoms are seldom so specific.
MIN_COVERAGE, MIN_FREQUENCY_RATIO, MIN_PURITY = 0.25, 30, 0.95
MAX_P_VALUE = 1e-6

_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class LabelLeak:
    """A word's frequency among the patients with a label and among the others."""

    word: str
    label: str
    label_frequency: float
    other_frequency: float


def find_missing_notes(records: Records) -> list[Problem]:
    rows = records.rows[records.notes == ""].tolist()
    if not rows or not records.columns.text:
        return []
    if records.images is None:
        return [Problem("warning", "A missing note", rows, "These records have nothing else. Fill in or remove each.")]
    severity: Severity = "warning" if len(rows) == len(records) else "remark"
    return [Problem(severity, "A missing note", rows, "These records take part with their image alone.")]


def find_labels_in_notes(
    records: Records, classes: ClassIndices, masker: LabelMasker, *, is_masked: bool
) -> list[Problem]:
    """Report the notes that name their own label. `is_masked` selects the remedy."""
    assert records.labels is not None
    labels_by_note = {note: masker.find_labels(note) for note in set(records.notes)}
    matches = {
        label: [index for index in indices if label in labels_by_note[records.notes[index]]]
        for label, indices in classes.items()
    }
    if not (matched_indices := sorted({index for indices in matches.values() for index in indices})):
        return []
    counts = [
        f"{label!r}: {len(indices):,} of {len(classes[label]):,} rows" for label, indices in matches.items() if indices
    ]
    distinct_indices = list({records.notes[index]: index for index in reversed(matched_indices)}.values())[::-1]
    examples = distinct_indices[:: -(-len(distinct_indices) // MAX_EXAMPLES)]
    quotes = [
        f"row {records.rows[index]} ({records.labels[index]}): {_quote_excerpt(records.notes[index], masker)}"
        for index in examples
    ]
    remedy = (
        "Words that name a label are masked, in training and prediction alike. Notes written before the diagnosis "
        "are safer still."
        if is_masked
        else "The study turns masking off, so the label leaks to the model. Set `mask = true` under [text]."
    )
    return [Problem("warning", LABEL_IN_NOTE, get_row_numbers(records, [matched_indices]), remedy, counts + quotes)]


def find_leaking_words(records: Records, classes: ClassIndices, masker: LabelMasker) -> list[Problem]:
    """Report the unmasked words that almost determine a label: synonyms, abbreviations or translations."""
    if not (leaks := _find_label_leaks(records, classes, masker)):
        return []
    words_by_label = {
        label: {leak.word for leak in leaks if leak.label == label} for label in {leak.label for leak in leaks}
    }
    indices = {
        index
        for label, label_words in words_by_label.items()
        for index in classes[label]
        if label_words & _extract_words(records.notes[index])
    }
    details = [
        f"{leak.word!r} is noted for {leak.label_frequency:.0%} of patients with {leak.label!r}, "
        f"and {leak.other_frequency:.0%} of others"
        for leak in leaks
    ]
    leaking_words = format_list(dict.fromkeys(leak.word for leak in leaks), 3)
    example = f'synonyms = {{ "{leaks[0].label}" = ["{leaks[0].word}"] }}'
    remedy = (
        f"If {leaking_words} would only be written once the diagnosis is known, "
        f"mask it: under [text] in the study, {example}."
    )
    return [Problem("warning", LEAKING_WORD, get_row_numbers(records, [sorted(indices)]), remedy, details)]


def _find_label_leaks(records: Records, classes: ClassIndices, masker: LabelMasker) -> list[LabelLeak]:
    # One note for each patient, since a patient's rows often repeat it.
    note_indices = np.flatnonzero(records.notes != "")
    sample = list(dict(zip(records.patients[note_indices], note_indices.tolist(), strict=True)).values())
    sample = create_rng(0, "notes checked").permutation(sample)[:MAX_SAMPLED_PATIENTS].tolist()
    words_by_record = {index: _extract_words(masker.mask_note(records.notes[index])) for index in sample}
    word_counts = Counter(word for note_words in words_by_record.values() for word in note_words)
    leaks = []
    for label, indices in classes.items():
        members = [index for index in indices if index in words_by_record]
        other_count = len(words_by_record) - len(members)
        for word, count in (
            Counter(word for index in members for word in words_by_record[index]).items() if other_count else ()
        ):
            label_frequency, other_frequency = count / len(members), (word_counts[word] - count) / other_count
            is_specific = (
                label_frequency >= MIN_FREQUENCY_RATIO * other_frequency and count >= MIN_PURITY * word_counts[word]
            )
            if (
                is_specific
                and label_frequency >= MIN_COVERAGE
                and _compute_p_value(count, word_counts[word], len(members), len(words_by_record)) < MAX_P_VALUE
            ):
                leaks.append(LabelLeak(word, label, label_frequency, other_frequency))
    return sorted(leaks, key=lambda leak: (-leak.label_frequency, leak.label, leak.word))


def _compute_p_value(overlap_count: int, word_count: int, label_count: int, patient_count: int) -> float:
    """Return the one-sided p-value of Fisher's exact test that having a word is independent of the label."""
    from scipy.stats import hypergeom

    return float(hypergeom.sf(overlap_count - 1, patient_count, label_count, word_count))


def _extract_words(note: str) -> set[str]:
    return set(_WORD.findall(note.casefold()))


def _quote_excerpt(note: str, masker: LabelMasker) -> str:
    """Quote the part of `note` around its first label word."""
    note = " ".join(note.split())
    offset = masker.find_first_offset(note)
    start, end = max(0, offset - CONTEXT_CHARACTERS), offset + CONTEXT_CHARACTERS
    return repr("…" * (start > 0) + note[start:end] + "…" * (end < len(note)))
