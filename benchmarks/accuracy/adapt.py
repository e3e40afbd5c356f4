"""What each site gains from a study on its own patients."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from benchmarks.harness import Options, Table
from wardround.data.options import DataOptions, Purpose
from wardround.data.splits import assign_patient_folds
from wardround.encoders.dataset import EncodedDataset
from wardround.evaluation.site_comparison import classify_records, compute_site_metrics
from wardround.federation.study_builder import build_study
from wardround.methods.adaptation import (
    LocalFit,
    TrainingOverlap,
    adapt_classifier,
    can_adapt,
    fit_local_classifier,
    fit_stack,
)
from wardround.methods.registry import build_method
from wardround.models.classifier import Classifier
from wardround.models.stacked import StackedClassifier
from wardround.simulation.comparison import Comparison, with_privacy_level
from wardround.simulation.site_split import split_into_sites
from wardround.transports.in_process import run_federation
from wardround.validation.loading import load_validated_records

FOLD_COUNT, DRAW_COUNT = 4, 5
METRICS = ("accuracy", "auroc", "log_loss")


@dataclass(frozen=True)
class Setting:
    """A data set and its sites: the real ones in `site_column`, or `site_count` drawn with concentration `alpha`."""

    path: str
    text_column: str | None = None
    site_column: str | None = None
    site_count: int | None = None
    alpha: float | None = None


SETTINGS = {
    "chest5, 3 sites": Setting("chest5/records.csv", site_count=3, alpha=2),
    "chest5, 5 sites": Setting("chest5/records.csv", site_count=5, alpha=1),
    "skin4": Setting("skin4/metadata.csv", site_column="dataset"),
}
NOTE_SETTINGS = {
    "chest5 and notes, 3 sites": Setting("chest5/notes.csv", "note_a", site_count=3, alpha=2),
    "chest5 and notes, 5 sites": Setting("chest5/notes.csv", "note_a", site_count=5, alpha=1),
}
LARGE_SETTINGS = {
    "blood28, 20 sites": Setting("blood28.npz", site_count=20, alpha=1),
    "skin10k": Setting("skin10k/records.csv", site_column="site"),
}


@dataclass(frozen=True)
class SiteScores:
    """Each model's `METRICS` at one site, with one row per fold and draw."""

    rows: dict[str, list[list[Any]]] = field(default_factory=dict)

    def add_scores(self, model_name: str, classifier: Classifier, test: EncodedDataset) -> None:
        metrics = compute_site_metrics(test, classify_records(classifier, test))
        self.rows.setdefault(model_name, []).append([metrics[name] for name in METRICS])

    def compute_mean(self, model_name: str) -> np.ndarray:
        return np.nanmean(np.array(self.rows[model_name], float), axis=0)


def measure_adaptation(options: Options) -> Table:
    """Each site on its own patients.

    Accuracy / AUROC / log loss on each site's held-out patients, averaged over four patient folds, five noise draws at
    ε = 4, and the sites. A gain is adapted less alone. "No study" stacks the site's own model with itself, which shows
    how much of a gain is only recalibration. chest5 is split with α = 2 for 3 sites, and α = 1 for 5.
    """
    return _tabulate_gains(options, SETTINGS)


def measure_adaptation_with_notes(options: Options) -> Table:
    """Each site on its own patients, with notes.

    As above, with the synthetic notes `note_a`.
    """
    return _tabulate_gains(options, NOTE_SETTINGS)


def measure_large_adaptation(options: Options) -> Table:
    """Each site on its own patients, in larger studies.

    As above. blood28 is split with α = 1, and skin10k by its real sites.
    """
    return _tabulate_gains(options, LARGE_SETTINGS)


def iter_folds(options: Options, setting: Setting) -> Iterator[Comparison]:
    """Yield the sites of a `private` study and their held-out patients, for each patient fold of all records."""
    data_options = DataOptions.from_keywords(text=setting.text_column, site=setting.site_column)
    records = load_validated_records(
        options.data_directory / setting.path, None, data_options, Purpose.TRAINING
    ).records
    dataset = EncodedDataset(records, build_study(records, method="closed-form", settings={}, privacy={}, seed=0))
    folds = assign_patient_folds(dataset.patients, dataset.strata, FOLD_COUNT, seed=0)
    for fold in range(options.get_repeat_count(FOLD_COUNT)):
        scheme = None if setting.site_column else "omnimed"
        yield split_into_sites(dataset, folds == fold, scheme, setting.site_count, setting.alpha)


@cache
def score_sites(options: Options, setting: Setting) -> dict[str, SiteScores]:
    """Run the federations with their real masks and noise, adapt at every site, and score on its held-out patients."""
    scores: dict[str, SiteScores] = {}
    for comparison in iter_folds(options, setting):
        levels = ["masked"] + ["private"] * options.get_repeat_count(DRAW_COUNT)
        # Masks cancel exactly, so `open` gives the model of `masked`.
        studies = [
            with_privacy_level(comparison.training.study, "open" if x == "masked" else "private") for x in levels
        ]
        models = [run_federation(build_method(study), comparison.sites).model for study in studies]
        for name, training in comparison.sites.items():
            test = comparison.test.take(comparison.test_rows.get(name, np.zeros(0, int)))
            if not (len(test) and can_adapt(training)):
                continue
            site, local = scores.setdefault(name, SiteScores()), fit_local_classifier(training)
            overlap = TrainingOverlap(np.ones(len(training), bool), is_exact=True)
            site.add_scores("alone", local.classifier, test)
            site.add_scores("no study", recalibrate_local_classifier(training, local), test)
            for level, model in zip(levels, models, strict=True):
                site.add_scores(f"shared {level}", model.classifier, test)
                site.add_scores(level, adapt_classifier(model.classifier, training, overlap, local).classifier, test)
    return scores


def recalibrate_local_classifier(training: EncodedDataset, local: LocalFit) -> Classifier:
    """Return the stack in which the site's own model stands in for the study's."""
    return StackedClassifier(
        local.classifier, local.classifier, (), fit_stack(training, local.held_out, [local.held_out])
    )


def _tabulate_gains(options: Options, settings: dict[str, Setting]) -> Table:
    yield [
        "Data",
        "Alone",
        "Shared, `private`",
        "Gain, no study",
        "Gain, `private`",
        "Gain, `masked`",
        "Log loss at the worst site, `private`",
    ]
    for name, setting in options.select_cases(settings).items():
        sites = score_sites(options, setting).values()
        alone, shared, *adapted = (
            np.array([site.compute_mean(model_name) for site in sites])
            for model_name in ("alone", "shared private", "no study", "private", "masked")
        )
        yield [
            name,
            *(" / ".join(f"{mean:.3f}" for mean in np.nanmean(scores, axis=0)) for scores in (alone, shared)),
            *(" / ".join(f"{gain:+.3f}" for gain in np.nanmean(scores - alone, axis=0)) for scores in adapted),
            f"{(adapted[1] - alone)[:, 2].max():+.3f}",
        ]
