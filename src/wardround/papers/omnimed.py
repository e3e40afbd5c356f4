"""OmniMed-FL's experiments, with the values that its text publishes."""

from dataclasses import replace
from functools import partial

from wardround.methods.registry import OMNIMED_ENCODERS
from wardround.papers.experiment import Corpus, Experiment, Protocol, PublishedValue, Row, Trial
from wardround.study import DEFAULT_IMAGE_ENCODER, ImageSpec, TextSpec

EPOCHS_PER_ROUND = 3

# The methods' other defaults are the paper's Table I.
REFERENCE = Trial(
    "fedavg",
    ImageSpec(encoder=OMNIMED_ENCODERS[0], size=224),
    TextSpec(encoder=OMNIMED_ENCODERS[1]),
    {"tuning": "full", "mixed_precision": False},
)
SKEWED = REFERENCE.with_changes(alpha=0.1)
POOLED = REFERENCE.with_changes(procedure="centralised", method="fedensemble", local_epochs=12)
DATASET_A, DATASET_B = Corpus("dataset-a"), Corpus("dataset-b")


def reduce_trial(trial: Trial) -> Trial:
    """Scale `trial` down for a CPU, as the reduced protocol describes."""
    epochs = trial.settings.get("local_epochs", EPOCHS_PER_ROUND)
    trial = trial.with_changes(local_epochs=epochs // EPOCHS_PER_ROUND, corpus=replace(trial.corpus, per_label=100))
    if trial.settings.get("start") == "random":
        return trial.with_changes(small_encoders=True)
    image_encoder = DEFAULT_IMAGE_ENCODER if trial.corpus.kind == "dataset-a" else OMNIMED_ENCODERS[0]
    return trial.with_changes(
        tuning="frozen",
        image=trial.image and ImageSpec(encoder=image_encoder, size=112),
        start_from=trial.start_from and reduce_trial(trial.start_from),
    )


_build_experiment = partial(
    Experiment,
    seeds=(0, 1),
    full=Protocol("full", "The paper's protocol: both encoders tuned in full, in float32."),
    reduced=Protocol(
        "reduced",
        "Reduced for a CPU: a third of the epochs, images of 112 px, and frozen encoders with a learning rate to suit. "
        "A random start tunes two-layer encoders of width 64 on 64 px images. Datasets A and B have 100 records a "
        "label, and DINOv2-small reads A's images.",
        reduce_trial,
        seeds=(0, 1, 2),
    ),
)

FEDAVG = Row("FedAvg", SKEWED, macro_f1=PublishedValue(0.662, 0.074))
SCAFFOLDS = (
    Row(
        "SCAFFOLD, the paper's recipe",
        SKEWED.with_changes(method="scaffold-adamw"),
        macro_f1=PublishedValue(0.070, 0.015),
    ),
    Row("SCAFFOLD, corrected", SKEWED.with_changes(method="scaffold")),
)
VOTE = SKEWED.with_changes(method="fedensemble", local_epochs=24)
METHODS = (
    Row("Each site alone", VOTE.with_changes(procedure="local"), macro_f1=PublishedValue(0.297)),
    FEDAVG,
    Row("FedProx", SKEWED.with_changes(method="fedprox"), macro_f1=PublishedValue(0.737, 0.085)),
    *SCAFFOLDS,
    Row("One-shot vote, matched epochs", VOTE, macro_f1=PublishedValue(0.647, 0.080)),
    Row("One-shot vote, FedMME's epochs", VOTE.with_changes(local_epochs=100), macro_f1=PublishedValue(0.609, 0.109)),
)

# The settings of each ablation, with its macro-F1 and minimum diversity at α 0.1.
ABLATIONS: dict[str, tuple[dict[str, float], PublishedValue, float]] = {
    "both": ({}, PublishedValue(0.683, 0.089), 0.9),
    "no sampler": ({"balanced_sampler": False}, PublishedValue(0.716, 0.055), 0.7),
    "no entropy term": ({"diversity_weight": 0}, PublishedValue(0.726, 0.035), 0.8),
    "neither": ({"balanced_sampler": False, "diversity_weight": 0}, PublishedValue(0.758, 0.016), 0.7),
}
ANTI_COLLAPSE = tuple(
    Row(f"α 0.1, {name}", SKEWED.with_changes(**settings), macro_f1=f1, least_diversity=PublishedValue(min_diversity))
    for name, (settings, f1, min_diversity) in ABLATIONS.items()
) + tuple(
    Row(
        f"α 1, {name}",
        REFERENCE.with_changes(**settings),
        macro_f1=PublishedValue.from_range(0.809, 0.846),
        least_diversity=PublishedValue(1),
    )
    for name, (settings, _, _) in ABLATIONS.items()
)

FUSION = tuple(
    Row(rule, SKEWED.with_changes(fusion=rule), macro_f1=f1)
    for rule, f1 in {
        "concat": PublishedValue(0.659, 0.0),
        "dual-projection": PublishedValue(0.636),
        "decoder-a": PublishedValue(0.759),
        **dict.fromkeys(
            ("gated", "attention", "attention-384", "decoder-b", "token-encoder"),
            PublishedValue.from_range(0.636, 0.759),
        ),
    }.items()
)

STARTS = (
    Row(
        "Random",
        REFERENCE.with_changes(start="random"),
        first_macro_f1=PublishedValue(0.535),
        macro_f1=PublishedValue(0.647, 0.022),
    ),
    Row("Public", REFERENCE, first_macro_f1=PublishedValue(0.646), macro_f1=PublishedValue(0.831, 0.001)),
    Row(
        "Pooled",
        REFERENCE.with_changes(start_from=POOLED),
        first_macro_f1=PublishedValue(0.874),
        macro_f1=PublishedValue(0.877, 0.007),
    ),
)

MISSING_TEXT = tuple(
    Row(
        rule,
        SKEWED.with_changes(method="pfin", missing_text=rule, sites_with_notes=(0, 1, 4)),
        macro_f1_without_notes=f1,
    )
    for rule, f1 in {
        "zero": PublishedValue(0.688, 0.025),
        "fin": PublishedValue(0.693, 0.004),
        "beta-nll": PublishedValue(0.706, 0.010),
        "fed-uq-avg": PublishedValue(0.706, 0.089),
    }.items()
)

RETRIEVAL = Row(
    "Mean over labels",
    REFERENCE.with_changes(procedure="retrieval", image=None),
    top1_accuracy=PublishedValue(0.540),
    precision_at_5=PublishedValue(0.468),
    top1_similarity=PublishedValue(0.707),
)

GRID = tuple(
    Row(
        f"α {alpha:g}, {sites} sites",
        REFERENCE.with_changes(alpha=alpha, sites=sites),
        macro_f1=f1,
        active_sites=PublishedValue(17 if (alpha, sites) == (0.1, 20) else sites),
    )
    for alpha, counts, f1 in (
        (0.1, (3, 5, 10, 20), PublishedValue.from_range(0.643, 0.738)),
        (0.3, (5,), PublishedValue(0.814, 0.001)),
        (0.5, (5,), PublishedValue(0.796, 0.037)),
        (1.0, (3, 5, 10, 20), PublishedValue.from_range(0.818, 0.862)),
        (5.0, (3, 5, 10, 20), PublishedValue.from_range(0.849, 0.916)),
    )
    for sites in counts
)

RETENTION = (
    Row("Pooled", POOLED, best_macro_f1=PublishedValue(0.899, 0.022)),
    Row("Pooled, abort branch on", POOLED.with_changes(abort_branch=True), best_macro_f1=PublishedValue(0.871, 0.012)),
    Row("FedAvg, α 1", REFERENCE, macro_f1=PublishedValue(0.831, 0.001), retention=PublishedValue(0.94)),
    Row("FedAvg, α 0.1", SKEWED, **FEDAVG.published),
)

VOLUMES_GIB = {3: 27.5, 5: 45.9, 10: 91.8, 20: 183.5}
TRAFFIC = tuple(
    Row(
        row.label,
        row.trial,
        macro_f1=row.published["macro_f1"],
        nominal_gib=PublishedValue(VOLUMES_GIB[row.trial.sites]),
    )
    for row in GRID
    if row.trial.alpha in (0.1, 1.0, 5.0)
)

COSTS = tuple(
    Row(
        f"{sites} sites",
        REFERENCE.with_changes(sites=sites),
        nominal_gib=PublishedValue(volume),
        round_seconds=PublishedValue.from_range(41, 66),
        memory_gib=PublishedValue.from_range(4.77, 5.92),
    )
    for sites, volume in VOLUMES_GIB.items()
)

BRANCH_MEASURES = ("macro_f1", "state_gib", "round_seconds", "memory_gib")
BRANCHES = tuple(
    Row(label, trial, **dict(zip(BRANCH_MEASURES, map(PublishedValue, values), strict=False)))
    for label, trial, values in (
        ("Text", REFERENCE.with_changes(image=None), (0.880, 0.248, 108, 2.84)),
        ("Image", REFERENCE.with_changes(text=None), (0.737, 0.324, 258, 4.33)),
        ("Both, concat", REFERENCE, (0.813, 0.573, 336, 5.92)),
        ("Both, attention", REFERENCE.with_changes(fusion="attention"), (0.906,)),
    )
)

POOLED_ON_A = (
    Row("Pooled, text", POOLED.with_changes(corpus=DATASET_A, image=None), best_macro_f1=PublishedValue(0.934)),
    Row("Pooled, image", POOLED.with_changes(corpus=DATASET_A, text=None), best_macro_f1=PublishedValue(0.664)),
    Row("Pooled, both", POOLED.with_changes(corpus=DATASET_A), best_macro_f1=PublishedValue(0.956)),
)
FEDAVG_ON_A = (
    Row("FedAvg, text", REFERENCE.with_changes(corpus=DATASET_A, image=None), macro_f1=PublishedValue(0.953)),
    Row("FedAvg, image", REFERENCE.with_changes(corpus=DATASET_A, text=None), macro_f1=PublishedValue(0.632)),
    Row("FedAvg, both", REFERENCE.with_changes(corpus=DATASET_A), macro_f1=PublishedValue(0.956)),
)
BRANCHES_ON_B = tuple(Row(row.label, row.trial.with_changes(corpus=DATASET_B), **row.published) for row in BRANCHES)

F1 = ("macro_f1",)
BEST_EPOCH_REMARK = (
    "The paper reports the best epoch of a pooled run, which is chosen on the test split and so flatters it."
)

EXPERIMENTS = (
    _build_experiment("methods", "OmniMed-FL, Fig. 2(a): the methods at α 0.1", METHODS, F1),
    _build_experiment(
        "scaffold", "OmniMed-FL, Fig. 2(b): SCAFFOLD by round", (FEDAVG, *SCAFFOLDS), F1, curve="macro_f1"
    ),
    _build_experiment(
        "diversity",
        "OmniMed-FL, Fig. 3: predicted-class diversity by epoch on Dataset A",
        tuple(Row(row.label, row.trial) for row in POOLED_ON_A),
        ("least_diversity", "diversity"),
        curve="diversity",
    ),
    _build_experiment(
        "anti-collapse",
        "OmniMed-FL, Fig. 4(a): the balanced sampler and the entropy term",
        ANTI_COLLAPSE,
        ("macro_f1", "least_diversity"),
    ),
    _build_experiment(
        "missing-text",
        "OmniMed-FL, Fig. 4(b): P-FIN, with two sites of five lacking notes",
        MISSING_TEXT,
        ("macro_f1_without_notes", "macro_f1"),
        remark="The paper gives its figures as scored without notes, but its run records show them as scored with.",
    ),
    _build_experiment("fusion", "OmniMed-FL, Fig. 5(a): the eight fusion rules at α 0.1", FUSION, F1),
    _build_experiment(
        "starts",
        "OmniMed-FL, Fig. 5(b): rng, public and pooled starts at α 1",
        STARTS,
        ("first_macro_f1", "macro_f1"),
        curve="macro_f1",
        remark="The pooled start is a pooled run's last epoch. The paper takes the one that is best on the test split.",
    ),
    _build_experiment(
        "retrieval",
        "OmniMed-FL, Fig. 6(a): retrieval of notes",
        (RETRIEVAL,),
        tuple(RETRIEVAL.published),
        seeds=(0,),
        reduced=Protocol("reduced", "Retrieval needs no reduction."),
    ),
    _build_experiment(
        "grid",
        "OmniMed-FL, Fig. 7: label skew against the number of sites",
        GRID,
        ("macro_f1", "active_sites"),
        partition_row="α 0.1, 5 sites",
    ),
    _build_experiment(
        "costs",
        "OmniMed-FL, Fig. 8 and eq. 3: traffic, time and memory at α 1",
        COSTS,
        ("nominal_gib", "serialised_gib", "round_seconds", "memory_gib"),
    ),
    _build_experiment(
        "traffic",
        "OmniMed-FL, Fig. 9(a): macro-F1 against traffic",
        TRAFFIC,
        ("macro_f1", "nominal_gib"),
        scatter=("nominal_gib", "macro_f1"),
    ),
    _build_experiment("branches", "OmniMed-FL, Fig. 9(b): text, image and both at α 1", BRANCHES, BRANCH_MEASURES),
    _build_experiment(
        "retention",
        "OmniMed-FL: federation against pooling, and the abort branch",
        RETENTION,
        ("macro_f1", "retention", "best_macro_f1", "epochs"),
        pooled_row="Pooled",
        remark=BEST_EPOCH_REMARK,
    ),
    _build_experiment(
        "dataset-a",
        "OmniMed-FL: pooled training and FedAvg on procedural X-rays",
        POOLED_ON_A + FEDAVG_ON_A,
        ("macro_f1", "best_macro_f1"),
        remark=f"The images and notes are this project's own, so only the pattern can be compared. {BEST_EPOCH_REMARK}",
    ),
    _build_experiment(
        "dataset-b",
        "OmniMed-FL: build Dataset B from its three public collections, and compare the branches on it",
        BRANCHES_ON_B,
        BRANCH_MEASURES,
    ),
)
