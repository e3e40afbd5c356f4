"""Membership inference: test whether the coordinator's view reveals which patients were in the training data."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from scipy import linalg, stats

from wardround.data.splits import assign_patient_folds
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import DataError
from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.closed_form.private import PrivateClosedForm
from wardround.methods.protocol import Aggregate, Method, ServerState
from wardround.methods.refine.base import Refine
from wardround.methods.registry import instantiate_method
from wardround.privacy.accounting import compute_mu
from wardround.simulation.comparison import with_privacy_level
from wardround.study import Privacy, PrivacyLevel
from wardround.transports.in_process import run_federation

MIN_PATIENTS = 20
FALSE_POSITIVE_RATE = 0.01


@dataclass(frozen=True)
class AuditResult:
    """One attack's `auc`, and its rate of `true_positives` at `FALSE_POSITIVE_RATE`. Chance is 0.5 and 0.01."""

    level: str
    test: str
    auc: float
    true_positives: float


def audit_levels(dataset: EncodedDataset, site_count: int) -> list[AuditResult]:
    """Train on half of the patients, and attack all of them, at each privacy level that the method supports.

    The other sites add noise and masks but no records. That is the worst case: a coordinator who knows their records.
    It then learns the same at `masked` as at `open`, so those two levels share one run.

    Args:
        dataset: One site's training records.
        site_count: The number of sites in the study.

    Returns:
        One result per level and attack, from the weakest level to the strongest.
    """
    study, patients = dataset.study, dataset.patients
    if (patient_count := len(set(patients))) < MIN_PATIENTS:
        raise DataError(f"An audit of {patient_count} patients would show only chance. Give at least {MIN_PATIENTS}.")
    is_member = assign_patient_folds(patients, dataset.targets, 2, study.seed) == 0
    is_member_patient = _average_by_patient(patients, is_member) > 0
    sites = {"this site": dataset.take(is_member)}
    sites |= {f"other {index}": dataset.take(np.arange(0)) for index in range(1, site_count)}
    results: list[AuditResult] = []
    for level in reversed(get_args(PrivacyLevel)):
        method = instantiate_method(with_privacy_level(study, level))
        if level not in method.levels:
            continue
        if level == "masked" and results:
            results += [replace(result, level=level) for result in results]
            continue
        for attack, record_scores in _run_attacks(method, sites, dataset).items():
            scores = _average_by_patient(patients, record_scores)
            metrics = compute_attack_metrics(scores[is_member_patient], scores[~is_member_patient])
            results.append(AuditResult(level, attack, *metrics))
    return results


def compute_attack_metrics(members: np.ndarray, non_members: np.ndarray) -> tuple[float, float]:
    """Return the AUC and the true positive rate at `FALSE_POSITIVE_RATE` of scores that are higher for members."""
    auc = stats.mannwhitneyu(members, non_members).statistic / (len(members) * len(non_members))
    threshold = np.sort(non_members)[::-1][int(FALSE_POSITIVE_RATE * len(non_members))]
    return float(auc), float(np.mean(members > threshold))


def compute_attack_bound(privacy: Privacy) -> AuditResult:
    """Return the upper bound that the `privacy` guarantee puts on the expected result of any attack."""
    mu = compute_mu(privacy.epsilon, privacy.delta)
    rate = stats.norm.cdf(stats.norm.ppf(FALSE_POSITIVE_RATE) + mu)
    return AuditResult("private", "any test, at most", float(stats.norm.cdf(mu / np.sqrt(2))), float(rate))


def _run_attacks(method: Method, sites: dict[str, EncodedDataset], candidates: EncodedDataset) -> dict[str, np.ndarray]:
    candidates = candidates.with_study(method.study)
    scores: dict[str, np.ndarray] = {}

    def attack_aggregate(state: ServerState, aggregate: Aggregate) -> dict[str, Any]:
        if (leverage := _compute_leverage(method, state, aggregate, candidates)) is not None:
            scores["leverage on the statistics"] = -leverage
        return {}

    if isinstance(method, Refine):  # its first round releases what closed-form does
        scores |= _run_attacks(method.base_method, sites, candidates)
    model = run_federation(method, sites, observe=attack_aggregate).model
    logits = np.log(model.compute_probabilities(candidates).clip(min=1e-300))
    is_true_label = np.eye(len(model.labels), dtype=bool)[candidates.targets]
    return scores | {
        "margin on the model": logits[is_true_label] - np.where(is_true_label, -np.inf, logits).max(axis=1)
    }


def _compute_leverage(
    method: Method, state: ServerState, aggregate: Aggregate, dataset: EncodedDataset
) -> np.ndarray | None:
    """Return xᵀ G⁻¹ x, which is at most 1 for a row in the Gram matrix G, and large for one outside its span."""
    if isinstance(method, ClosedForm):
        gram = linalg.lapack.dtpttr(method.layout.width, aggregate.sums["gram"])[0]
        gram[np.diag_indices_from(gram)] += 1e-7 * np.trace(gram) / len(gram)
        cholesky = linalg.cholesky(gram, overwrite_a=True, check_finite=False)
        solved = (
            linalg.solve_triangular(cholesky, rows.T, trans="T") for _, rows in method.layout.iter_chunks(dataset)
        )
        return np.concatenate([np.square(chunk).sum(axis=0) for chunk in solved])
    if isinstance(method, PrivateClosedForm):
        eigenvalues, eigenvectors = np.linalg.eigh(method.unpack_gram(aggregate))
        # Clamp the eigenvalues at the noise level, which the most negative one estimates.
        inverse = 1 / np.maximum(eigenvalues, abs(eigenvalues[0]))
        return np.concatenate(
            [
                np.square(method.compute_rows(state, chunk) @ eigenvectors) @ inverse
                for _, chunk in dataset.iter_chunks()
            ]
        )
    return None


def _average_by_patient(patients: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(patients, values) / np.bincount(patients)
