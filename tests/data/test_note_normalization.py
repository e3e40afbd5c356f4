"""After masking, a note that named a label equals the note that its author would have written without it."""

import random

import pandas as pd
import pytest

from tests.support.datasets import read_dataset
from wardround.data.label_masking import LabelMasker
from wardround.study import Study

WORDS = LabelMasker(["Pneumonia", "COVID-19", "Pleural Effusion", "No Finding", "肺炎"])
LABEL_SPELLINGS = ["pneumonia", "PNEUMONIA", "covid19", "COVID-19", "pleural  effusions", "no finding"]
SYMPTOMS = {  # (input note, expected masked note)
    **{text: text.lower() for text in ("fever", "dry cough", "no rash", "T 38.5", "3 days of pain")},
    **{"SpO2 91%": "spo2 91 %", "BP 120/80": "bp 120 80", "HIV+": "hiv +", "x-ray done": "x ray done"},
}
LABEL_SENTENCES = [
    *("{}", '"{}"', "({})", "**{}**", "{}?", "Diagnosis: {}", "Final diagnosis - {}", "Dx = {}", "Cause: {}"),
    *("{} confirmed", "{}: suspected", "Findings consistent with {}", "No {}", "r/o {}", "{0} or {0}"),
]
BRACKETS = ["({})", "[{}]", "(likely {})", '("{}")', "({}?)", "(cause: {})", "({0}/{0})"]


def capitalize_first(text):
    return text[:1].upper() + text[1:]


def join_with_conjunction(items, conjunction):
    return conjunction.join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


LIST_RENDERERS = [
    *(lambda items, separator=separator: separator.join(items) for separator in (", ", ",", "; ", "/", " - ", " — ")),
    *(lambda items, separator=separator: separator.join(items) for separator in (" + ", " | ", ".  ", "\n", " & ")),
    *(lambda items, word=word: join_with_conjunction(items, word) for word in (" and ", " or ", ", and ", " and/or ")),
    *(lambda items, bullet=bullet: "\n".join(f"{bullet} {item}" for item in items) for bullet in "-*•"),
    *(
        lambda items, marker=marker, separator=separator: separator.join(
            f"{marker.format(number=index + 1, letter='abcde'[index])} {capitalize_first(item)}"
            for index, item in enumerate(items)
        )
        for marker in ("{number}.", "{number})", "({number})", "#{number}", "{letter})")
        for separator in ("\n", " ")
    ),
    lambda items: ", ".join(f"'{item}'" for item in items),
]


def generate_note_pair(rng):
    """Return one note with labels and without them. Both are rendered from the same structure."""
    with_label, without_label = [], []
    for _ in range(rng.randint(1, 3)):
        label, items = rng.choice(LABEL_SPELLINGS), rng.sample(list(SYMPTOMS), rng.randint(1, 3))
        labeled_items, index = list(items), rng.randint(0, len(items))
        render, heading = rng.choice(LIST_RENDERERS), rng.choice(["", "", "Problems: ", "Symptoms:\n"])
        kind = rng.choice(["sentence", "brackets", "list"])
        if kind == "sentence":
            with_label.append(rng.choice(LABEL_SENTENCES).format(label))
        elif kind == "brackets":
            labeled_items[index - 1] += " " + rng.choice(BRACKETS).format(label)
        else:
            labeled_items.insert(index, label)
        with_label.append(heading + render(labeled_items))
        without_label.append(heading + render(items))
    terminator = rng.choice([". ", ".\n", "\n\n", "!  "])
    return [
        "".join(capitalize_first(part) + terminator for part in parts).strip() for parts in (with_label, without_label)
    ]


def test_generated_notes_are_equal_with_and_without_labels():
    rng = random.Random(0)
    for _ in range(3000):
        with_label, without_label = generate_note_pair(rng)
        masked_note = WORDS.mask_note(with_label)
        assert masked_note == WORDS.mask_note(without_label), (with_label, without_label)
        for symptom, expected in SYMPTOMS.items():
            assert masked_note.count(expected) == without_label.lower().count(symptom.lower()), with_label


@pytest.mark.parametrize(
    ("with_label", "without_label", "expected"),
    [
        ("Fever. Pneumonia.", "Fever.", "fever"),
        ("Pneumonia, fever and cough", "Fever and cough", "fever cough"),
        ("Fever, cough, or pneumonia.", "Fever or cough.", "fever cough"),
        ("Fever (pneumonia) since Monday", "Fever since Monday", "fever since monday"),
        ("Fever, likely pneumonia", "Fever", "fever"),
        ("No pneumonia. Cough.", "Cough.", "cough"),
        ("No pneumonia, fever or cough", "No fever or cough", "no fever cough"),
        ("No pneumonia, no fever", "No fever", "no fever"),
        ("History of pneumonia and asthma", "History of asthma", "history of asthma"),
        ("Smoker: yes\nCause: pneumonia\nAge: 80", "Smoker: yes\nCause:\nAge: 80", "smoker yes age 80"),
        ("Fever Diagnosis: pneumonia", "Fever", "fever"),
        ("Fever\n\n## Impression\nPneumonia", "Fever", "fever"),
        ("i. Pneumonia\nii. Fever", "i. Fever", "fever"),
        ("Fever. COVID+", "Fever.", "fever"),
        ("发热，肺炎，咳嗽。", "发热，咳嗽。", "发热咳嗽"),
        ("Pneumonia.", "", ""),
        ("Diagnosis: pneumonia (confirmed).", "-", ""),
    ],
)
def test_mask_note_gives_the_expected_text(with_label, without_label, expected):
    assert WORDS.mask_note(with_label) == WORDS.mask_note(without_label) == expected


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ("BE -2.5, CRP <5, Hb 9,1; .5 mg for 2-3 days", "be -2.5 crp < 5 hb 9 1 .5 mg for 2 3 days"),
        ("Grade 2. Vitamin D. Seen at 10:30", "grade 2 vitamin d seen at 10:30"),
        ("ER+/PR-, protein ++", "er + pr protein ++"),
        ("Family history: asthma", "family history asthma"),
        ("बुखार, खांसी", "बुखार खांसी"),
    ],
)
def test_mask_note_keeps_values_signs_and_combining_marks(note, expected):
    assert WORDS.mask_note(note) == expected


def test_field_that_holds_only_a_label_equals_an_empty_field():
    rows = [
        ("80", "Pneumonia", "-1.5"),
        ("80", "", "-1.5"),
        ("", "Pneumonia. Fever.", "1"),
        ("", "Fever.", "1"),
        ("", "pneumonia", ""),
    ]
    fields = ["age", "reason for visit today", "slope"]
    table = pd.DataFrame(rows, columns=fields).assign(label="Pneumonia")
    dataset = read_dataset(table, Study(format=2, labels=("Normal", "Pneumonia"), text={"fields": fields}))
    expected = ["age: 80; slope: -1.5"] * 2 + ["reason for visit today: fever; slope: 1"] * 2 + [""]
    assert dataset.prepare_records().notes.tolist() == expected
    assert dataset.get_presence("text").tolist() == [True] * 4 + [False]
