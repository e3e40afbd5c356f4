"""Cross-validated accuracy of a linear classifier on the note features that the default model reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wardround.data.label_masking import LabelMasker
from wardround.data.records import Records
from wardround.data.splits import assign_patient_folds, compute_class_indices
from wardround.data.values import to_object_array
from wardround.encoders.blocks import BlockWidths
from wardround.encoders.hashing_vectorizer import compute_hashed_features
from wardround.encoders.text import TextEncoder
from wardround.seeds import create_rng
from wardround.study import Study

FOLD_COUNT = 5
MAX_NOTE_COUNT, MAX_CLASS_COUNT = 3000, 50
RIDGE_PENALTY = 1.0
# These bound the encoder's work: the characters of all distinct sampled notes, and of one note.
MAX_ENCODED_CHARACTERS, MAX_EXCERPT_CHARACTERS = 200_000, 2000


@dataclass(frozen=True)
class TextScore:
    """Accuracy over folds of patients, on `notes` rows that have one. With several labels, that of the rarest."""

    notes: int
    text_only: float
    text_only_masked: float
    majority: float
    uses_encoder: bool = False

    def __str__(self) -> str:
        features = "the study's text encoder and hashed words" if self.uses_encoder else "hashed words"
        return (
            f"Text-only accuracy on {self.notes:,} notes: {self.text_only:.2f} as written, {self.text_only_masked:.2f} "
            f"with label words masked. Always naming the commonest label scores {self.majority:.2f}. "
            f"Features: {features}."
        )


def compute_text_score(records: Records, masker: LabelMasker, study: Study | None = None) -> TextScore | None:
    """Score a seeded sample of the notes, as written and masked.

    Args:
        records: Records that all have a label.
        masker: Masks the notes.
        study: Its text encoder's features are scored beside the hashed words. With None, no encoder is loaded.

    Returns:
        The scores, or None if fewer than `FOLD_COUNT` patients have a note or all of them have one label.
    """
    uses_encoder = bool(study and study.text)
    indices = create_rng(0, "notes scored").permutation(np.flatnonzero(records.notes != ""))[:MAX_NOTE_COUNT]
    if uses_encoder:
        indices = indices[: _count_notes_within_budget(records.notes[indices].tolist())]
    sample = records.take(np.sort(indices))
    if len(set(sample.patients)) < FOLD_COUNT or not (targets := compute_class_indices(sample)).any():
        return None
    folds = assign_patient_folds(sample.patients, targets, FOLD_COUNT, seed=0)
    masked_sample = replace(sample, notes=to_object_array(map(masker.mask_note, sample.notes)))
    written_accuracy, masked_accuracy = (
        _cross_validate(_compute_features(variant, study), variant.notes != "", targets, folds)
        for variant in (sample, masked_sample)
    )
    majority_accuracy = float(np.bincount(targets).max() / len(targets))
    return TextScore(len(sample), written_accuracy, masked_accuracy, majority_accuracy, uses_encoder)


def _count_notes_within_budget(notes: Sequence[str]) -> int:
    """Count the leading notes that fit `MAX_ENCODED_CHARACTERS`. A repeated note is encoded, and charged, once."""
    seen_notes: set[str] = set()
    character_count = 0
    for index, note in enumerate(notes):
        character_count += 0 if note in seen_notes else min(len(note), MAX_EXCERPT_CHARACTERS)
        if character_count > MAX_ENCODED_CHARACTERS:
            return index
        seen_notes.add(note)
    return len(notes)


def _take_excerpt(note: str) -> str:
    """Keep a long note's start and end, where a diagnosis is usually stated."""
    half = MAX_EXCERPT_CHARACTERS // 2
    return note if len(note) <= MAX_EXCERPT_CHARACTERS else f"{note[:half]} {note[-half:]}"


def _compute_features(records: Records, study: Study | None) -> np.ndarray:
    """Return (records, width) features, each block scaled to a total variance of 1 over the rows with a note."""
    blocks: list[np.ndarray] = [compute_hashed_features(records.notes, BlockWidths().words_width)]
    if study and study.text:
        # The default method's pooling at this level, so that training finds these features in the cache.
        encoder = TextEncoder(study, "text")
        pooling = encoder.private_pooling if study.privacy.level == "private" else encoder.exact_pooling
        excerpts = to_object_array(map(_take_excerpt, records.notes))
        blocks.append(encoder.encode(excerpts, pooling).astype(np.float64))
    if (has_note := records.notes != "").any():
        blocks = [block / max(np.sqrt(block[has_note].var(axis=0).sum()), 1e-3) for block in blocks]
    return np.hstack(blocks)


def _cross_validate(features: np.ndarray, has_note: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> float:
    """Return the out-of-fold accuracy of ridge regression. As in the model, a row without a note gets the prior."""
    from sklearn.linear_model import Ridge

    classes = np.argsort(-np.bincount(targets), kind="stable")[:MAX_CLASS_COUNT]
    indicators = (targets[:, None] == classes).astype(float)
    predictions = np.full(len(targets), classes[0])
    for fold in range(FOLD_COUNT):
        train, test = has_note & (folds != fold), has_note & (folds == fold)
        if train.any() and test.any():
            scores = Ridge(alpha=RIDGE_PENALTY).fit(features[train], indicators[train]).predict(features[test])
            predictions[test] = classes[scores.argmax(axis=1)]
    return float((predictions == targets).mean())
