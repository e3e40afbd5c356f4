"""The schema of an experiment: rows of trials, each with the values that the paper published for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from wardround.study import ImageSpec, TextSpec

# The column heading and format specification of each measure. The keys are stored.
MEASURES = {
    "macro_f1": ("macro-F1", ".3f"),
    "accuracy": ("accuracy", ".3f"),
    "balanced_accuracy": ("balanced accuracy", ".3f"),
    "first_macro_f1": ("round 1 macro-F1", ".3f"),
    "best_macro_f1": ("best epoch's macro-F1", ".3f"),
    "macro_f1_without_notes": ("macro-F1, notes removed", ".3f"),
    "retention": ("share of pooled macro-F1", ".2f"),
    "diversity": ("diversity", ".2f"),
    "least_diversity": ("least diversity", ".2f"),
    "active_sites": ("active sites", ".3g"),
    "epochs": ("epochs run", ".3g"),
    "state_gib": ("weights, GiB", ".3g"),
    "nominal_gib": ("nominal traffic, GiB", ".4g"),
    "serialised_gib": ("serialised, GiB", ".4g"),
    "round_seconds": ("seconds a round", ".1f"),
    "memory_gib": ("peak memory, GiB", ".2f"),
    "top1_accuracy": ("top-1 same label", ".3f"),
    "precision_at_5": ("precision@5", ".3f"),
    "top1_similarity": ("top-1 cosine", ".3f"),
}


@dataclass(frozen=True)
class Corpus:
    """A source of records: the user's table ("given"), or a data set. A generated one has `per_label` per label."""

    kind: Literal["given", "dataset-a", "dataset-b", "blood", "derma", "rsna", "diabetic"] = "given"
    per_label: int = 600


@dataclass(frozen=True, kw_only=True)
class PublicCorpus(Corpus):
    """The user's download of a public data set. The counts select a stratified subset, and None selects all."""

    class_count: int
    training_count: int | None = None
    test_count: int | None = None


@dataclass(frozen=True)
class Trial:
    """One run, apart from its seed. The field names and values are stored in the result cache's keys.

    Attributes:
        settings: The method's settings.
        procedure: "local" trains one network per site, and "centralised" one on all records, with those settings.
            "alone" is a `ZeroShotTrial`.
        alpha: The Dirichlet concentration of the label partition.
        sites_with_notes: Site indices. If set, the other sites' notes are removed.
        abort_branch: Apply `AbortBranch` to centralised training.
        start_from: A centralised trial whose weights with seed 0 replace the method's initial weights.
        small_encoders: Replace the encoders with small untrained ones.
    """

    method: str
    image: ImageSpec | None
    text: TextSpec | None
    settings: Mapping[str, Any] = field(default_factory=dict)
    procedure: Literal["federated", "local", "centralised", "retrieval", "one-shot", "alone"] = "federated"
    corpus: Corpus = Corpus()
    sites: int = 5
    alpha: float = 1.0
    sites_with_notes: tuple[int, ...] | None = None
    abort_branch: bool = False
    start_from: "Trial | None" = None
    small_encoders: bool = False

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with some fields replaced. A keyword that is not a field overrides a method setting."""
        fields = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        return replace(self, **{"settings": {**self.settings, **changes}, **fields})


@dataclass(frozen=True, kw_only=True)
class ZeroShotTrial(Trial):
    """Classification by a vision-language model. `reports` is outside the study, so only test images get one."""

    subject: str
    reports: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PublishedValue:
    """A paper's mean and standard deviation or, if `is_range`, the midpoint and half-width of its range."""

    value: float
    spread: float | None = None
    is_range: bool = False

    @classmethod
    def from_range(cls, low: float, high: float) -> Self:
        """Create the value for a result that the paper gives only as a range."""
        return cls((low + high) / 2, (high - low) / 2, is_range=True)


class Row:
    """A table row: a trial, and the paper's values by measure."""

    def __init__(self, label: str, trial: Trial, **published: PublishedValue) -> None:
        self.label = label
        self.trial = trial
        self.published = published


@dataclass(frozen=True)
class Protocol:
    """A transformation of each row's trial, with its description. `seeds`, if set, replace the experiment's."""

    name: str
    description: str
    adapt_trial: Callable[[Trial], Trial] = lambda trial: trial
    seeds: tuple[int, ...] = ()


@dataclass(frozen=True)
class Experiment:
    """A table or figure of a paper. Its rows use the paper's settings, which `reduced` scales down for a CPU.

    Attributes:
        curve: A measure to plot by round or epoch.
        partition_row: The label of the row whose partition is plotted.
        pooled_row: The label of the row that is the denominator of `retention`.
        shows_cases: Append the first row's test images and reports to the Markdown file.
        scatter: The x and y measures of a panel with one series per α.
    """

    name: str
    title: str
    rows: tuple[Row, ...]
    measures: tuple[str, ...]
    full: Protocol
    reduced: Protocol
    seeds: tuple[int, ...]
    remark: str = ""
    curve: str | None = None
    partition_row: str | None = None
    pooled_row: str | None = None
    shows_cases: bool = False
    scatter: tuple[str, str] | None = None


@dataclass(frozen=True)
class TrialResult:
    """The result of one trial with one seed. The field names are stored as JSON keys.

    Attributes:
        steps: The measures after each round or epoch.
        parts: The measures of each label.
        partition: Each site's count of each label.
        run: A federation's entry in the format of results.json.
    """

    measures: dict[str, float]
    steps: list[dict[str, float]] = field(default_factory=list)
    parts: dict[str, dict[str, float]] = field(default_factory=dict)
    partition: dict[str, dict[str, int]] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
