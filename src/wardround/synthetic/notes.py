"""OmniMed-FL's note engine: template notes that are drawn from the label and often mislead.

No reader can name the class from more than 0.60 + 0.24 + 0.16 / 3 = 0.893 of them. Since they are made from the label,
a gain from them says nothing about clinical text.
"""

from collections.abc import Iterable

import numpy as np

from wardround.errors import DataError, format_list
from wardround.seeds import create_rng
from wardround.study import normalize_label
from wardround.synthetic.phrases import PHRASES, TEMPLATES

CLASSES = tuple(PHRASES)

CLEAR_FRACTION, MIXED_FRACTION = 0.25, 0.35  # the rest are heavily mixed
TRUE_INDICATOR_FRACTION = 0.6  # of the heavily mixed notes


def generate_notes(labels: Iterable[str], seed: int) -> list[str]:
    """Return one synthetic note per label. Each label must be one of `CLASSES`, in any letter case."""
    rng = create_rng(seed, "notes")
    return [_generate_note(label, rng) for label in resolve_class_names(labels)]


def resolve_class_names(labels: Iterable[str]) -> list[str]:
    """Return `labels` in the spelling of `CLASSES`."""
    spelling = {normalize_label(name): name for name in CLASSES}
    names = list(map(str, labels))
    if unknown := sorted({label for label in names if normalize_label(label) not in spelling}):
        raise DataError(
            f"Synthetic data exists only for {format_list(CLASSES)}, not for {format_list(unknown)}. "
            "Rename those labels or leave their rows out."
        )
    return [spelling[normalize_label(label)] for label in names]


def _generate_note(label: str, rng: np.random.Generator) -> str:
    def draw_phrase(bank: tuple[str, ...]) -> str:
        return bank[rng.integers(len(bank))]

    observation, sign_1, sign_2, context, indicator = (PHRASES[name] for name in _draw_slot_classes(label, rng))
    first_sign = draw_phrase(sign_1.signs)
    return draw_phrase(TEMPLATES).format(
        observation=draw_phrase(observation.observations),
        sign_1=first_sign,
        sign_2=draw_phrase(tuple(sign for sign in sign_2.signs if sign != first_sign)),
        context=draw_phrase(context.contexts),
        indicator=draw_phrase(indicator.indicators),
    )


def _draw_slot_classes(label: str, rng: np.random.Generator) -> tuple[str, str, str, str, str]:
    """Return the classes of the observation, the two signs, the context and the indicator."""
    first_wrong, second_wrong = rng.permutation([name for name in CLASSES if name != label])[:2]
    tier = rng.random()
    if tier < CLEAR_FRACTION:
        return label, label, label, label, label
    if tier < CLEAR_FRACTION + MIXED_FRACTION:
        return label, label, first_wrong, second_wrong, first_wrong
    return (
        first_wrong,
        second_wrong,
        first_wrong,
        second_wrong,
        label if rng.random() < TRUE_INDICATOR_FRACTION else first_wrong,
    )
