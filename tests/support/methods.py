"""Every method at every privacy level that it supports, with fast settings."""

import wardround
from tests.support.datasets import read_dataset
from tests.support.resnets import write_resnet
from wardround.methods.registry import METHODS, build_method

SHORT_TRAINING = {"local_epochs": 3, "batch_size": 64, "learning_rate": 1e-3}
SGD = {"local_epochs": 8, "batch_size": 16, "learning_rate": 0.1, "keep_best": False, "balanced_sampler": True}
SHORT_DISTILLATION = SGD | {"cycles": 1, "steps": 40, "synthetic_batch": 12, "student_rate": 0.1}
DISTILLERS = {
    "dafl": SHORT_DISTILLATION | {"generator_width": 8, "synthesis_rate": 0.02, "student_rate": 0.03},
    "dense": SHORT_DISTILLATION | {"generator_width": 8, "synthesis_rate": 0.1, "cycles": 8, "steps": 5},
    "fedisca": SHORT_DISTILLATION | {"synthesis_rate": 0.5},
}
# Settings that keep each method fast. A new method must be listed here before its tests can pass.
FAST_SETTINGS = {
    **dict.fromkeys(("fedavg", "fedprox", "scaffold"), SHORT_TRAINING | {"rounds": 2, "fusion": "dual-projection"}),
    "pfin": SHORT_TRAINING | {"rounds": 2, "missing_text": "zero"},
    "fedensemble": SHORT_TRAINING | {"local_epochs": 6, "fusion": "dual-projection"},
    "fedmme": SGD | {"tuning": "frozen", "learning_rate": 0.02},
    **DISTILLERS,
    "closed-form": {},
    "refine": {"rounds": 3},
}
LEVELS = {
    **dict.fromkeys(("fedavg", "fedprox", "scaffold", "pfin"), ("masked", "open")),
    "closed-form": ("private", "masked", "open"),
    "refine": ("private", "masked", "open"),
}
CASES = [(name, level) for name in METHODS for level in LEVELS.get(name, ("open",))]
NOISELESS = [case for case in CASES if case[1] != "private"]
LARGE_EPSILON = {"private": {"epsilon": 8}}  # the test sites are small


def create_method_study(consortium, directory, name, level, **options):
    """Return a consortium that runs the method `name` at the privacy `level`."""
    if name in DISTILLERS:  # their teachers need BatchNorm, which the usual small encoder lacks
        options |= {"image_encoder": str(write_resnet(directory / "resnet")), "image_size": 16}
    return consortium(level, method=name, settings=FAST_SETTINGS[name], **LARGE_EPSILON.get(level, {}), **options)


def load_sites(parties):
    study = wardround.Study.load(parties.study)
    training = {name: table[table["split"] == "train"] for name, table in parties.tables.items()}
    return build_method(study), {name: read_dataset(table, study) for name, table in training.items()}
