"""Test splits and folds that never divide a patient, and do not depend on the order of the rows."""

from collections import Counter

import numpy as np

from wardround.data.records import Records, split_labels
from wardround.errors import ConfigurationError, DataError
from wardround.log import get_logger
from wardround.seeds import create_rng, derive_seed
from wardround.study import Study, normalize_label

logger = get_logger(__name__)

# Seeds derive from these strings, so changing one changes the splits of existing studies.
TEST_SEED_LABEL, HOLDOUT_SEED_LABEL, FOLD_SEED_LABEL = "hold-out", "kept back", "folds"


def compute_test_mask(records: Records, seed: int, fraction: float = 0.2) -> np.ndarray:
    """Return the (records,) test mask that the data marks, or else draw `fraction` of each class's patients.

    A class with at least two patients contributes at least one, and every class keeps at least one for training.
    """
    if records.held_out is not None:
        if records.held_out.any():
            return records.held_out
        logger.warning(f"{records.source} marks no rows as test, so {fraction:.0%} of its patients are held out.")
    if not 0 < fraction < 1:
        raise ConfigurationError(f"The test fraction must be between 0 and 1, not {fraction}.")
    classes = compute_class_indices(records)
    patients, strata = shuffle_strata(records.patients, classes, create_rng(seed, TEST_SEED_LABEL))
    has_class = np.zeros((patients.max() + 1, classes.max() + 1), dtype=bool)
    has_class[patients, classes] = True
    training_counts = has_class.sum(axis=0)
    is_test = np.zeros(len(has_class), dtype=bool)
    for stratum in strata:
        remaining_count = max(1, round(fraction * len(stratum))) if len(stratum) > 1 else 0
        for patient in stratum:
            if remaining_count and (training_counts[has_class[patient]] > 1).all():
                is_test[patient] = True
                training_counts -= has_class[patient]
                remaining_count -= 1
    return is_test[patients]


def compute_holdout_mask(patients: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a (records,) mask of about `fraction` of the patients. Each depends only on its id and `seed`."""
    return np.array(
        [derive_seed(seed, HOLDOUT_SEED_LABEL, str(patient)) < fraction * 2**63 for patient in patients], bool
    )


def compute_study_hold_out(records: Records, study: Study) -> np.ndarray:
    """Return (records,) True for the patients that the study's `compute_test_mask` reserves for evaluation.

    A format 1 study hashes ids as they are spelled; a patient with several spellings is held out only if all are.
    """
    held_out = compute_holdout_mask(records.get_hash_ids(study.format), study.hold_out, study.seed)
    training_patients = set(records.patients[~held_out])
    return np.array([patient not in training_patients for patient in records.patients], bool)


def assign_patient_folds(patients: np.ndarray, targets: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Return (records,) fold indices below `folds`, with each class's patients distributed evenly."""
    if folds < 1:
        raise ConfigurationError(f"folds must be at least 1, not {folds}.")
    patient_indices, strata = shuffle_strata(patients, targets, create_rng(seed, FOLD_SEED_LABEL))
    return (np.argsort(np.concatenate(strata)) % folds)[patient_indices] if strata else patient_indices


def compute_class_indices(records: Records) -> np.ndarray:
    """Return (records,) indices into the sorted labels. A multi-label record gets its rarest label."""
    if records.labels is None or not len(records):
        raise DataError(f"{records.source} has no labeled records to split. Check --label and --split.")
    cells, cell_indices, cell_counts = np.unique(records.labels, return_inverse=True, return_counts=True)
    cell_labels = [split_labels(cell) or [cell] for cell in cells]
    counts: Counter[str] = Counter()
    for names, cell_count in zip(cell_labels, cell_counts, strict=True):
        counts.update(dict.fromkeys(map(normalize_label, names), cell_count))
    rarest = [min(names, key=lambda name: (counts[normalize_label(name)], name)) for names in cell_labels]
    return np.unique(rarest, return_inverse=True)[1][cell_indices]


def shuffle_strata(
    patients: np.ndarray, targets: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Group the patients by class. A patient with several classes belongs to the rarest.

    Args:
        patients: (records,) patient ids.
        targets: (records,) classes.
        rng: Shuffles each group.

    Returns:
        (records,) patient indices, and each class's patient indices in random order.
    """
    ids, patient_indices = np.unique(patients, return_inverse=True)
    _, classes, counts = np.unique(targets, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(counts, kind="stable"))
    rarest = np.full(len(ids), len(counts))
    np.minimum.at(rarest, patient_indices, rarity[classes])
    return patient_indices, [rng.permutation(np.flatnonzero(rarest == rank)) for rank in rarity]
