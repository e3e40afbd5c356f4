"""Partition one data set among sites, to simulate a federation. Each record is used once."""

import math
from typing import Literal, get_args

import numpy as np

from wardround.data.records import Records
from wardround.data.splits import compute_class_indices, shuffle_strata
from wardround.errors import ConfigurationError, format_list
from wardround.log import get_logger
from wardround.seeds import create_rng

logger = get_logger(__name__)

PartitionScheme = Literal["iid", "omnimed", "fedmme"]

FEDMME_MIN_PATIENTS = 10
FEDMME_MAX_DRAWS = 200


def partition_records(
    records: Records, scheme: PartitionScheme, sites: int, alpha: float | None, seed: int
) -> dict[str, np.ndarray]:
    """Assign whole patients to simulated sites.

    Args:
        records: Labeled records.
        scheme: "iid" is uniform. "omnimed" draws each class's proportions from Dirichlet(alpha), and may leave a site
            empty. "fedmme" draws them over the sites that are not yet full, and gives each site at least
            `FEDMME_MIN_PATIENTS` patients if there are enough.
        sites: The number of sites.
        alpha: The Dirichlet concentration; "iid" ignores it.
        seed: Determines the partition.

    Returns:
        The sorted record indices of "site-1", "site-2", ...
    """
    if scheme not in get_args(PartitionScheme):
        raise ConfigurationError(
            f"There is no partition {scheme!r}. Choose from {format_list(get_args(PartitionScheme))}."
        )
    if sites < 1:
        raise ConfigurationError(f"There must be at least one site, not {sites}. Correct --sites.")
    rng = create_rng(seed, "partition")
    patients, strata = shuffle_strata(records.patients, compute_class_indices(records), rng)
    sizes = [len(stratum) for stratum in strata]
    if scheme == "iid":
        site_by_patient = rng.permutation(np.arange(sum(sizes)) % sites)
    elif alpha is None or not 0 < alpha < math.inf:
        raise ConfigurationError(f"Alpha must be a number above 0, not {alpha}. Correct --alpha.")
    else:
        counts = (_draw_omnimed_counts if scheme == "omnimed" else _draw_fedmme_counts)(sizes, sites, alpha, rng)
        site_by_patient = np.concatenate([np.repeat(np.arange(sites), row) for row in counts])
    site_of_row = site_by_patient[np.argsort(np.concatenate(strata))][patients]
    return {f"site-{site + 1}": np.flatnonzero(site_of_row == site) for site in range(sites)}


def partition_by_site(records: Records) -> dict[str, np.ndarray]:
    """Return the record indices of each real site, sorted by name. A patient at two sites stays at both."""
    if records.sites is None:
        raise ConfigurationError(f"{records.source} has no site column. Name it with --site.")
    visits = set(zip(records.patients, records.sites, strict=True))
    patients, counts = np.unique([patient for patient, _ in visits], return_counts=True)
    if len(shared_patients := patients[counts > 1]):
        logger.warning(
            f"{records.source} has patients at more than one site: {format_list(shared_patients, 3)}. "
            "Their rows stay where they are, and each site counts them as its own."
        )
    names, site_indices = np.unique(records.sites, return_inverse=True)
    return {str(name): np.flatnonzero(site_indices == index) for index, name in enumerate(names)}


def assign_proportionally(
    labels: np.ndarray, counts: np.ndarray, rng: np.random.Generator, *, stochastic_rounding: bool = False
) -> np.ndarray:
    """Assign items to sites at random, so that each site gets the fraction of each label that it has in `counts`.

    Args:
        labels: (items,) label indices.
        counts: (sites, labels) counts. A label whose counts are all 0 follows the sites' totals.
        rng: Shuffles the items.
        stochastic_rounding: Round the sites' quotas without bias, instead of to the nearest integer.

    Returns:
        (items,) site indices.
    """
    site_indices = np.zeros(len(labels), np.int64)
    for label in np.unique(labels):
        items = rng.permutation(np.flatnonzero(labels == label))
        cumulative = np.cumsum(counts[:, label] if counts[:, label].any() else counts.sum(axis=1))
        quotas = cumulative / cumulative[-1] * len(items)
        ends = np.ceil(quotas - rng.random()) if stochastic_rounding else np.rint(quotas)
        site_indices[items] = np.searchsorted(ends, np.arange(len(items)), side="right")
    return site_indices


def _draw_dirichlet(alpha: float, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.dirichlet(np.full(count, min(max(alpha, 1e-12), 1e12)))  # beyond these the draws over- or underflow


def _draw_omnimed_counts(sizes: list[int], sites: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Return (classes, sites) counts: site k gets floor(p_k n_c), and the last site the remainder."""
    counts = np.array([np.floor(_draw_dirichlet(alpha, sites, rng) * size) for size in sizes], dtype=np.int64)
    counts[:, -1] += sizes - counts.sum(axis=1)
    return counts


def _draw_fedmme_counts(sizes: list[int], sites: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Return (classes, sites) counts. The paper's code redraws without limit, which may never terminate."""
    min_count = min(FEDMME_MIN_PATIENTS, sum(sizes) // sites)
    for _ in range(FEDMME_MAX_DRAWS):
        counts = _draw_capped_counts(sizes, sites, alpha, rng)
        if counts.sum(axis=0).min() >= min_count:
            return counts
    logger.warning(f"No draw gave all {sites} sites {min_count} patients, so some were moved from the largest sites.")
    while (totals := counts.sum(axis=0)).min() < min_count:
        largest_site, smallest_site = totals.argmax(), totals.argmin()
        label = counts[:, largest_site].argmax()
        moved_count = min(
            min_count - totals[smallest_site], totals[largest_site] - min_count, counts[label, largest_site]
        )
        counts[label, largest_site] -= moved_count
        counts[label, smallest_site] += moved_count
    return counts


def _draw_capped_counts(sizes: list[int], sites: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    counts = np.zeros((len(sizes), sites), dtype=np.int64)
    for label in np.flatnonzero(sizes):
        # Zeroing the full sites' shares and renormalising is a Dirichlet draw over the rest, which cannot be 0 / 0.
        (open_sites,) = np.nonzero(counts.sum(axis=0) < sum(sizes) / sites)
        cuts = (np.cumsum(_draw_dirichlet(alpha, len(open_sites), rng))[:-1] * sizes[label]).astype(np.int64)
        counts[label, open_sites] = np.diff(cuts, prepend=0, append=sizes[label])
    return counts
