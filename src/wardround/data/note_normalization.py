"""The canonical form of a masked note, in which a removed label leaves no trace.

A label comes with syntax: a full stop, brackets, a bullet, a conjunction, the next item's number and letter case.
Which of these a note would have had without the label cannot be known, so they are removed from every note.

Studies of format 2 are trained on this output. Changing it changes their models' predictions, and needs a new format.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

# Stands for a label word until the syntax around it has been resolved. A private-use character, so no part of a word.
PLACEHOLDER = "\ue000"
MAX_HEADING_WORDS = 3

CONJUNCTIONS = frozenset({"and", "or", "nor", "und", "oder", "et", "ou"})

# A clause such as "final diagnosis" or "clinical history" only introduces what follows, and is removed from every note.
SECTION_NOUNS = frozenset(
    """
    diagnosis diagnoses dx ddx differential impression impressions assessment conclusion conclusions finding findings
    result results history hx indication problem problems summary note notes comment comments label
    diagnose diagnosen diagnostic diagnóstico diagnosi befund beurteilung 诊断 診断
    """.split()  # noqa: SIM905
)
SECTION_MODIFIERS = frozenset(
    """
    final working primary secondary main principal provisional preliminary admission admitting discharge clinical
    radiological differential
    """.split()  # noqa: SIM905
)

# Words that assert or deny a label and say nothing else. A clause of only these and labels is removed whole.
ASSERTION_WORDS = (SECTION_NOUNS | SECTION_MODIFIERS) | frozenset(
    """
    a an the this it there he she patient pt is are was were has have had be been of for with without to as by in out
    no not yes also plus vs versus both either neither most likely probable probably possible possibly suspected
    suspect suspicion suspicious presumed query confirmed proven known diagnosed tested positive negative present
    absent excluded rule ruled evidence sign signs case consistent compatible suggestive suggests keeping due
    r/o c/w h/o s/p w/o e.g. i.e. y o e 和 或 及 と
    """.split()  # noqa: SIM905
)

Separator = Literal["paragraph", "line", "sentence", "colon", "open", "close", "semicolon", "dash", "comma", "and"]

_SEPARATOR_PATTERNS: dict[Separator, str] = {
    "paragraph": r"\n[^\S\n]*\n",
    "line": r"[\n\r\v\f\u2028\u2029]",
    "sentence": r"[.!?…。！？؟।]",
    "colon": r"[:：=]",
    "open": r"[(\[{（【]",
    "close": r"[)\]}）】]",
    "semicolon": r"[;；|\t]",
    "dash": r"[\u2012-\u2015→]|(?<!\S)-|-(?!\S)|--",
    "comma": r"[,，、،•·]",
    "and": r"[/\\&+]",
}
_LINE_BREAK = "\u2028"  # unlike "\n", it makes no paragraph break beside another line break
_DIAGNOSIS_HEADING = re.compile(
    rf"\b(?:(?:{'|'.join(sorted(SECTION_MODIFIERS))}) ){{0,3}}(?:diagnos[ie]s|dx|impression) ?:"
)
_LIST_MARKER = re.compile(
    r"(?<![^\s:;,])(?:#(?=\d)|[(\[])?(?P<ordinal>\d{1,2}(?!\d)|[a-z](?=[.)\]]+\s)|[ivx]{2,4}(?=[.)\]]+\s))"
    r"(?:(?:[.:、]?[)\]]|[.:、])(?!\d)| [-–](?= \D)|(?:(?<=#\d)|(?<=#\d\d))(?= ))(?=[^\S\n]*\S)"
)
_ORDINAL_SEQUENCES = (
    tuple(map(str, range(1, 100))),
    tuple("abcdefghijklmnopqrstuvwxyz"),
    ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii"),
)


@dataclass(frozen=True)
class _Clause:
    """The `words` between two runs of separators. `before` and `after` hold the kinds of separator in those runs."""

    words: list[str]
    before: frozenset[str]
    after: frozenset[str]

    @property
    def is_assertion(self) -> bool:
        return all(word == PLACEHOLDER or word in ASSERTION_WORDS for word in self.words)

    @property
    def is_section_heading(self) -> bool:
        return self.words[-1] in SECTION_NOUNS and SECTION_MODIFIERS.issuperset(self.words[:-1])

    @property
    def is_heading(self) -> bool:
        return "colon" in self.after and len(self.words) <= MAX_HEADING_WORDS and PLACEHOLDER not in self.words


def normalize_note(note: str) -> str:
    """Reduce a note to its words, without the labels and whatever only introduced them.

    Args:
        note: Free text in which each label word has been replaced by `PLACEHOLDER`.

    Returns:
        Lower-case words joined by single spaces, or "" if none remain. Numbers keep their signs and decimal points.
    """
    text = _DIAGNOSIS_HEADING.sub(_LINE_BREAK, _remove_list_markers(note.lower()))
    return " ".join(word for word in _select_words(_split_clauses(text)) if word != PLACEHOLDER)


def _remove_list_markers(text: str) -> str:
    """Replace each "1.", "(b)" or "iii)" that numbers a list by a line break. The number in "grade 2." stays."""
    remaining_ordinals: tuple[str, ...] = ()

    def replace_marker(match: re.Match[str]) -> str:
        nonlocal remaining_ordinals
        ordinal = match["ordinal"]
        previous_character = text[max(0, match.start() - 16) : match.start()].rstrip(" \t*•-")[-1:]
        if remaining_ordinals[:1] == (ordinal,):
            remaining_ordinals = remaining_ordinals[1:]
            return _LINE_BREAK
        if previous_character in "\n:.;!?" or match[0].startswith("("):
            for sequence in _ORDINAL_SEQUENCES:
                if sequence[0] == ordinal:
                    remaining_ordinals = sequence[1:]
                    return _LINE_BREAK
        return _LINE_BREAK if previous_character == "\n" and ordinal.isdigit() else match[0]

    return _LIST_MARKER.sub(replace_marker, text)


@cache
def _compile_token_pattern() -> re.Pattern[str]:
    combining_marks = "".join(c for c in map(chr, range(0x300, 0x3100)) if unicodedata.category(c).startswith("M"))
    alphanumeric = r"[^\W_\u2460-\u24ff\u2776-\u2793]"  # circled numbers are bullets
    run = rf"{alphanumeric}+(?:[{combining_marks}]+{alphanumeric}*)*"
    word_patterns = [
        rf"{PLACEHOLDER}",
        r"(?:r/o|c/w|h/o|s/p|w/o)\b|e\.g\.|i\.e\.",
        rf"(?:(?<![^\s(\[:;,=<>])[-−]?\.?(?=\d))?{run}(?:(?:['’]|(?<=\d)[.:](?=\d)){run})*",
        r"(?:(?<=\d)|(?<=\d ))[%°]",
        r"(?<![-=])[<>≤≥]=?(?= ?-?\d)|[↑↓±]",
        # "hiv+" and "protein ++" are results. The sign in "fever + cough" is a separator.
        rf"\+{{2,}}|(?<=\w)\+(?![\w{PLACEHOLDER}])|\+(?! *[\w{PLACEHOLDER}\"'“‘]|/-)",
    ]
    separators = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _SEPARATOR_PATTERNS.items())
    return re.compile(f"(?P<word>{'|'.join(word_patterns)})|{separators}")


def _split_clauses(text: str) -> list[_Clause]:
    """Split at separators and conjunctions. Other characters, such as quotes and bullets, count as spaces."""
    separator_runs: list[set[str]] = [{"paragraph"}]
    word_runs: list[list[str]] = []
    # A possessive or a result sign belongs to the label before it.
    text = re.sub(rf"{PLACEHOLDER}(?:['’]s\b|\(s\)|[↑↓]|:? ?\++(?! *[\w{PLACEHOLDER}]))", PLACEHOLDER, text)
    for match in _compile_token_pattern().finditer(text):
        kind = "and" if match[0] in CONJUNCTIONS else str(match.lastgroup)
        if kind == "word":
            if len(word_runs) < len(separator_runs):
                word_runs.append([])
            word_runs[-1].append(match[0])
        elif len(word_runs) < len(separator_runs):
            separator_runs[-1].add(kind)
        else:
            separator_runs.append({kind})
    separator_runs.append(set())
    return [
        _Clause(words, frozenset(separator_runs[index]), frozenset(separator_runs[index + 1]))
        for index, words in enumerate(word_runs)
    ]


def _select_words(clauses: list[_Clause]) -> Iterator[str]:
    """Yield the words of every clause that says more than a label.

    A heading ("cause:") and the words before a list's first label ("history of") also apply to the items after that
    label. They are deferred, and yielded only if such an item follows within their scope.
    """
    heading: list[str] = []
    heading_terminators: set[str] = set()
    prefix: list[str] = []
    follows_label = False
    for clause in clauses:
        if clause.before & heading_terminators and "colon" not in clause.before:
            heading = []
        if not clause.before <= {"comma", "and"}:
            prefix = []
        has_label = PLACEHOLDER in clause.words
        qualifies_label = follows_label and clause.before <= {"colon", "dash", "open"}  # "pneumonia: confirmed"
        follows_label = has_label and clause.is_assertion
        if follows_label:
            if not prefix and ("and" in clause.after or not clause.before <= {"comma", "and", "dash"}):
                prefix = clause.words[: clause.words.index(PLACEHOLDER)]
        elif clause.is_section_heading or (qualifies_label and clause.is_assertion):
            prefix = []
        elif clause.is_heading:
            if clause.before != {"colon"}:  # otherwise it is nested, as in "labs: crp: 5"
                heading = []
            heading += clause.words
            prefix = []
            starts_block = bool(clause.after & {"line", "paragraph"})
            heading_terminators = {"paragraph"} if starts_block else {"paragraph", "line", "sentence"}
            if "open" in clause.before:
                heading_terminators.add("close")
        else:
            yield from heading
            yield from prefix if prefix[:1] != clause.words[:1] else ()  # "no pneumonia, no fever" has its own "no"
            yield from clause.words
            heading, prefix = [], []
