"""Split one data set into a simulated federation: each site's training records and its held-out patients."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wardround.data.options import DataOptions, Purpose
from wardround.data.table_io import read_table
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError, DataError
from wardround.seeds import create_rng
from wardround.simulation.comparison import Comparison
from wardround.simulation.partitioning import (
    PartitionScheme,
    assign_proportionally,
    partition_by_site,
    partition_records,
)
from wardround.study import Study
from wardround.validation.loading import load_validated_records

DEFAULT_SITE_COUNT = 5
TEST_PARTITION_SEED_LABEL = "held-out sites"


def resolve_scheme(
    has_site_column: bool, site_count: int | None, alpha: float | None, scheme: PartitionScheme | None
) -> PartitionScheme | None:
    """Return the partition scheme that the options imply, or None if a column assigns the sites."""
    if has_site_column:
        if (site_count, alpha, scheme) != (None, None, None):
            raise ConfigurationError(
                "--site takes the sites from a column. Leave out --sites, --alpha and --partition."
            )
        return None
    if scheme == "iid" and alpha is not None:
        raise ConfigurationError(
            f"--partition iid has no skew, so --alpha {alpha:g} has no effect. Leave out either one."
        )
    return scheme or ("iid" if alpha is None else "omnimed")


def split_into_sites(
    dataset: EncodedDataset,
    is_test: np.ndarray,
    scheme: PartitionScheme | None = None,
    site_count: int | None = None,
    alpha: float | None = None,
) -> Comparison:
    """Partition the training records, and give each site test patients with the same label distribution.

    Args:
        dataset: All records.
        is_test: (records,) bool.
        scheme: How to partition. None takes the sites from the records' site column.
        site_count: The number of sites of a `scheme`; by default `DEFAULT_SITE_COUNT`.
        alpha: The Dirichlet concentration of a skewed `scheme`.
    """
    if is_test.all() or not is_test.any():
        raise DataError(
            f"{dataset.raw_records.source} needs both training and test records, and {is_test.sum():,} of its "
            f"{len(is_test):,} are test records. Add rows, or check the split."
        )
    training, test, seed = dataset.take(~is_test), dataset.take(is_test), dataset.study.seed
    if scheme is None:
        shards, test_shards = partition_by_site(training.raw_records), partition_by_site(test.raw_records)
    else:
        site_count = DEFAULT_SITE_COUNT if site_count is None else site_count
        shards = partition_records(training.raw_records, scheme, site_count, alpha, seed)
        counts = np.array([training.indicators[rows].sum(axis=0) for rows in shards.values()])
        patient_labels = test.strata[np.unique(test.patients, return_index=True)[1]]
        rng = create_rng(seed, TEST_PARTITION_SEED_LABEL)
        test_sites = assign_proportionally(patient_labels, counts, rng, stochastic_rounding=True)[test.patients]
        test_shards = {name: np.flatnonzero(test_sites == index) for index, name in enumerate(shards)}
    sites = {name: training.take(rows) for name, rows in shards.items()}
    return Comparison(sites, training, test, test_shards, alpha, scheme)


def load_site_tables(tables: Mapping[str, Path], study: Study) -> tuple[Comparison, dict[str, Any]]:
    """Load one table per site, whose `image` paths are relative to it. Also return the validation's summary."""
    parts = [read_table(path).assign(site=name, directory=str(path.parent)) for name, path in tables.items()]
    table = pd.concat(parts, ignore_index=True)
    table["image"] = list(map(os.path.join, table.pop("directory"), table["image"]))
    findings = load_validated_records(table, study, DataOptions.from_keywords(site="site"), Purpose.TRAINING)
    dataset = EncodedDataset(findings.records, study)
    return split_into_sites(dataset, findings.compute_test_mask(study.seed)), findings.summary()
