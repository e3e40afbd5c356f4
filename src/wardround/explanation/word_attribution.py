"""Leave-one-out word attribution: the drop in each label's log-odds when a word is removed from the note."""

import re
from collections.abc import Sequence

import numpy as np

from wardround.data.label_masking import UNSPACED_SCRIPTS
from wardround.explanation.perturbation import PerturbationScorer

WORD_PATTERN = re.compile(rf"([^\W{UNSPACED_SCRIPTS}]+(?:['’-][^\W{UNSPACED_SCRIPTS}]+)*|[{UNSPACED_SCRIPTS}])")
# Each ablation encodes the whole note. A long note is ablated in groups of words, and only the top groups are split.
MAX_ABLATIONS, GROUP_COUNT, TOP_GROUP_COUNT = 96, 24, 6


def compute_word_weights(scorer: PerturbationScorer, labels: Sequence[int]) -> dict[str, np.ndarray]:
    """Weight each distinct word by removing all of its occurrences, which would otherwise mask each other.

    Args:
        scorer: The record and the classifier.
        labels: The indices of the labels that select the top groups of a long note.

    Returns:
        For each case-folded word, its (labels,) weights: positive where it supports the label.
    """
    words = list(dict.fromkeys(word.casefold() for word in WORD_PATTERN.findall(scorer.note)))
    while len(words) > MAX_ABLATIONS:
        groups = [group.tolist() for group in np.array_split(np.array(words, dtype=object), GROUP_COUNT)]
        top_groups = np.argsort(-np.abs(_ablate_groups(scorer, groups)[:, labels]).max(axis=1))[:TOP_GROUP_COUNT]
        words = [word for index in sorted(top_groups) for word in groups[index]]
    return dict(zip(words, _ablate_groups(scorer, [[word] for word in words]), strict=True))


def _ablate_groups(scorer: PerturbationScorer, groups: list[list[str]]) -> np.ndarray:
    note = scorer.note
    log_odds = scorer.score_notes([note, *(_remove_words(note, set(group)) for group in groups)])
    return log_odds[0] - log_odds[1:]


def _remove_words(note: str, words: set[str]) -> str:
    remainder = WORD_PATTERN.sub(lambda match: "" if match[0].casefold() in words else match[0], note)
    return re.sub(" {2,}", " ", remainder).strip() if WORD_PATTERN.search(remainder) else ""
