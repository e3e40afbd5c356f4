"""Consent requests: what a site is told before a release, and what counts as its approval."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from wardround.encoders.dataset import EncodedDataset
from wardround.errors import PrivacyError, format_list
from wardround.federation.messages import RoundConfig, parse_round_configs
from wardround.models.model import Model
from wardround.privacy.accounting import compute_epsilon
from wardround.privacy.ledger import LOCAL_TRAINING, Ledger, LedgerEntry, compute_budget, compute_total_epsilon
from wardround.study import Study, format_fingerprint

MIN_CLASS_PATIENTS = 5  # without noise, the summary names smaller classes

GUARANTEES = {
    "private": "The coordinator can open only the total of all sites' updates, with noise that protects each patient.",
    "masked": (
        "The coordinator sees exact totals over all sites, never this site's own update. Nothing is withheld and no "
        "noise is added, so a patient's presence can be detected."
    ),
    "open": (
        "The coordinator sees this site's own update. Nothing is withheld and no noise is added, so a patient's "
        "presence can be detected, and a rare patient's features read off."
    ),
}


@dataclass(frozen=True)
class ConsentRequest:
    """A question to the site's operator.

    Attributes:
        summary: The lines that describe the release.
        question: The yes-or-no question.
        fingerprint: The study's formatted fingerprint, if the release depends on the roster.
        requires_comparison: Whether approval consists of typing another site's fingerprint, which is so for a roster
            that the site has not yet used. A coordinator can enrol its own keys under the partners' names, and only
            this comparison reveals that. `fingerprint` must then not be shown first, since it could be copied.
        is_preapproved: Whether the consent to training covers this release when no operator is at a terminal.
    """

    summary: list[str]
    question: str
    fingerprint: str = ""
    requires_comparison: bool = False
    is_preapproved: bool = False

    def check_fingerprint(self, reply: str) -> None:
        """Raise `PrivacyError` unless `reply` is the fingerprint, ignoring case, spaces and hyphens."""
        actual = re.sub(r"[\s-]", "", reply).casefold()
        if not re.fullmatch(r"[0-9a-f]{4,}", actual):
            raise PrivacyError(
                "Not approved, so nothing was written. Type the other site's fingerprint or, once you have compared "
                "them, pass --yes (in Python, yes=True)."
            )
        if actual != self.fingerprint.replace("-", ""):
            raise PrivacyError(
                "That fingerprint differs from this study file's, so nothing was written. Check it for a typing error. "
                "If there is none, the two sites have different studies or rosters: stop, and tell every site."
            )


# Raises to refuse.
type Approve = Callable[[ConsentRequest], None]


@dataclass(frozen=True)
class ConsentRequestBuilder:
    """Describes the releases of the site `name` from `dataset`, which is held out in an evaluation."""

    study: Study
    name: str
    dataset: EncodedDataset
    ledger: Ledger

    def build_enrollment_request(self) -> ConsentRequest:
        """Return the request to publish the site's enrolment."""
        contents = "The card will hold this site's name and public keys, and nothing about its patients."
        if self.study.privacy.level == "private":
            contents = (
                "The card is public. It will hold this site's name, its public keys, and its own patient count and "
                "average features, both with noise. It spends part of the study's ε. To see first which labels the "
                "noise will drown: `wardround price`."
            )
        fingerprint = f"Protocol fingerprint: {format_fingerprint(self.study.protocol_fingerprint)}"
        return ConsentRequest([*self._describe_dataset(), fingerprint, contents], "Enrol in this study?")

    def build_update_request(self, config: RoundConfig, contents: str) -> ConsentRequest:
        """Return the request to release one training update, which `contents` describes."""
        return self._build_request(self._describe_update(config, contents), "Write this update?")

    def build_study_request(
        self, config: RoundConfig, contents: str, schedule: str, site_names: tuple[str, ...]
    ) -> ConsentRequest:
        """Return the request to release every training update and one evaluation without further questions.

        Args:
            config: The config of round 1.
            contents: Describes an update.
            schedule: Says where and how often updates are sent.
            site_names: All sites according to the transport. They are shown if the study has no roster.
        """
        summary = self._describe_update(config, contents)
        if not self.study.roster:
            others = format_list([name for name in site_names if name != self.name], 100)
            summary.append(f"Other sites, as the coordinator names them: {others or 'none'}.")
        summary.append(
            f"With no further question, such a file goes to {schedule}. So does one last file, of counts that score "
            "the model on this site's held-out patients."
        )
        return self._build_request(summary + self._describe_evaluation_cost(0), "Take part in this study?")

    def build_evaluation_request(self, config: RoundConfig, contents: str, model: Model) -> ConsentRequest:
        """Return the request to release the counts that score `model`, which `contents` describes."""
        protocol = self.study.protocol_fingerprint
        evaluated = {entry.model for entry in self._list_related_entries() if entry.study == protocol}
        summary = self._describe_dataset() + self._describe_file(config, contents)
        summary += self._describe_evaluation_cost(len(evaluated - {"", model.checksum}))
        is_local_model = LOCAL_TRAINING in self.ledger.get_training_digests(model.training_checksum, model.study)
        if is_local_model:
            summary.append(
                "This model was trained on this machine, outside the study. What the file shows of the records that "
                "trained it is beyond the study's promise, and is not in the ledger."
            )
        # Training covers a site's first evaluation of the study's own model, among the sites that it approved then.
        entries = self.ledger.list_entries(study=protocol, site=self.name)
        is_preapproved = (
            any((sent.study, sent.absent) == (config.study, config.absent) for sent in parse_round_configs(entries))
            and all(entry.model in ("", model.checksum) for entry in entries)
            and (model.study.id, model.study.privacy) == (self.study.id, self.study.privacy)
            and self.name in model.sites
            and not is_local_model
        )
        return replace(self._build_request(summary, "Write these counts?"), is_preapproved=is_preapproved)

    def _build_request(self, summary: list[str], question: str) -> ConsentRequest:
        entries = self.ledger.list_entries(study=self.study.protocol_fingerprint, site=self.name)
        has_used_roster = any(sent.study == self.study.fingerprint for sent in parse_round_configs(entries))
        requires_comparison = bool(self.study.roster) and not has_used_roster
        return ConsentRequest(summary, question, format_fingerprint(self.study.fingerprint), requires_comparison)

    def _describe_update(self, config: RoundConfig, contents: str) -> list[str]:
        lines = self._describe_dataset() + self._describe_file(config, contents)
        if self.study.privacy.level == "private":
            return lines
        counts = zip(self.study.labels, self.dataset.count_patients_by_label(), strict=True)
        if small := ", ".join(f"{label} ({count})" for label, count in counts if 0 < count < MIN_CLASS_PATIENTS):
            lines.append(f"Classes of under {MIN_CLASS_PATIENTS} patients here, who are the most exposed: {small}.")
        if any(
            entry.level == "masked" and entry.round and entry.study != self.study.protocol_fingerprint
            for entry in self._list_related_entries()
        ):
            lines.append(
                "This site is in an earlier masked study. Two exact totals reveal their difference: a site or a "
                "patient that is in only one of them."
            )
        return lines

    def _describe_evaluation_cost(self, earlier_model_count: int) -> list[str]:
        privacy, model_count = self.study.privacy, earlier_model_count + 1
        if privacy.level != "private":
            return [
                "The histograms are fine enough to show each held-out record's label and probabilities, though no name."
            ] + ["Beside an earlier evaluation, the totals reveal their difference."] * bool(earlier_model_count)
        epsilon = compute_epsilon(math.sqrt(model_count * compute_budget(privacy)), privacy.delta)
        subject = f"With {model_count} models evaluated, their" if earlier_model_count else "Their"
        return [
            f"Held-out patients were in no update, and have a budget of their own. {subject} ε comes to {epsilon:.2f}."
        ]

    def _describe_file(self, config: RoundConfig, contents: str) -> list[str]:
        lines = []
        if self.study.roster:
            others = [name for name in self.study.site_names if name != self.name and name not in config.absent]
            lines.append(
                f"Other sites: {format_list(others, len(others))}. Approve only sites that you know to be real."
            )
        if config.absent:
            lines.append(f"Continuing without: {format_list(config.absent, len(config.absent))}.")
        return [*lines, f"The file will hold {contents}; no image, note, id or path."]

    def _describe_dataset(self) -> list[str]:
        study, records = self.study, self.dataset.raw_records
        size = f"{len(records):,} records of {len(set(records.patients)):,} patients"
        if study.reports:
            size += f", each with a report that {study.reports.model} generates from its image"
        elif study.text:
            size += f", {self.dataset.get_presence('text').sum():,} with a note"
        lines = [f"Site {self.name}: {size}."]
        if columns := records.columns.model_dump(exclude={"label_map"}, exclude_defaults=True):
            roles = (
                f"{role} {format_list(name if isinstance(name, tuple) else [name], 50)}"
                for role, name in columns.items()
            )
            lines.append(f"Columns: {'; '.join(roles)}.")
        if label_map := records.columns.label_map:
            lines.append(
                f"Labels read as: {format_list((f'{local}={label}' for local, label in label_map.items()), 50)}."
            )
        lines.append(f"Privacy: {study.privacy}. {GUARANTEES[study.privacy.level]}")
        if unidentified_count := int((~records.get_identified_mask()).sum()):
            lines.append(f"{unidentified_count:,} records have no patient id. Each counts as a different patient.")
        elif not records.has_patient_column:
            lines.append("Patients are identified by the images' DICOM PatientID or file names.")
        if study.privacy.level == "private":
            spent = compute_total_epsilon(self._list_related_entries())
            lines.append(f"Spent so far at this site: ε = {spent:.2f}, of a cap of {self.ledger.cap:g}.")
        return lines

    def _list_related_entries(self) -> list[LedgerEntry]:
        return self.ledger.list_related_entries(self.name, self.dataset.content_digests)
