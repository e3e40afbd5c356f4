import numpy as np
import pytest

from wardround.errors import ConfigurationError
from wardround.simulation.partitioning import partition_by_site, partition_records


@pytest.mark.parametrize("scheme", ["iid", "omnimed", "fedmme"])
@pytest.mark.parametrize("alpha", [1e-300, 0.01, 1, 1e300])
@pytest.mark.parametrize(("count", "sites"), [(1, 1), (3, 20), (60, 5), (900, 20)])
def test_partition_uses_each_record_once_and_keeps_patients_whole(create_records, scheme, alpha, count, sites):
    rng = np.random.default_rng(count)
    records = create_records(rng.integers(4, size=count), patient=rng.integers(count, size=count))
    parts = partition_records(records, scheme, sites, alpha, 0)
    assert list(parts) == [f"site-{number + 1}" for number in range(sites)]
    assert sorted(np.concatenate(list(parts.values()))) == list(range(count))
    sizes, patients = [len(set(records.patients[rows])) for rows in parts.values()], len(set(records.patients))
    assert sum(sizes) == patients
    if scheme != "omnimed":
        assert min(sizes) >= min(10, patients // sites)


def count_classes(records, *arguments):
    return np.array(
        [
            np.bincount(records.encode_indicators("01234", multi_label=False).argmax(axis=1)[rows], minlength=5)
            for rows in partition_records(records, *arguments).values()
        ]
    )


@pytest.mark.parametrize("alpha", [0.1, 1])
def test_partition_omnimed_has_the_dirichlet_variance(create_records, alpha):
    records = create_records(np.arange(2000) % 5)
    shares = np.array([count_classes(records, "omnimed", 4, alpha, seed) / 400 for seed in range(40)])
    assert shares.var() == pytest.approx((1 / 4) * (3 / 4) / (4 * alpha + 1), rel=0.15)


def test_partition_omnimed_gives_the_last_site_the_remainder(create_records):
    assert count_classes(create_records([0] * 11), "omnimed", 4, 1e9, 0)[:, 0].tolist() == [2, 2, 2, 5]


def test_partition_fedmme_skips_full_sites(create_records):
    records = create_records(np.arange(1000) % 5)
    for seed in range(20):
        counts = count_classes(records, "fedmme", 4, 0.3, seed)
        preceding_counts = counts.cumsum(axis=1) - counts
        assert not counts[preceding_counts >= 250].any()


def test_partition_is_seeded(create_records):
    records = create_records(np.arange(200) % 5)
    first, repeated, different = (
        partition_records(records, "iid", 2, None, seed)["site-1"].tolist() for seed in (0, 0, 1)
    )
    assert first == repeated != different


@pytest.mark.parametrize("arguments", [("omnimed", 0, 1), ("omnimed", 2, 0), ("fedmme", 2, np.nan), ("other", 2, 1)])
def test_partition_rejects_invalid_arguments(create_records, arguments):
    with pytest.raises(ConfigurationError):
        partition_records(create_records(["a"]), *arguments, 0)


def test_partition_by_site_keeps_real_sites(create_records, capsys):
    parts = partition_by_site(create_records(list("xxxx"), site=["b", "a", "B", "b"], patient=["p", "p", "q", "r"]))
    assert {name: rows.tolist() for name, rows in parts.items()} == {"a": [1], "b": [0, 2, 3]}
    assert "more than one site: 'p'" in capsys.readouterr().err
    with pytest.raises(ConfigurationError, match="--site"):
        partition_by_site(create_records(["x"]))
