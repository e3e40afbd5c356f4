from collections import Counter

import pytest

from wardround.data.images import compute_content_digest, read_longest_side
from wardround.data.reader import read_records
from wardround.errors import ConfigurationError
from wardround.synthetic.hospitals import write_dataset_a, write_hospitals
from wardround.synthetic.notes import CLASSES


def test_write_hospitals_writes_skewed_sites_and_disjoint_held_out_patients(tmp_path):
    tables = write_hospitals(tmp_path / "demo", 60, 0, size=32)
    sites, held_out = (
        [read_records(path, notes="search") for path in tables.sites.values()],
        read_records(tables.held_out),
    )
    assert [name.split("-")[0] for name in tables.sites] == ["synthetic"] * 3
    for site in sites:
        assert len(site) > len(set(site.patients)) == 60
        assert len(set(site.labels)) < len(CLASSES)
        assert read_longest_side(site.images[0]) == 32
    assert 0 < sum((site.notes == "").sum() for site in sites) < 60
    assert {label for site in sites for label in site.labels} == set(held_out.labels) == set(CLASSES)
    assert len({patient for records in (*sites, held_out) for patient in records.patients}) == 3 * 60 + 45


def test_write_dataset_a_is_balanced_and_seeded(tmp_path):
    first, repeated, different = (
        read_records(write_dataset_a(tmp_path / name, 10, seed, size=32), notes="search")
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert Counter(first.labels) == dict.fromkeys(CLASSES, 10)
    assert first.held_out.tolist() == [False] * 40 + [True] * 10
    assert all(first.notes)
    assert (
        compute_content_digest(first.images[0])
        == compute_content_digest(repeated.images[0])
        != compute_content_digest(different.images[0])
    )


def test_write_hospitals_rejects_zero_patients_without_writing(tmp_path):
    with pytest.raises(ConfigurationError, match="at least 1 patient"):
        write_hospitals(tmp_path / "demo", 0, 0)
    assert not any(tmp_path.iterdir())
