"""A site's part in a shared model: which of its records trained it, and what the site gains from it."""

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.evaluation.results import SiteComparison
from wardround.evaluation.site_comparison import classify_records, compare_site_models
from wardround.log import get_logger
from wardround.methods.adaptation import TrainingOverlap, adapt_classifier, can_adapt
from wardround.models.model import Model
from wardround.models.stacked import StackedClassifier
from wardround.privacy.ledger import LOCAL_TRAINING, Ledger, open_ledger
from wardround.privacy.record_digests import RecordDigestSet
from wardround.storage import PathLike

logger = get_logger(__name__)


def find_training_overlap(model: Model, dataset: EncodedDataset, ledger: Ledger) -> TrainingOverlap:
    """Return the records of `dataset` that trained `model`. If `ledger` does not know the model, any of them may have.

    The overlap is exact only if those records have the digest of one site's update, which covers their labels, notes
    and patient ids. Added records leave it exact. A removed or edited record does not.
    """
    participations, digest_sets = ledger.find_participations(model.study), ledger.load_digest_sets()
    local_digests = ledger.get_training_digests(model.training_checksum, model.study).get(LOCAL_TRAINING)
    if not (participations or local_digests):
        return TrainingOverlap(np.ones(len(dataset), bool), is_known=False)

    def find_records(digests: RecordDigestSet) -> np.ndarray:
        return digests.contains_records(dataset.content_digests)

    masks = {owner: find_records(digest_sets[owner]) for owner in participations if owner[1] in model.sites}
    if not participations and local_digests:  # a simulation, which stores no digest of each site's records
        return TrainingOverlap(find_records(local_digests))
    trained = np.any([np.zeros(len(dataset), bool), *masks.values()], axis=0)
    if not trained.any():
        return TrainingOverlap(trained, is_exact=True)
    data_digest = dataset.take(trained).compute_data_digest()
    entries = (entry for account, site in masks for entry in ledger.list_entries(account=account, site=site))
    is_exact = any(entry.is_update and entry.data_digest == data_digest for entry in entries)
    if not is_exact:
        logger.warning(
            "Some records in %s were edited or removed since this site contributed, so its sums are not subtracted "
            "from the study's totals. The adapted model may gain less.",
            dataset.raw_records.source,
        )
    return TrainingOverlap(trained, is_exact=is_exact)


def compare_at_site(
    model: Model, training: EncodedDataset, test: EncodedDataset, home: PathLike | None = None
) -> SiteComparison | None:
    """Score the site's own, the shared and the adapted model on `test`.

    An adapted `model` holds all three. A shared one is adapted to `training`, using the ledger in `home`. The result is
    None if `training` has too few patients for that, or if `model` is another kind of single-site model.
    """
    if isinstance(stacked := model.classifier, StackedClassifier):
        shared = classify_records(stacked.shared, test)
    elif (model.shareable or model.simulated) and can_adapt(training):
        with open_ledger(home) as ledger:
            overlap = find_training_overlap(model, training, ledger)
        stacked, shared = adapt_classifier(model.classifier, training, overlap).classifier, model.classify(test)
    else:
        return None
    return compare_site_models(test, classify_records(stacked.local, test), shared, classify_records(stacked, test))
