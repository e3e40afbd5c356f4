"""Find and remove the words that name a study's labels in a note."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from wardround.data.note_normalization import PLACEHOLDER, normalize_note
from wardround.study import STUDY_FORMAT, Study, TextSpec, normalize_label

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"

# These occur in any note, so they match only within a label's whole phrase, as in "no finding".
GENERIC_WORDS = frozenset(
    """
    normal abnormal healthy sick ill well good bad poor ok fine clear other others none null nan na unknown unclear
    uncertain unspecified indeterminate yes no not non true false positive negative pos neg present absent control case
    class label category group type grade stage level score risk high low mid medium mild moderate severe early late
    acute chronic small large left right upper lower old new male female child adult all any both and or of the in on
    with without as at to for from by is due likely possible probable suspected typical atypical appearance change
    finding findings sign signs disease disorder syndrome condition lesion lesions cell cells tissue blood bone brain
    breast chest eye heart kidney liver lung lungs pulmonary pleural skin zero one two three four five six seven eight
    nine ten i ii iii iv v vi vii viii ix x free
    """.split()  # noqa: SIM905
)

_WORD = re.compile(r"\d+|(?:[^\W\d_]|[\u0300-\u036f\u0900-\u0eff])+")  # the ranges add the marks that \w leaves out
_WORD_SEPARATOR = r"[\s_./,()'’\u2010-\u2015-]{0,3}"
_TRANSLITERATIONS = {"ä": "ae?", "ö": "oe?", "ü": "ue?", "ß": "ss", "œ": "o?e", "æ": "a?e"}
_LETTER = rf"[^\W_{UNSPACED_SCRIPTS}]"
_CASE_BOUNDARY = (
    r"(?-i:(?<=[a-z])(?=[A-Z])|(?<=[A-Z\d]{2})(?=[a-z]{3}))"  # where an export lost a space: "forCOVID-19and"
)
_SPACE_IN_UNSPACED_SCRIPT = re.compile(f"(?<=[{UNSPACED_SCRIPTS}]) (?=[{UNSPACED_SCRIPTS}])")


class LabelMasker:
    """Finds and removes label words, in any letter case, number, spacing, and British or American spelling.

    Each word of a label that is not in `GENERIC_WORDS` also matches alone. A synonym matches only as a whole.

    Args:
        labels: The study's labels.
        synonyms: More words or phrases for each label.
        fields: The field names of a note composed from several columns, as in "age: 80; sex: male".
        study_format: Selects the masking rules. A model must read notes by the rules that it was trained with.
    """

    def __init__(
        self,
        labels: Iterable[str],
        synonyms: Mapping[str, Iterable[str]] | None = None,
        *,
        fields: Sequence[str] = (),
        study_format: int = STUDY_FORMAT,
    ) -> None:
        self._study_format = study_format
        field_names = "|".join(map(re.escape, fields)) if len(fields) > 1 else "(?!)"
        self._field_pattern = re.compile(f"(?:^|; )({field_names}): ")
        synonyms_by_key = {normalize_label(label): list(words) for label, words in (synonyms or {}).items()}
        names = {
            label: [*_list_label_phrases(label), *map(_split_words, synonyms_by_key.get(normalize_label(label), []))]
            for label in labels
        }
        self._label_patterns = {label: _compile_phrases(label_phrases) for label, label_phrases in names.items()}
        self._any_label_pattern = _compile_phrases([name for label_phrases in names.values() for name in label_phrases])

    @classmethod
    def from_study(cls, study: Study) -> Self:
        text = study.text or TextSpec()
        return cls(study.labels, text.synonyms, fields=text.fields, study_format=study.format)

    def find_labels(self, note: str) -> set[str]:
        """Return the labels that `note` names."""
        matches = " ; ".join(self._any_label_pattern.findall(note))
        return (
            {label for label, pattern in self._label_patterns.items() if pattern.search(matches)} if matches else set()
        )

    def find_first_offset(self, note: str) -> int:
        """Return the character offset of the first label word in `note`, or 0 if there is none."""
        match = self._any_label_pattern.search(note)
        return match.start() if match else 0

    def mask_note(self, note: str) -> str:
        """Remove every label word from a note.

        Args:
            note: The note as it was read.

        Returns:
            The text that a model reads, or "" if nothing remains. From format 2 it is normalized, whether or not the
            note names a label, and a field whose value is removed is omitted like an empty one.
        """
        if self._study_format < 2:
            return self._delete_label_words(note)
        unnamed_text, *parts = self._field_pattern.split(note)
        masked_parts = [self._mask_text(unnamed_text)]
        for field, value in zip(parts[::2], parts[1::2], strict=True):
            if masked_value := self._mask_text(value):
                masked_parts.append(f"{self._delete_label_words(field)}: {masked_value}")
        return "; ".join(filter(None, masked_parts))

    def _mask_text(self, text: str) -> str:
        text = normalize_note(self._any_label_pattern.sub(PLACEHOLDER, text.replace(PLACEHOLDER, " ")))
        # Removing punctuation or a space can join the parts of a label.
        while (reduced := _SPACE_IN_UNSPACED_SCRIPT.sub("", self._delete_label_words(text))) != text:
            text = reduced
        return text

    def _delete_label_words(self, note: str) -> str:
        """Delete the words and keep the punctuation around them. This is the whole of format 1's masking."""
        while (reduced := self._any_label_pattern.sub(" ", note)) != note:  # closing a gap can bring a phrase together
            note = re.sub(r" {2,}", " ", reduced).strip()
            if not any(map(str.isalnum, note)):
                return ""
        return note


def _split_words(name: str) -> list[str]:
    name = unicodedata.normalize("NFC", name).replace("İ", "I")  # its lower case is two characters, which match nothing
    return _WORD.findall(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", name).lower())


def _list_label_phrases(label: str) -> list[list[str]]:
    words = _split_words(label)
    distinctive_words = [[word] for word in words if _is_distinctive(word)]
    is_phrase = len(words) > 1 and not all(word.isdigit() for word in words)
    return [words, *distinctive_words] if is_phrase else distinctive_words


def _is_distinctive(word: str) -> bool:
    return not (word in GENERIC_WORDS or word.isdigit() or (len(word) == 1 and word.isascii()))


def _compile_phrases(names: list[list[str]]) -> re.Pattern[str]:
    """Compile an alternation of `names`, longest first, so that "COVID-19" matches as a whole."""
    longest_first = sorted({tuple(name) for name in names if name}, key=lambda name: (-len("".join(name)), name))
    spaced: list[str] = []
    unspaced: list[str] = []
    for name in longest_first:
        pattern = _WORD_SEPARATOR.join(map(_build_word_pattern, name))
        (unspaced if re.search(f"[{UNSPACED_SCRIPTS}]", pattern) else spaced).append(pattern)
    whole_words = (
        f"(?:(?<!{_LETTER})|{_CASE_BOUNDARY})(?:{'|'.join(spaced) or '(?!)'})(?:(?!{_LETTER})|{_CASE_BOUNDARY})"
    )
    return re.compile("|".join([*unspaced, whole_words]), re.IGNORECASE)


def _build_word_pattern(word: str) -> str:
    """Return a pattern for `word` with optional accents and, unless it is short or generic, its inflections."""
    pattern = "".join(map(_build_letter_pattern, word))
    if len(word) < 4 or word.isdigit() or word in GENERIC_WORDS - {"finding", "lesion", "cell", "sign"}:
        return pattern
    pattern = re.sub("[ao]?e(?=[a-z]{2})", "[ao]?e", pattern)  # oedema, haemorrhage, naevus
    pattern = re.sub("ou?r(?=s?$)", "ou?r", pattern)  # tumour
    for ending, forms in (("(?:y|ies)", "(?:y|ies)"), ("is", "[ie]s"), ("us", "(?:us|uses|i)"), ("(?<!s)s", "s?")):
        if re.search(f"{ending}$", pattern):
            return re.sub(f"{ending}$", forms, pattern)
    return f"{pattern}(?:e?s)?"


def _build_letter_pattern(letter: str) -> str:
    if letter in _TRANSLITERATIONS:
        return f"(?:{letter}|{_TRANSLITERATIONS[letter]})"
    base_letter = unicodedata.normalize("NFD", letter)[0]
    return f"[{letter}{base_letter}]" if base_letter != letter and base_letter.isascii() else letter
