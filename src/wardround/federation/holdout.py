"""Splitting a site's records into those that train a model and those that it has never seen."""

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from wardround.data.columns import is_default_name
from wardround.data.options import DataOptions, DataSource, Purpose
from wardround.data.records import Records
from wardround.data.splits import compute_study_hold_out
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.weights import pin_encoder_weights
from wardround.errors import DataError, PrivacyError, format_list
from wardround.log import get_logger
from wardround.models.model import Model
from wardround.models.prediction_input import check_has_input
from wardround.privacy.ledger import LOCAL_TRAINING, Ledger, open_ledger
from wardround.privacy.record_digests import RecordDigestSet
from wardround.privacy.site_columns import apply_site_columns, find_site_columns
from wardround.storage import PathLike
from wardround.study import Study, normalize_label
from wardround.validation.findings import Findings
from wardround.validation.loading import load_validated_records
from wardround.validation.locations import format_location

logger = get_logger(__name__)

ID_COLLISION_REMEDY = (
    "If they are other people whose ids only repeat those, give them ids of their own, such as with a prefix."
)


@dataclass(frozen=True, eq=False)
class HoldoutSplit:
    """A site's validated records, split for the evaluation of one model.

    Attributes:
        study: The model's study.
        held_out: (records,) whether each record is new to the model.
        id_collisions: (records,) the records that only their patient id excludes, in a table that shares no record
            with training.
    """

    findings: Findings
    study: Study
    held_out: np.ndarray
    id_collisions: np.ndarray

    def create_dataset(self, mask: np.ndarray) -> EncodedDataset:
        """Return the records under the (records,) `mask` as a separate dataset, so that no others are encoded."""
        return EncodedDataset(self.findings.records.take(mask), self.study)

    def select_scored(self, *, all_rows: bool, is_release: bool, may_be_empty: bool) -> np.ndarray:
        """Return the (records,) mask to score. If nothing is held out, a local evaluation uses `id_collisions`."""
        scored = self.held_out | all_rows
        if not (scored.any() or is_release) and self.id_collisions.any():
            logger.warning(f"Every patient id here was in training, though the records are new. {ID_COLLISION_REMEDY}")
            return self.id_collisions
        if not (all_rows or may_be_empty):
            self.check_not_empty()
        return scored

    def check_not_empty(self) -> None:
        """Raise `DataError` if no record is held out."""
        if self.held_out.any():
            return
        source = self.findings.records.source
        if self.id_collisions.any():
            raise DataError(
                f"Every patient id in {source} was in training, though the records are new, and only held-out patients "
                f"are counted for the coordinator. {ID_COLLISION_REMEDY} To send a file that counts nobody, pass "
                "--abstain."
            )
        raise DataError(
            f"Every patient in {source} was in training, or is marked for it, so scores would be optimistic. Give "
            "other patients, or hold some out of the next study with a split column or `hold_out`. To see these scores "
            "anyway, pass --all; to send a file that counts nobody, pass --abstain."
        )


def load_training_dataset(data: DataSource, study: Study, options: DataOptions) -> EncodedDataset:
    """Read and validate a site's records for local use, and return those that are not marked as test."""
    return select_training_dataset(load_validated_records(data, study, options, Purpose.TRAINING).records, study)


def select_training_dataset(records: Records, study: Study) -> EncodedDataset:
    """Return the `records` that are not marked as test, as a separate dataset so that no others are encoded."""
    held_out = records.held_out
    if held_out is None or not held_out.any():
        return EncodedDataset(records, study)
    if held_out.all():
        raise DataError(f"{records.source} marks every row as test. Mark some as train.")
    logger.warning("%s rows marked as test are left out.", f"{held_out.sum():,}")
    return EncodedDataset(records.take(~held_out), study)


def record_local_training(
    model: Model, dataset: EncodedDataset, start: Model | None = None, home: PathLike | None = None
) -> None:
    """Record in the ledger in `home` that `dataset` trained `model`, so that `evaluate` excludes those patients.

    A model that was tuned from `start` also inherits the records of that model.
    """
    with open_ledger(home) as ledger:
        inherited = ledger.get_training_digests(start.training_checksum, start.study) if start else {}
        digests = RecordDigestSet.create(dataset.content_digests, dataset.raw_records.get_all_patient_ids())
        digests |= inherited.get(LOCAL_TRAINING, RecordDigestSet.create())
        ledger.record_local_training(model.training_checksum, digests)


def load_holdout_split(
    data: DataSource,
    model: Model,
    ledger: Ledger,
    name: str | None,
    options: DataOptions,
    *,
    release_study: Study | None = None,
) -> HoldoutSplit:
    """Read and validate `data` with the site's pinned columns, then call `split_holdout`.

    Args:
        data: The site's records.
        model: The model to evaluate.
        ledger: The site's ledger, which holds its pinned columns.
        name: The site's name, if known.
        options: The caller's column options.
        release_study: The study in which the counts will be released, if any. If it is `private`, it must be the
            model's study.
    """
    study, site_columns = model.study, None
    for_release = release_study is not None and release_study.privacy.level == "private"
    if release_study and name:
        site_columns = ledger.get_site_columns(release_study.protocol_fingerprint, name)
    if release_study and for_release:
        check_model_study(model.study, release_study, "The model")
        study = release_study  # a model's column hints are outside its fingerprint
    site_columns = site_columns or find_site_columns(ledger, release_study or study, name)
    study, options = apply_site_columns(study, site_columns, options, required=("patient",) * for_release)
    purpose = Purpose.EVALUATION_RELEASE if for_release else Purpose.EVALUATION
    findings = load_validated_records(data, study.replace(hold_out=0), options, purpose)
    if release_study and for_release and name:
        check_hinted_patient_column(ledger, release_study, name, EncodedDataset(findings.records, study), options)
    return split_holdout(findings, model, ledger, name, for_release=for_release)


def check_model_study(model_study: Study, study: Study, source: str) -> None:
    """Reject a model whose study is not the site's `study`, since its study decides which records are counted."""
    if model_study.protocol_fingerprint != pin_encoder_weights(study).protocol_fingerprint:
        raise PrivacyError(
            f"{source} is of another study, which would decide how this site's records are read and held out. Nothing "
            "was released. Ask the coordinator for this study's model. To see another model's scores at this site "
            "only, run `wardround evaluate` without --out."
        )


def check_hinted_patient_column(
    ledger: Ledger, study: Study, name: str, dataset: EncodedDataset, options: DataOptions
) -> None:
    """Reject a patient column that only the study's hint selects, unless it has the ids that the site enrolled with.

    wardround 0.1.0 pinned no hinted column at enrolment, and a changed hint could split a patient into several.
    """
    records, column = dataset.raw_records, dataset.raw_records.columns.patient
    site_columns = ledger.get_site_columns(study.protocol_fingerprint, name)
    if (site_columns and site_columns.is_resolved) or options.columns.patient or not column:
        return
    if column == records.columns.image or is_default_name(column, "patient"):
        return
    enrolled = ledger.load_digest_sets().get((study.protocol_fingerprint, name))
    if enrolled is None or not enrolled.has_patients:
        return
    known_ids = enrolled.contains_patients_of(records)
    regrouped = enrolled.contains_records(dataset.content_digests) & records.get_identified_mask() & ~known_ids
    if regrouped.any() or not known_ids.any():
        raise PrivacyError(
            f"The study suggests {column!r} as the patient column of {records.source}, but it does not have the ids "
            f"that {name!r} enrolled with. Nothing was released. Name the column of patient ids with --patient."
        )


def split_holdout(
    findings: Findings, model: Model, ledger: Ledger, name: str | None, *, for_release: bool
) -> HoldoutSplit:
    """Hold out the rows marked as test (without a split, all rows), less the patients that trained `model`.

    If the ledger has no record of the training, an unsplit table may be the training table, so the study's `hold_out`
    decides.

    Args:
        findings: The site's validated records.
        model: The model to evaluate.
        ledger: The site's ledger.
        name: The site's name, which selects among sites that share the ledger.
        for_release: Whether the counts will be released at the `private` level. Then only a patient's own rows
            determine whether the patient is held out.
    """
    study, records = model.study, findings.records
    training_digests = ledger.get_training_digests(model.training_checksum, study)
    check_has_input(records, model.study)
    dataset = EncodedDataset(records, study)

    marked = records.held_out
    if marked is not None and training_digests and not marked.any() and not for_release:
        marked = None
    candidates = np.ones(len(records), bool) if marked is None else marked
    reserved = compute_study_hold_out(records, study) if marked is None and study.hold_out else candidates
    known_records = known_ids = np.zeros(len(records), bool)
    own_digests = _select_own_digests(dataset, training_digests, name, match_images=not for_release)
    if training_digests:
        known_records = reduce(or_, training_digests.values()).contains_records(dataset.content_digests)
        known_ids = own_digests.contains_patients_of(records)
    elif marked is None and study.hold_out:
        known_records = known_ids = ~reserved
        message = "Only the %.0f%% of patients that the study holds out count. If none trained, pass --all."
        logger.warning(message, 100 * study.hold_out)
    elif marked is None:
        logger.warning("%s has no record of this model's training, so every row is taken to be new to it.", ledger.home)

    known_images = _expand_to_duplicates(findings, known_records)
    seen = _expand_to_patients(dataset, known_images | known_ids)
    if for_release:
        # Where ids cannot be compared, a row's image identifies it, unless its split says that it cannot have trained.
        expected_new = candidates if marked is not None else reserved & _expand_to_duplicates(findings, ~reserved)
        has_comparable_id = records.get_identified_mask() & (own_digests.has_patients or not training_digests)
        known_by_image = known_records & ~has_comparable_id & ~expected_new
        is_shared = candidates & known_images & ~_expand_to_patients(dataset, known_ids | known_by_image)
        if training_digests:
            # One training record may exclude one patient only. In the training table, only `reserved` rows can count.
            countable = reserved if known_records[~reserved].all() else candidates
            is_shared |= _find_shared_records(dataset, countable & known_by_image & ~known_ids)
        if is_shared.any():
            raise PrivacyError(
                f"{records.source} has held-out patients with an image that another patient id had in training, in "
                f"{format_location(records, np.flatnonzero(is_shared))}. One person would spend ε twice, so nothing "
                "was released. Give these rows the id that they had in training, or remove them."
            )
    if training_digests and 0 < (excluded_count := (candidates & seen).sum()) < candidates.sum():
        rows = f"{excluded_count:,} rows" + " marked as test" * (marked is not None)
        if known_records.any():
            logger.warning("%s are left out, since their patients or images were in training.", rows)
        else:
            logger.warning("%s are left out, since their patient ids were in training. %s", rows, ID_COLLISION_REMEDY)
    return HoldoutSplit(findings, study, candidates & ~seen, candidates & seen & ~known_records.any())


def _select_own_digests(
    dataset: EncodedDataset, training_digests: dict[str, RecordDigestSet], name: str | None, *, match_images: bool
) -> RecordDigestSet:
    """Return the training digests of this site alone. Other sites in the ledger have independent patient ids."""
    records = dataset.raw_records
    sites = [site for site in training_digests if site != LOCAL_TRAINING]
    if name:
        named_sites = [site for site in sites if normalize_label(site) == normalize_label(name)]
    else:
        named_sites = sites if len(sites) == 1 else []
    own_digest_sets = [
        digests
        for site, digests in training_digests.items()
        if site in (LOCAL_TRAINING, *named_sites)
        or (match_images and digests.contains_records(dataset.content_digests).any())
    ]
    own_digests = reduce(or_, own_digest_sets, RecordDigestSet.create())
    if own_digests.has_patients and not records.has_patient_ids:
        message = "%s has no patient ids, so a new record of a patient who trained is not recognised."
        logger.warning(message, records.source)
    if not (name or own_digest_sets) and (
        matches := sorted(site for site in sites if training_digests[site].contains_patients(records.patients).any())
    ):
        logger.warning(
            "Some of these patient ids were in training at %s. They are scored, since ids can repeat between sites. "
            "To leave out those of your own site, give its --name.",
            format_list(matches),
        )
    return own_digests


def _find_shared_records(dataset: EncodedDataset, mask: np.ndarray) -> np.ndarray:
    """Return (records,) the records under `mask` whose content several patients under `mask` have."""
    pairs = {(dataset.content_digests[index], dataset.patients[index]) for index in np.flatnonzero(mask)}
    patient_counts = Counter(digest for digest, _ in pairs)
    return mask & np.array([patient_counts[digest] > 1 for digest in dataset.content_digests], bool)


def _expand_to_duplicates(findings: Findings, mask: np.ndarray) -> np.ndarray:
    """Return the (records,) `mask` extended to the records that have the same pixels as a selected one."""
    rows = set(findings.records.rows[mask].tolist())
    duplicates = [row for group in findings.copies if not rows.isdisjoint(group) for row in group]
    return mask | np.isin(findings.records.rows, duplicates)


def _expand_to_patients(dataset: EncodedDataset, mask: np.ndarray) -> np.ndarray:
    """Return the (records,) `mask` extended to all records of the selected patients."""
    return np.isin(dataset.patients, dataset.patients[mask])
