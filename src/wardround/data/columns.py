"""Resolve which column of a table has each role: image, label, text, patient, split or site."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from wardround.errors import DataError, format_list
from wardround.study import Columns, normalize_label

# For each role, groups of default names, in decreasing priority. A site column is never guessed.
DEFAULT_COLUMN_NAMES = {
    "image": (
        "image img image_path img_path image_file image_filename path file_path file filename",
        "image_id img_id image_name image_index",
    ),
    "label": ("label", "dx diagnosis class target labels finding_labels", "finding level"),
    "text": ("note notes text clinical_note clinical_notes", "report report_text"),
    "patient": ("patient patient_id", "subject_id mrn", "lesion_id"),
    "split": ("split",),
    "site": (),
}


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for `Patient ID`, `patient_id` and `patientId`."""
    return re.sub(r"[ _.-]", "", normalize_label(name))


def is_default_name(name: str, role: str) -> bool:
    """Return whether `name` is one of `DEFAULT_COLUMN_NAMES[role]`, in any letter case or spacing."""
    return normalize_column_name(name) in map(normalize_column_name, " ".join(DEFAULT_COLUMN_NAMES[role]).split())


@dataclass(frozen=True)
class ColumnResolver:
    """Finds a table's column for each role.

    Attributes:
        source: The table's name, for messages.
        names: The table's column names.
        named_columns: The columns that the caller named, which must exist.
        hints: The study's or the model's column names, used if the table has them.
        pinned_patient: The patient column that the site enrolled with.
    """

    source: str
    names: Sequence[str]
    named_columns: Columns
    hints: Columns
    pinned_patient: str | None = None

    def find_named_patient(self) -> str | None:
        """Return the patient column that the site itself chose, in this call or at enrolment."""
        if self.named_columns.patient is not None:
            return self.require_column(self.named_columns.patient, "patient")
        return self.match_column(self.pinned_patient) if self.pinned_patient else None

    def find_column(self, role: str) -> str | None:
        """Return the column for `role`: the named one, else the hinted one, else one with a default name."""
        if (name := getattr(self.named_columns, role)) is not None:
            return self.require_column(name, role)
        hint = getattr(self.hints, role)
        # A hint of one column for both image and patient does not apply to a table that has separate columns.
        if (
            hint
            and hint == self.hints.image == self.hints.patient
            and (role == "patient" or self.find_by_default_name(role))
        ):
            hint = None
        hinted_column = self.match_column(hint) if hint else None
        # Hints come from another site's table, and a wrong patient column would silently weaken the privacy guarantee.
        if (
            role == "patient"
            and hinted_column
            and (default_column := self.find_by_default_name(role)) not in (None, hinted_column)
        ):
            raise DataError(
                f"The study suggests {hinted_column!r} as the patient column of {self.source}, which also has "
                f"{default_column!r}. Choose with --patient."
            )
        return hinted_column or self.find_by_default_name(role)

    def require_column(self, name: str, role: str) -> str:
        """As `match_column`, but raise if there is none. `role` is the option that the message names."""
        if column := self.match_column(name):
            return column
        raise DataError(f"{self.source} has no column {name!r}. {self.format_remedy(role)}")

    def match_column(self, name: str) -> str | None:
        """Return the column called `name`. An exact match takes precedence over another letter case or spacing."""
        matches = [column for column in self.names if column == name] or self._filter_by_keys(
            {normalize_column_name(name)}
        )
        if len(matches) > 1:
            raise DataError(f"{self.source} has {len(matches)} columns named {name!r}. Rename all but one.")
        return matches[0] if matches else None

    def find_by_default_name(self, role: str) -> str | None:
        for group in DEFAULT_COLUMN_NAMES[role]:
            matches = self._filter_by_keys(set(map(normalize_column_name, group.split())))
            if len(set(matches)) > 1:
                raise DataError(
                    f"{self.source} has several columns that could be the {role}: {format_list(matches)}. "
                    f"Choose with --{role}."
                )
            if matches:
                return self.match_column(matches[0])
        return None

    def format_remedy(self, role: str) -> str:
        return f"Its columns are {format_list(self.names, 50)}. Name the {role} column with --{role}."

    def _filter_by_keys(self, keys: set[str]) -> list[str]:
        return [column for column in self.names if column and normalize_column_name(column) in keys]
