import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from wardround import WardroundError
from wardround.privacy.keys import SiteKeys
from wardround.privacy.release import GaussianMechanism
from wardround.privacy.secure_aggregation import (
    FIXED_POINT_STEP,
    MAX_SUM_MAGNITUDE,
    add_masks,
    decode_fixed_point,
    encode_fixed_point,
)
from wardround.study import Enrollment, Privacy


def create_masked_updates(values, get_config=lambda site: "terms"):
    keys = {f"site {n}": SiteKeys(bytes([n]) * 32) for n in range(len(values))}
    enrollments = [
        Enrollment(name=n, protocol="", signing_key="", masking_key=k.masking_key, signature="")
        for n, k in keys.items()
    ]
    updates = [{"a": encode_fixed_point(row), "b": encode_fixed_point(row)} for row in values]
    for (name, site_keys), tensors in zip(keys.items(), updates, strict=True):
        add_masks(
            tensors,
            name,
            site_keys,
            [enrollment for enrollment in enrollments if enrollment.name != name],
            get_config(name),
        )
    return updates


@pytest.mark.parametrize("sites", [3, 4, 10, 50])
def test_add_masks_preserves_sum_up_to_bound(sites):
    values = np.random.default_rng(sites).normal(0, 1500, (sites, 100))
    values[:, :2] = np.array([1, -1]) * 0.999 * MAX_SUM_MAGNITUDE / sites
    total = sum(tensors["a"] for tensors in create_masked_updates(values))
    np.testing.assert_array_equal(total, sum(map(encode_fixed_point, values)))
    np.testing.assert_allclose(decode_fixed_point(total), values.sum(axis=0), rtol=1e-14, atol=sites * FIXED_POINT_STEP)


def test_add_masks_is_uniform_and_reuses_no_keystream():
    first, second, _ = create_masked_updates(np.zeros((3, 70_000)))
    for tensors in (first["a"], first["a"] + second["a"], first["a"] - first["b"]):
        assert stats.kstest(tensors / 2.0**64, "uniform").pvalue > 0.001
    assert len(np.unique(first["a"])) == 70_000
    assert not np.intersect1d(
        first["a"], create_masked_updates(np.zeros((3, 70_000)), lambda site: "next round")[0]["a"]
    ).size


def test_add_masks_does_not_cancel_across_configs():
    assert sum(tensors["a"] for tensors in create_masked_updates(np.zeros((3, 8)), lambda site: site == "site 0")).all()


@given(st.floats(-MAX_SUM_MAGNITUDE, MAX_SUM_MAGNITUDE))
def test_encode_fixed_point_is_accurate_to_half_a_step(value):
    assert abs(decode_fixed_point(encode_fixed_point(np.array(value))) - value) <= FIXED_POINT_STEP / 2


@pytest.mark.parametrize("level", ["private", "masked", "open"])
@pytest.mark.parametrize(
    ("value", "cause"), [(MAX_SUM_MAGNITUDE / 5, "overflows"), (np.nan, "NaN"), (-np.inf, "infinity")]
)
def test_gaussian_mechanism_rejects_out_of_range_value(level, value, cause):
    release = GaussianMechanism(Privacy(level=level), "ash", 5, b"s" * 32)
    with pytest.raises(WardroundError, match=f"'ash'.*gram.*{cause}"):
        release("gram", np.array([1.0, value]), 1, 0.5)
    assert not release.tensors
