"""The schemas of an evaluation and of results.json. Every field name is a stored key."""

from typing import Any, Literal

from pydantic import Field

from wardround.evaluation.intervals import Metric
from wardround.evaluation.metrics import Scores
from wardround.study import FrozenConfig, ImageSpec, PrivacyLevel, TextSpec

type ResultsKind = Literal["simulation", "federation", "site"]

# The default of a field whose key is absent from the JSON unless it has a value.
OMITTED: Any = Field(default=None, exclude_if=lambda value: value is None)


class SetScores(FrozenConfig):
    """Label sets' coverage, overall and in `labels` per label; their mean `size`; and the fraction that is `empty`."""

    coverage: Metric
    size: Metric
    empty: Metric
    labels: dict[str, Metric]


class SiteComparison(FrozenConfig):
    """The metrics of a site's own model (`alone`), the `shared` one and the `adapted` one, on its held-out patients.

    Attributes:
        ahead: The shared model's gain over `alone`.
        adapted_ahead: The adapted model's gain over `alone`. Its "log_loss" is the reduction, so higher is better.
    """

    records: int
    patients: int
    shared: dict[str, float | None]
    alone: dict[str, float | None]
    ahead: dict[str, Metric]
    adapted: dict[str, float | None] | None = OMITTED
    adapted_ahead: dict[str, Metric] | None = OMITTED


class Evaluation(FrozenConfig):
    """The scores of a model at one site, or pooled over `sites`.

    Attributes:
        scores: Of the model as it was given, before any new calibration.
        held_out: False if the model may have been trained on these patients.
        groups: At one site: the scores by column and value.
        sets: Of the model's label sets. If pooled, of the new sets, cross-fitted on two halves of the patients.
        unfamiliar: At one site: the fraction of images flagged as out of distribution.
        calibrated_error: If pooled: the cross-fitted calibration error at the new temperature.
        own_patients: At one site: the site's own, the shared and the adapted model on the same patients.
    """

    scores: Scores
    held_out: bool = True
    sites: tuple[str, ...] = ()
    privacy: str | None = None
    groups: dict[str, dict[str, Scores]] = Field(default_factory=dict)
    sets: SetScores | None = None
    unfamiliar: Metric | None = None
    calibrated_error: Metric | None = None
    own_patients: SiteComparison | None = OMITTED


class CostSummary(FrozenConfig):
    """Bytes over all sites and rounds, time and peak memory. None means not measured."""

    bytes_up: int | None = None
    bytes_down: int | None = None
    seconds: float | None = None
    peak_memory_bytes: int | None = None


class RunResult(CostSummary):
    """One trained model's scores and costs.

    Attributes:
        method: The method's name, or that of a control ("local" or "pooled") that was `trained_with` it.
        site: The only site that a "local" run trained on.
        rounds: Per round: `round`, `seconds`, and whatever the method and the scoring recorded.
        part: True for a single-modality ablation of another run.
        same_as_shared: True for a "pooled" run that equals the shared model and so was not trained again.
        main: Whether the report is about this run.
        ahead: The main run's metrics minus this run's.
    """

    method: str
    trained_with: str
    modalities: list[str]
    seed: int
    sites: int
    alpha: float | None = None
    site: str | None = None
    privacy: PrivacyLevel
    epsilon: float | None
    delta: float | None
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    metrics: dict[str, Metric]
    drowned: list[str]
    confusion: list[list[int]] | None
    rounds: list[dict[str, Any]] = Field(default_factory=list)
    part: bool | None = OMITTED
    same_as_shared: bool | None = OMITTED
    main: bool | None = OMITTED
    ahead: dict[str, Metric] | None = OMITTED
    own_patients: SiteComparison | None = OMITTED


class CalibrationSummary(FrozenConfig):
    """`folder` is the directory of the calibrated copy, if the main model is saved without calibration."""

    temperature: float
    coverage: float | None
    assured: list[str]
    flags_unfamiliar: bool
    folder: str | None = OMITTED


class ReportCounts(FrozenConfig):
    """How many images did and did not get a generated report."""

    written: int
    refused_or_empty: int


class DataSummary(FrozenConfig):
    """The labels, the sites and, except in a federation's results, the counts of records and patients.

    `patients_by_site` has each site's count of training patients per label, and `patients_at_site` its total.
    """

    labels: list[str]
    multi_label: bool
    adapted: bool
    simulated_private: bool = False
    sites: list[str]
    site: str | None = OMITTED
    training_records: int | None = OMITTED
    training_patients: int | None = OMITTED
    test_records: int | None = OMITTED
    has_patient_ids: bool | None = OMITTED
    patients_at_site: dict[str, int] | None = OMITTED
    patients_by_site: dict[str, list[int]] | None = OMITTED
    reports: ReportCounts | None = OMITTED
    partition: str | None = OMITTED
    synthetic: bool | None = OMITTED


class ProblemSummary(FrozenConfig):
    """One kind of problem that validation found, in `count` rows."""

    severity: str
    kind: str
    count: int
    summary: str


class NoteSummary(FrozenConfig):
    """The accuracy of text-only baselines on `notes` rows, and the number of notes that state their label."""

    notes: int
    text_only: float
    text_only_masked: float
    majority: float
    uses_encoder: bool = False
    stating_label: int
    with_note: int


class CheckSummary(FrozenConfig):
    """The publishable outcome of validating the data."""

    rows: int
    records: int
    skipped: int
    problems: list[ProblemSummary]
    notes: NoteSummary | None
    split: str


class EncoderSummary(FrozenConfig):
    """The study's pretrained encoders, with local paths reduced to their last component."""

    image: ImageSpec | None = OMITTED
    text: TextSpec | None = OMITTED


class Provenance(FrozenConfig):
    """What it takes to repeat a run. `study`, `model` and `data` are fingerprints."""

    date: str
    study: str
    model: str
    settings: dict[str, Any]
    python: str
    system: str
    libraries: dict[str, str]
    command: str | None = OMITTED
    data: str | None = OMITTED


class Results(FrozenConfig):
    """The content of results.json. It holds no note, image, path or patient id."""

    format: Literal[1] = 1
    wardround: str
    kind: ResultsKind
    runs: list[RunResult]
    evaluation: Evaluation | None
    calibration: CalibrationSummary | None
    data: DataSummary
    evaluation_costs: CostSummary | None
    checks: CheckSummary | None
    encoders: EncoderSummary
    repeat: Provenance
