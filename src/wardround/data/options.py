"""The options and the purpose with which a site's data is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from wardround.storage import PathLike
from wardround.study import Columns

if TYPE_CHECKING:
    import pandas as pd

type DataSource = PathLike | pd.DataFrame

NO_COLUMNS = Columns()
# The value of `Columns.text` for `text=""`, which omits the notes. Ledgers store it.
NO_TEXT = ("",)


class DataKeywords(TypedDict, total=False):
    """The keywords of every public function that reads data. An omitted column is found by a hint or default name.

    Attributes:
        image: The column of image paths or ids.
        label: The label column, or one 0/1 indicator column per label.
        uncertain: How an indicator of -1 is read: "present" or "absent".
        label_map: The site's label spellings mapped to the study's, as a mapping or as "LOCAL=STUDY" strings.
        text: The note column or columns. "" omits the notes.
        patient: The column of patient ids.
        one_row_per_patient: Declares that each row without an id is a different patient.
        split: The column of train, val and test.
        site: The column of site names.
        image_root: The directory that image paths are relative to; by default the table's.
        skip_bad_rows: Omit invalid rows instead of raising.
    """

    image: str | None
    label: str | Iterable[str] | None
    uncertain: str | None
    label_map: Mapping[Any, Any] | Iterable[str] | None
    text: str | Iterable[str] | None
    patient: str | None
    one_row_per_patient: bool
    split: str | None
    site: str | None
    image_root: PathLike | None
    skip_bad_rows: bool


@dataclass(frozen=True)
class DataOptions:
    """The validated form of `DataKeywords`.

    Attributes:
        columns: The columns that the caller named, which must exist, and the options that apply to their cells.
        image_root: The directory that image paths are relative to; None for the table's.
        skip_bad_rows: Whether invalid rows are omitted instead of raising.
        pinned_patient: The patient column that the site enrolled with. It overrides hints if the table has it.
    """

    columns: Columns = NO_COLUMNS
    image_root: Path | None = None
    skip_bad_rows: bool = False
    pinned_patient: str | None = None

    @classmethod
    def from_keywords(cls, **keywords: Unpack[DataKeywords]) -> Self:
        """Validate a public function's keywords. An unknown keyword or an invalid value raises `WardroundError`."""
        fields: dict[str, Any] = dict(keywords)
        image_root, skip_bad_rows = fields.pop("image_root", None), fields.pop("skip_bad_rows", False)
        root = None if image_root is None else Path(image_root).expanduser()
        return cls(Columns.from_keywords(**fields), root, bool(skip_bad_rows))

    def replace_columns(self, **fields: object) -> Self:
        """Return a copy in which some fields of `columns` have new values."""
        return replace(self, columns=self.columns.model_copy(update=fields))


DEFAULT_OPTIONS = DataOptions()


class Purpose(Enum):
    """What the data is loaded for, which selects the columns to read and the checks to run."""

    TRAINING = auto()
    # Training whose output leaves the site at the `private` level: adds the conditions of the per-patient guarantee.
    RELEASE = auto()
    # Scoring a model: no check of what could be learned from the data.
    EVALUATION = auto()
    # Evaluation whose counts leave the site at the `private` level.
    EVALUATION_RELEASE = auto()
    # Keeps every row, and reads no label, patient, split or site.
    PREDICTION = auto()
    # As prediction, but reads those four columns where they exist, without validating them.
    EXPLANATION = auto()
    # Drafting a study: as training, but only the table is checked unless `skip_bad_rows` is set.
    DRAFTING = auto()

    @property
    def reads_labels(self) -> bool:
        return self is not Purpose.PREDICTION

    @property
    def requires_labels(self) -> bool:
        return self not in (Purpose.PREDICTION, Purpose.EXPLANATION)

    @property
    def is_training(self) -> bool:
        return self in (Purpose.TRAINING, Purpose.RELEASE, Purpose.DRAFTING)

    @property
    def is_release(self) -> bool:
        return self in (Purpose.RELEASE, Purpose.EVALUATION_RELEASE)
