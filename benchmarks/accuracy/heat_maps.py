"""Heat maps against planted findings."""

from pathlib import Path

import numpy as np
from PIL import Image

import wardround
from benchmarks.harness import Options, Table, create_temporary_directory
from wardround.seeds import create_rng
from wardround.synthetic.hospitals import write_dataset_a
from wardround.synthetic.notes import CLASSES
from wardround.synthetic.xrays import draw_xray

SEED = 2024


def measure_localization(options: Options) -> Table:
    """Heat maps.

    The default model is trained on 800 procedural X-rays, and explains the true label of 40 new ones for each planted
    finding. The table has the share of maps whose peak lies on the finding. "Another patient's peak" is the stricter
    measure of chance: a map that always pointed where the finding usually lies would reach it.
    """
    yield [
        "Finding",
        "Without noise",
        "Another patient's peak",
        "`private`, ε 4",
        "Another patient's peak",
        "A random pixel",
    ]
    per_class, image_count = (15, 2) if options.quick else (200, 40)
    with create_temporary_directory() as directory:
        past = write_dataset_a(directory / "past", per_class, SEED)
        for level in ("open", "private"):
            wardround.simulate(past, directory / level, privacy=level, compare=False, calibrate=False)
        rates = {label: _compute_hit_rates(directory, past, label, image_count) for label in CLASSES[1:]}
    for label, row in (rates | {"All four": np.mean(list(rates.values()), axis=0)}).items():
        yield [label, *(f"{rate:.2f}" for rate in row)]


def _compute_hit_rates(directory: Path, past: Path, label: str, image_count: int) -> list[float]:
    rng, image_directory = create_rng(SEED, label), directory / label
    xrays = [draw_xray(label, rng) for _ in range(image_count)]
    image_directory.mkdir()
    for index, xray in enumerate(xrays):
        Image.fromarray(xray.image).save(image_directory / f"{index:03d}.png")
    masks, rates = np.array([xray.finding.ravel() for xray in xrays]), []
    for level in ("open", "private"):
        explanations = wardround.explain(
            directory / level / "model",
            image_directory,
            rows=range(1, image_count + 1),
            why=label,
            past=past,
            similar=0,
        )
        hits = masks[:, [explanation.heat[label].argmax() for explanation in explanations]]
        rates += [hits.diagonal().mean(), hits[~np.eye(image_count, dtype=bool)].mean()]
    return [*rates, masks.mean()]
