"""A site's ledger: its keys, everything that it has released, and the privacy loss of its patients.

Entries are grouped by account: a study's protocol fingerprint for its training, or `build_evaluation_account` for one
evaluation. The tables store the account in the column `protocol`.
"""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, replace
from enum import StrEnum
from pathlib import Path

import numpy as np

from wardround.errors import ConfigurationError, PrivacyError, WardroundError
from wardround.privacy.accounting import compute_epsilon, compute_mu
from wardround.privacy.keys import generate_secret
from wardround.privacy.record_digests import RecordDigestSet, truncate_digests
from wardround.storage import (
    LEDGER_DIRECTORY,
    LEDGER_FILE,
    PathLike,
    create_private_directory,
    create_private_file,
    get_home_directory,
)
from wardround.study import Columns, Privacy, PrivacyLevel, Study, check_format, compute_json_digest, normalize_label

LEDGER_FORMAT = 2  # adds `pinned_columns`, and digests of canonical patient ids
LEDGER_DELTA = 1e-5  # studies may differ in δ, so totals and the cap are all stated at this one
DEFAULT_CAP = 10.0
LOCAL_TRAINING = ""  # replaces the site name for records that trained a model on this machine, with no release

# Keys are in the ledger's own file: a key that outlived its ledger would mask new data with old masks.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS cap (epsilon REAL NOT NULL);
CREATE TABLE IF NOT EXISTS secrets (
    protocol TEXT, site TEXT, round INTEGER, secret BLOB NOT NULL, PRIMARY KEY (protocol, site, round));
CREATE TABLE IF NOT EXISTS entries (
    protocol TEXT, site TEXT, round INTEGER, kind TEXT, level TEXT, budget REAL, share REAL, data TEXT, content TEXT,
    date TEXT, study_id TEXT, PRIMARY KEY (protocol, site, round, kind));
CREATE TABLE IF NOT EXISTS records (protocol TEXT, site TEXT, keys BLOB, patients BLOB, PRIMARY KEY (protocol, site));
CREATE TABLE IF NOT EXISTS trained (model TEXT PRIMARY KEY, keys BLOB, patients BLOB);
CREATE TABLE IF NOT EXISTS columns (protocol TEXT, site TEXT, named TEXT, PRIMARY KEY (protocol, site));
CREATE TABLE IF NOT EXISTS pinned_columns (protocol TEXT, site TEXT, resolved TEXT, PRIMARY KEY (protocol, site));
"""


class EntryKind(StrEnum):
    """The stored values of `LedgerEntry.kind`."""

    ENROLLMENT = "card"
    UPDATE = "update"
    RETRY = "second update"
    WITHDRAWAL = "withdrawal"


@dataclass(frozen=True)
class LedgerEntry:
    """One release. The fields are in the order of the columns of the table `entries`.

    Attributes:
        round: 0 for an enrolment.
        kind: An `EntryKind`.
        budget: The whole study's μ².
        budget_fraction: The fraction of `budget` that this release spent.
        data_digest: A digest of the records.
        content: The JSON of the enrolment, or of the update's round config.
    """

    account: str
    site: str
    round: int
    kind: str
    level: PrivacyLevel
    budget: float
    budget_fraction: float
    data_digest: str
    content: str
    date: str
    study_id: str

    @property
    def study(self) -> str:
        """The study's protocol fingerprint."""
        return _split_account(self.account)[0]

    @property
    def model(self) -> str:
        """The checksum of the evaluated model, or "" in training."""
        return _split_account(self.account)[1]

    @property
    def is_update(self) -> bool:
        """Whether this is an update, in either attempt at a round."""
        return self.kind in (EntryKind.UPDATE, EntryKind.RETRY)


@dataclass(frozen=True)
class SiteColumns:
    """A site's columns in one study. A format 1 ledger holds only those that the site named, so not `is_resolved`."""

    columns: Columns
    is_resolved: bool


def build_evaluation_account(protocol_fingerprint: str, model_checksum: str) -> str:
    """Return the account of one evaluation in a study. It has the study's full budget, for held-out patients."""
    return f"{protocol_fingerprint}/{model_checksum}"


def _split_account(account: str) -> tuple[str, str]:
    protocol_fingerprint, _, model_checksum = account.partition("/")
    return protocol_fingerprint, model_checksum


def compute_budget(privacy: Privacy) -> float:
    """Return a study's budget as μ²; 0 unless it is `private`."""
    return compute_mu(privacy.epsilon, privacy.delta) ** 2 if privacy.level == "private" else 0.0


def compute_total_epsilon(entries: Iterable[LedgerEntry]) -> float:
    """Return the ε, at `LEDGER_DELTA`, of a patient who is in each study of `entries` once.

    A study's evaluations compose sequentially. Its training composes with them in parallel, since `Ledger.add_entry`
    keeps their patients disjoint.
    """
    spent_by_account: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for entry in entries:
        spent_by_account[entry.account][entry.site] += entry.budget * entry.budget_fraction
    spent_by_phase: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for account, spent_by_site in spent_by_account.items():
        study, model = _split_account(account)
        spent_by_phase[study][bool(model)] += max(spent_by_site.values())
    return compute_epsilon(math.sqrt(sum(map(max, spent_by_phase.values()))), LEDGER_DELTA)


class Ledger:
    """The SQLite ledger in the directory `home`; see `open_ledger`. `digests` are records' content digests."""

    def __init__(self, connection: sqlite3.Connection, home: Path) -> None:
        self._connection, self.home = connection, home

    @property
    def cap(self) -> float:
        """The maximum total ε of a patient."""
        row = self._connection.execute("SELECT epsilon FROM cap").fetchone()
        return row[0] if row else DEFAULT_CAP

    def set_cap(self, epsilon: float) -> None:
        """Set the maximum total ε of a patient."""
        if not 0 <= epsilon < math.inf:
            raise ConfigurationError(f"The cap must be a number of 0 or more, not {epsilon}. Correct --cap.")
        with self.transaction():
            self._connection.execute("DELETE FROM cap")
            self._connection.execute("INSERT INTO cap VALUES (?)", (epsilon,))

    def list_entries(
        self, *, study: str | None = None, account: str | None = None, site: str | None = None
    ) -> list[LedgerEntry]:
        """Return the entries that match every given filter, oldest first.

        Args:
            study: A protocol fingerprint, which selects the study's training and all its evaluations.
            account: Selects the training or one evaluation.
            site: A site's exact name.
        """
        entries = (LedgerEntry(*row) for row in self._connection.execute("SELECT * FROM entries ORDER BY rowid"))
        return [
            entry
            for entry in entries
            if study in (None, entry.study) and account in (None, entry.account) and site in (None, entry.site)
        ]

    def list_related_entries(self, site: str, digests: Iterable[bytes] = ()) -> list[LedgerEntry]:
        """Return the entries with this site's name or with one of these records, so that renaming resets nothing."""
        overlaps, name = self.compute_overlaps(digests), normalize_label(site)
        return [
            entry
            for entry in self.list_entries()
            if normalize_label(entry.site) == name or (entry.account, entry.site) in overlaps
        ]

    def get_record_digests(self, site: str) -> list[bytes]:
        """Return the truncated digests of all records that `site` has released."""
        rows = self._connection.execute("SELECT keys FROM records WHERE site = ?", (site,))
        return [blob[start : start + 8] for (blob,) in rows for start in range(0, len(blob), 8)]

    def load_digest_sets(self) -> dict[tuple[str, str], RecordDigestSet]:
        """Return the released records and patients of each (account, site)."""
        rows = self._connection.execute("SELECT protocol, site, keys, patients FROM records")
        return {(account, site): RecordDigestSet.deserialize(*blobs) for account, site, *blobs in rows}

    def compute_overlaps(self, digests: Iterable[bytes]) -> dict[tuple[str, str], float]:
        """Return, for each (account, site) that has released some of these records, the fraction of them."""
        unique = np.unique(truncate_digests(digests))
        counts = {owner: np.isin(unique, released.keys).sum() for owner, released in self.load_digest_sets().items()}
        return {owner: count / len(unique) for owner, count in counts.items() if count}

    def check_cap(self, account: str, site: str, digests: Iterable[bytes], budget: float, *, enrolling: bool) -> None:
        """Reject a release if spending the account's whole `budget` (μ²) would exceed the cap.

        Args:
            account: The key of the release's entries in the ledger.
            site: The site's name.
            digests: The digests of the release's records, which identify related entries.
            budget: The account's total μ².
            enrolling: Count unfinished studies in full too, so that the cap stops none of them halfway.
        """
        others = [entry for entry in self.list_related_entries(site, digests) if entry.account != account]
        if enrolling:
            withdrawn = {entry.account for entry in others if entry.kind == EntryKind.WITHDRAWAL}
            others = [entry for entry in others if entry.account in withdrawn or entry.model] + [
                replace(entry, budget_fraction=1.0)
                for entry in others
                if entry.kind == EntryKind.ENROLLMENT and entry.account not in withdrawn
            ]
        planned = LedgerEntry(account, site, 0, "", "private", budget, 1.0, "", "", "", "")
        if budget > 0 and (epsilon := compute_total_epsilon([*others, planned])) > self.cap * (1 + 1e-9):
            raise PrivacyError(
                f"With this site's other releases, this would bring the patients of {site!r} to ε = "
                f"{epsilon:.2f}, past this site's cap of {self.cap:g}. Nothing was released. Agree a smaller ε, leave "
                "an unfinished study with `wardround withdraw`, or have your privacy officer raise the cap with "
                "`wardround ledger --cap`."
            )

    def get_site_columns(self, account: str, site: str) -> SiteColumns | None:
        """Return the columns that a site uses in a study, or None if it has not yet used any."""
        for table, is_resolved in (("pinned_columns", True), ("columns", False)):
            query = f"SELECT * FROM {table} WHERE (protocol, site) = (?, ?)"
            if row := self._connection.execute(query, (account, site)).fetchone():
                return SiteColumns(Columns.model_validate_json(row[2]), is_resolved)
        return None

    def pin_columns(self, account: str, site: str, resolved: Columns) -> None:
        """Store the columns that a site's records were read with, so that the study's hints no longer apply."""
        self._connection.execute(
            "INSERT OR REPLACE INTO pinned_columns VALUES (?, ?, ?)", (account, site, resolved.model_dump_json())
        )

    def get_or_create_secret(self, account: str, site: str, round_number: int) -> bytes:
        """Return a round's secret. That of round 0 is the site's key for the study; the others seed the noise."""
        key = (account, site, round_number)
        self._connection.execute("INSERT OR IGNORE INTO secrets VALUES (?, ?, ?, ?)", (*key, generate_secret()))
        query = "SELECT secret FROM secrets WHERE (protocol, site, round) = (?, ?, ?)"
        return self._connection.execute(query, key).fetchone()[0]

    def add_entry(self, entry: LedgerEntry, digests: Collection[bytes], patients: Collection[str] = ()) -> None:
        """Record a release of these records and patient ids. Call it in a transaction, before the release is sent."""
        owner = (entry.account, entry.site)
        if entry.level == "private":
            self._check_phases_disjoint(entry, digests, patients)
        self._connection.execute(f"INSERT OR REPLACE INTO entries VALUES ({', '.join('?' * 11)})", astuple(entry))
        released = self.load_digest_sets().get(owner, RecordDigestSet.create()) | RecordDigestSet.create(
            digests, patients
        )
        self._connection.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", (*owner, *released.serialize()))

    def record_local_training(self, model_checksum: str, digests: RecordDigestSet) -> None:
        """Store the records of a model that was trained on this machine, with no release."""
        query = "INSERT OR REPLACE INTO trained VALUES (?, ?, ?)"
        self._connection.execute(query, (model_checksum, *digests.serialize()))

    def find_participations(self, study: Study) -> set[tuple[str, str]]:
        """Return each (account, site name) under which this ledger has trained in a model's study."""
        # A model's study always pins its encoders' weights, and a hand-written one may not.
        unpinned = study.replace(
            **{name: spec.model_copy(update={"weights": None}) for name, spec in study.encoders.items()}
        )
        accounts = (study.protocol_fingerprint, unpinned.protocol_fingerprint)
        return {
            (entry.account, entry.site)
            for entry in self.list_entries()
            if not entry.model and (entry.account in accounts or "" != entry.study_id == study.id)
        }

    def get_training_digests(self, model_checksum: str, study: Study) -> dict[str, RecordDigestSet]:
        """Return a model's known training records, by site name or under `LOCAL_TRAINING`."""
        digest_sets = self.load_digest_sets()
        by_site: dict[str, RecordDigestSet] = defaultdict(RecordDigestSet.create)
        for account, site in self.find_participations(study):
            by_site[site] |= digest_sets[account, site]
        for row in self._connection.execute("SELECT keys, patients FROM trained WHERE model = ?", (model_checksum,)):
            by_site[LOCAL_TRAINING] = RecordDigestSet.deserialize(*row)
        return dict(by_site)

    def get_account_directory(self, account: str, site: str) -> Path:
        """Return the directory for a site's sent updates and client state, creating it if necessary."""
        return create_private_directory(
            create_private_directory(self.home / LEDGER_DIRECTORY) / compute_json_digest([account, site])[:24]
        )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Lock out other processes, and commit all changes or none."""
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def _check_phases_disjoint(self, entry: LedgerEntry, digests: Collection[bytes], patients: Collection[str]) -> None:
        """Reject a patient in both a study's training and its evaluations, which would spend its ε twice."""
        lacks_ids = len(digests) > 0 and not RecordDigestSet.create(patients=patients).has_patients
        other_phase = "training" if entry.model else "evaluation"
        for (account, site), released in self.load_digest_sets().items():
            study, model = _split_account(account)
            if study != entry.study or bool(model) == bool(entry.model):
                continue
            is_same_site = normalize_label(site) == normalize_label(entry.site)  # ids are local to a site
            if released.contains_records(digests).any() or (
                is_same_site and released.contains_patients(patients).any()
            ):
                raise PrivacyError(
                    f"Some of these patients were in this study's {other_phase}, and would pay its ε twice. Nothing "
                    "was released. Keep training and held-out patients apart, with a split column."
                )
            if is_same_site and lacks_ids and released.has_patients:
                raise PrivacyError(
                    f"The records of this study's {other_phase} had patient ids, and these do not, so nothing shows "
                    "that they are other patients. Nothing was released. Add their ids, and name the column with "
                    "--patient."
                )


@contextmanager
def open_ledger(home: PathLike | None = None) -> Iterator[Ledger]:
    """Open or create the ledger in the directory `home`, by default WARDROUND_HOME."""
    directory = create_private_directory(Path(home).expanduser() if home else get_home_directory())
    path = create_private_file(directory / LEDGER_FILE)
    try:
        with closing(sqlite3.connect(path, timeout=600, isolation_level=None)) as connection:
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            check_format(version, LEDGER_FORMAT, path)
            if version < LEDGER_FORMAT:  # each format only adds tables
                connection.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {LEDGER_FORMAT}; COMMIT")
            yield Ledger(connection, directory)
    except sqlite3.DatabaseError as error:
        raise WardroundError(
            f"The ledger {path} cannot be used ({error}), so nothing is released. Check the disk, or restore the "
            "ledger from its newest backup."
        ) from error
