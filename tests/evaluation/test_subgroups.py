import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardround.errors import ConfigurationError
from wardround.evaluation.subgroups import compute_subgroup_masks


def get_group_rows(values):
    groups = compute_subgroup_masks("column", np.array(values, dtype=object))
    return {name: np.flatnonzero(rows).tolist() for name, rows in groups.items()}


def test_compute_subgroup_masks_merges_spellings_and_separates_blanks():
    assert get_group_rows(["Male", "female", "male ", "", "NA"]) == {
        "female": [1],
        "Male": [0, 2],
        "NA": [4],
        "(missing)": [3],
    }


def test_compute_subgroup_masks_bins_only_many_distinct_numbers():
    assert list(get_group_rows(["10", "2", "2", "1"])) == ["1", "2", "10"]
    actual = get_group_rows([*map(str, range(101)), "", "unknown"])
    assert list(actual) == ["under 25", "25 to under 50", "50 to under 75", "75 and over", "(missing)"]
    assert (actual["25 to under 50"], actual["(missing)"]) == (list(range(25, 50)), [101, 102])


@given(st.lists(st.floats(-1e9, 1e9) | st.sampled_from([0, 1, np.nan]), min_size=1, max_size=45))
def test_compute_subgroup_masks_partitions_records(numbers):
    assert sorted(row for rows in get_group_rows(list(map(str, numbers))).values() for row in rows) == list(
        range(len(numbers))
    )


def test_compute_subgroup_masks_rejects_id_column():
    with pytest.raises(ConfigurationError, match="60"):
        get_group_rows([f"p{number}" for number in range(60)])
