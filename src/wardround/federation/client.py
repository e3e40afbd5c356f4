"""A site's side of one phase. The ledger decides what may be released, and prevents two versions of one release."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from wardround.captioning.configuration import check_report_privacy
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import PrivacyError, ProtocolError, format_list
from wardround.federation.messages import RoundConfig, StateMessage, parse_round_configs
from wardround.federation.phases import Phase
from wardround.federation.updates import create_enrollment, create_update
from wardround.log import get_logger
from wardround.methods.protocol import Site
from wardround.models.classifier import Tensors
from wardround.privacy.enrollment import check_remaining_sites, check_roster, get_enrollment
from wardround.privacy.keys import SiteKeys
from wardround.privacy.ledger import EntryKind, Ledger, LedgerEntry, compute_budget
from wardround.privacy.release import check_within_budget
from wardround.privacy.withdrawal import Withdrawal, check_withdrawn
from wardround.serialization import TensorFile
from wardround.study import Enrollment, PrivacyLevel, normalize_label

logger = get_logger(__name__)

LEVELS = get_args(PrivacyLevel)  # strongest first
NEW_STUDY_REMEDY = "agree a new study (`wardround init`), which has a budget of its own"
CLIENT_STATE_KIND = "memory"  # stored: the file's kind and the prefix of its name


class SiteClient:
    """Creates a site's releases, and records each in the ledger before returning it.

    An `approve` callback runs after the policy checks and before any computation, and raises to refuse.

    Args:
        phase: The phase to take part in.
        name: The site's name.
        ledger: The site's ledger.
        presence_check: Whether the coordinator checks which sites are connected before it requests round 1, and may
            start without the others.
    """

    def __init__(self, phase: Phase, name: str, ledger: Ledger, *, presence_check: bool = False) -> None:
        self.phase, self.study, self.name, self.ledger = phase, phase.study, name, ledger
        self._presence_check = presence_check
        self._is_masked = self.study.privacy.level != "open"

    def enroll(self, dataset: EncodedDataset, approve: Callable[[], None]) -> Enrollment:
        """Return the site's enrolment. Repeated calls return the same one."""
        check_report_privacy(dataset.study.reports, self.study.privacy)
        history = self._load_history()
        for entry in history:
            if entry.kind == EntryKind.ENROLLMENT:
                self._check_same_data([entry], dataset)
                logger.warning(
                    "%s has already enrolled in this study. This is the same card, and costs nothing.", self.name
                )
                return Enrollment.model_validate_json(entry.content)
        self._check_release_allowed(dataset, enrolling=True)
        approve()
        enrollment, fraction = create_enrollment(self.phase.method, Site(self.name, dataset), self._load_keys())
        with self.ledger.transaction():
            self._record_release(history, dataset, 0, EntryKind.ENROLLMENT, fraction, enrollment.model_dump_json())
        return enrollment

    def create_update(
        self,
        dataset: EncodedDataset,
        previous: StateMessage,
        approve: Callable[[RoundConfig], None],
        without: tuple[str, ...] = (),
        withdrawals: Iterable[Withdrawal] = (),
    ) -> TensorFile:
        """Return the site's update. Unless the study is `open`, it is computed once and repeated calls return it.

        Args:
            dataset: The site's records for this phase.
            previous: The state that the round starts from.
            approve: Receives the round's config.
            without: The sites that the coordinator asks to exclude.
            withdrawals: Their signed withdrawals, which the `masked` level requires.
        """
        check_report_privacy(dataset.study.reports, self.study.privacy)
        history, round_number = self._load_history(), previous.state.round + 1
        all_entries = self.phase.list_prior_entries(self.ledger, self.name) + history
        self._check_enrolled(all_entries, round_number)
        config, dropped = self._resolve_round_config(previous, all_entries, without, withdrawals)
        updates = [entry for entry in history if entry.is_update]
        kind = EntryKind.RETRY if dropped else EntryKind.UPDATE
        path = self._get_path(kind, round_number)
        if self._is_masked:
            self._check_same_data(updates, dataset)
            self._check_consistent(updates, config, kind)
            if any((entry.round, entry.kind) == (round_number, kind) for entry in updates):
                message = "%s has already answered round %d. This is the same file, and costs nothing."
                logger.warning(message, self.name, round_number)
                if not path.is_file():
                    raise ProtocolError(
                        f"The stored update for round {round_number} is missing from {self.ledger.home}. Send the "
                        "file that was written then."
                    )
                return TensorFile.read(path, "update")

        self._check_release_allowed(dataset, enrolling=False)
        approve(config)
        site = Site(self.name, dataset, self._load_client_state(previous.state.round))
        keys = self._load_keys() if self.study.roster else None
        secret = self.ledger.get_or_create_secret(self.phase.account, self.name, round_number)
        result = create_update(self.phase, config, previous.state, site, keys, secret, len(dropped))
        # The first attempt's reserve variance covers a second attempt, so a round is charged once.
        fraction = 0.0 if any(entry.round == round_number for entry in updates) else result.budget_fraction
        with self.ledger.transaction():
            self._record_release(history, dataset, round_number, kind, fraction, config.model_dump_json())
            if self._is_masked:
                result.update.write(path, private=True)
            if round_number < self.phase.method.rounds:
                client_state = TensorFile(CLIENT_STATE_KIND, {}, result.client_state)
                client_state.write(self._get_path(CLIENT_STATE_KIND, round_number), private=True)
        for stale_kind, age in ((EntryKind.UPDATE, 1), (EntryKind.RETRY, 1), (CLIENT_STATE_KIND, 2)):
            self._get_path(stale_kind, round_number - age).unlink(missing_ok=True)
        return result.update

    def check_ready(self, dataset: EncodedDataset) -> None:
        """Raise now the errors that `create_update` would raise in every round."""
        check_report_privacy(dataset.study.reports, self.study.privacy)
        history = self._load_history()
        self._check_enrolled(history, 1)
        self._check_same_data([entry for entry in history if entry.is_update], dataset)
        self._check_release_allowed(dataset, enrolling=False)

    def withdraw(self) -> Withdrawal:
        """Leave the study permanently, from the first round for which this site has no update."""
        with self.ledger.transaction():
            history = self._load_history()
            if not any(entry.kind == EntryKind.ENROLLMENT for entry in history):
                raise ProtocolError(
                    f"{self.ledger.home} has no enrolment of {self.name!r} in this study to withdraw. Check --name "
                    "and WARDROUND_HOME."
                )
            round_number = 1 + max(entry.round for entry in history if entry.kind != EntryKind.WITHDRAWAL)
            if round_number > self.phase.method.rounds:
                raise ProtocolError(
                    f"{self.name!r} has already made its last update, so it cannot sign that there is none. "
                    "Run `wardround contribute` again to get the same file, and send that."
                )
            self.ledger.add_entry(self._create_entry(round_number, EntryKind.WITHDRAWAL, 0.0, "", ""), ())
        return Withdrawal.create_signed(self.study, self.name, round_number, self._load_keys())

    def _check_release_allowed(self, dataset: EncodedDataset, *, enrolling: bool) -> None:
        """Reject a lowered privacy level, the same patients twice in one aggregate, and spending above the cap."""
        level, account, digests = self.study.privacy.level, self.phase.account, dataset.content_digests
        overlaps = self.ledger.compute_overlaps(digests)
        for entry in self.ledger.list_related_entries(self.name, digests):
            if self.study.id and entry.study_id == self.study.id and LEVELS.index(level) > LEVELS.index(entry.level):
                raise PrivacyError(
                    f"{entry.site!r} joined this study at the {entry.level} level, and this copy has been lowered to "
                    f"{level}. Nothing was released. Use the study file as it was agreed, or {NEW_STUDY_REMEDY}."
                )
            has_same_name = normalize_label(entry.site) == normalize_label(self.name)
            is_duplicate = has_same_name or overlaps.get((entry.account, entry.site), 0) > 0.5
            if self._is_masked and is_duplicate and entry.account == account and entry.site != self.name:
                raise PrivacyError(
                    f"These records, or this name, are already in this study as {entry.site!r}. Counting patients "
                    "twice would weaken their protection. Nothing was released. Check the data and --name."
                )
        self.ledger.check_cap(account, self.name, digests, compute_budget(self.study.privacy), enrolling=enrolling)

    def _check_enrolled(self, entries: list[LedgerEntry], round_number: int) -> None:
        check_roster(self.study)
        own_enrollments = [
            Enrollment.model_validate_json(entry.content) for entry in entries if entry.kind == EntryKind.ENROLLMENT
        ]
        if self.study.roster and get_enrollment(self.study, self.name) not in own_enrollments:
            raise PrivacyError(
                f"The roster's card for {self.name!r} was not made with a key in {self.ledger.home}. Set "
                "WARDROUND_HOME to the directory that you enrolled with. If you did, the card is not yours: tell the "
                "other sites."
            )
        if round_number > (round_count := self.phase.method.rounds):
            raise ProtocolError(f"The study's {round_count} rounds are over. There is nothing more to send.")
        if any(entry.kind == EntryKind.WITHDRAWAL and entry.round <= round_number for entry in entries):
            raise PrivacyError(
                f"{self.name!r} has withdrawn from this study permanently. To take part, {NEW_STUDY_REMEDY}."
            )

    def _resolve_round_config(
        self,
        previous: StateMessage,
        entries: list[LedgerEntry],
        without: tuple[str, ...],
        withdrawals: Iterable[Withdrawal],
    ) -> tuple[RoundConfig, set[str]]:
        """Return the round's config and the sites that have dropped out since its first attempt.

        Only the ledger records which sites dropped out in earlier rounds, and which sites the first attempt included.
        """
        if not self._is_masked:
            return self.phase.create_round_config(previous, previous.absent), set()
        round_number = previous.state.round + 1
        earlier = parse_round_configs(entry for entry in entries if entry.round < round_number)
        already_absent = {name for config in earlier for name in config.absent}
        if set(without) - already_absent and not self._presence_check:
            self.phase.check_dropout_allowed()
        dropped = {get_enrollment(self.study, name).name for name in without} - already_absent
        if self.name in dropped:
            raise ProtocolError(f"{self.name!r} cannot contribute without itself. To leave, run `wardround withdraw`.")
        config = self.phase.create_round_config(previous, already_absent | dropped)
        check_remaining_sites(self.study, config.absent)
        attempts = parse_round_configs(entry for entry in entries if entry.round == round_number)
        if self.study.privacy.level == "masked":
            check_withdrawn(self.study, self._find_exposed_sites(config, dropped, attempts), round_number, withdrawals)
        elif self.study.format >= 2:
            # A second attempt must be among a strict subset of the first's sites, so that at most two totals can be
            # unmasked. Any other config counts as a first attempt, and `_check_consistent` allows only one.
            first_absent = set((attempts[0] if attempts else config).absent)
            dropped = set(config.absent) - first_absent if first_absent <= set(config.absent) else set()
        return config, dropped

    def _find_exposed_sites(self, config: RoundConfig, dropped: set[str], attempts: list[RoundConfig]) -> list[str]:
        """Return the sites that could be in one exact aggregate and not in another, whose difference reveals them.

        A site that the presence check excludes is in neither, provided that round 1 has one set of sites only.
        """
        if config in attempts:
            return []
        changed = {name for attempt in attempts for name in set(attempt.absent) ^ set(config.absent)}
        return sorted(changed if self._presence_check and config.round == 1 else changed | dropped)

    def _check_consistent(self, updates: list[LedgerEntry], config: RoundConfig, kind: str) -> None:
        """Reject an update whose difference from an earlier one would reveal data."""
        for entry, sent in zip(updates, parse_round_configs(updates), strict=True):
            if sent.study != config.study:
                raise PrivacyError(
                    f"{self.name!r} has contributed to this study under another roster, and totals over two rosters "
                    f"would reveal their difference. Use the earlier study file, or {NEW_STUDY_REMEDY}."
                )
            if sent.round > config.round:
                raise PrivacyError(f"{self.name!r} has already answered round {sent.round}. Give the newest --state.")
            if sent.round == config.round and sent.state != config.state:
                raise PrivacyError(
                    f"{self.name!r} has answered round {sent.round} from another state, and answers a round once. "
                    "Ask the coordinator for the state that it sent first."
                )
            if sent.round == config.round and entry.kind == kind and sent != config:
                raise PrivacyError(
                    f"{self.name!r} has already answered this round without {format_list(sent.absent)}, and this "
                    "further total would reveal too much. Finish with that update, by giving the same --without, or "
                    f"{NEW_STUDY_REMEDY}."
                )

    def _check_same_data(self, entries: list[LedgerEntry], dataset: EncodedDataset) -> None:
        if not (self._is_masked and entries):
            return
        data_digest, records = dataset.compute_data_digest(), dataset.raw_records
        if changed := next((entry for entry in entries if entry.data_digest != data_digest), None):
            may_be_regrouped = self.study.format == 1 and records.has_patient_ids and not records.has_patient_column
            explanation = (
                " If wardround 0.1.0 made that release, the table may be unchanged: files are now grouped by the "
                "patient id that they state, which changes the patients that are held out."
            )
            raise PrivacyError(
                f"The records of {self.name!r} have changed since its {changed.kind} of {changed.date[:10]} for this "
                f"study, and a second one would reveal the difference.{explanation * may_be_regrouped} Nothing was "
                f"released. Use the same records and columns as then or, to use the new ones, {NEW_STUDY_REMEDY}."
            )

    def _record_release(
        self,
        history: list[LedgerEntry],
        dataset: EncodedDataset,
        round_number: int,
        kind: EntryKind,
        budget_fraction: float,
        content: str,
    ) -> None:
        """Repeat the checks inside the caller's transaction, and add the entry."""
        if self._load_history() != history:
            raise ProtocolError(f"Another wardround process has just acted for {self.name!r}. Run this again.")
        check_within_budget(budget_fraction + sum(entry.budget_fraction for entry in history))
        self._check_release_allowed(dataset, enrolling=kind == EntryKind.ENROLLMENT)
        entry = self._create_entry(round_number, kind, budget_fraction, dataset.compute_data_digest(), content)
        self.ledger.add_entry(entry, dataset.content_digests, dataset.raw_records.get_all_patient_ids())

    def _create_entry(
        self, round_number: int, kind: EntryKind, budget_fraction: float, data_digest: str, content: str
    ) -> LedgerEntry:
        return LedgerEntry(
            account=self.phase.account,
            site=self.name,
            round=round_number,
            kind=kind,
            level=self.study.privacy.level,
            budget=compute_budget(self.study.privacy),
            budget_fraction=budget_fraction,
            data_digest=data_digest,
            content=content,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            study_id=self.study.id,
        )

    def _load_client_state(self, round_number: int) -> Tensors:
        if round_number == 0:
            return {}
        if not (path := self._get_path(CLIENT_STATE_KIND, round_number)).is_file():
            raise ProtocolError(
                f"{self.ledger.home} has no record of {self.name!r} answering round {round_number}. Use the "
                "WARDROUND_HOME and --name of that round, and the newest state; a site cannot join midway."
            )
        return TensorFile.read(path, CLIENT_STATE_KIND).tensors

    def _get_path(self, kind: str, round_number: int) -> Path:
        directory = self.ledger.get_account_directory(self.phase.account, self.name)
        return directory / f"{kind.replace(' ', '-')}-{round_number}.safetensors"

    def _load_history(self) -> list[LedgerEntry]:
        return self.ledger.list_entries(account=self.phase.account, site=self.name)

    def _load_keys(self) -> SiteKeys:
        return SiteKeys(self.ledger.get_or_create_secret(self.study.protocol_fingerprint, self.name, 0))
