from dataclasses import replace

import numpy as np
import pytest

from wardround.synthetic.notes import CLASSES
from wardround.synthetic.xrays import Anatomy, Scanner, draw_xray


@pytest.mark.parametrize("label", CLASSES[1:])
@pytest.mark.parametrize("seed", range(5))
def test_draw_xray_mask_covers_the_difference_from_normal(label, seed):
    anatomy = replace(Anatomy.draw(np.random.default_rng(seed)), severity=0.7)
    abnormal, normal = (draw_xray(name, np.random.default_rng(seed), 96, anatomy=anatomy) for name in (label, "Normal"))
    change = abnormal.image.astype(int) - normal.image
    assert (abnormal.image.shape, abnormal.image.dtype, normal.finding.any()) == ((96, 96), np.uint8, False)
    assert 0.01 < abnormal.finding.mean() < 0.3
    assert change[abnormal.finding].mean() > 20
    assert np.abs(change[~abnormal.finding]).mean() < 3


def test_draw_xray_applies_scanner_gamma():
    dark, light = (draw_xray("Normal", np.random.default_rng(0), 64, scanner=Scanner(gamma)) for gamma in (1.2, 0.8))
    assert dark.image.mean() < light.image.mean() - 15
