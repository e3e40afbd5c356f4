"""The `adapt` command."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from wardround.api.arguments import ModelKeywords, resolve_model
from wardround.data.options import DataSource
from wardround.encoders.pretrained import check_probes
from wardround.evaluation.conformal import fit_local_label_sets
from wardround.evaluation.counts import LabeledPredictions
from wardround.federation.holdout import load_training_dataset, record_local_training
from wardround.federation.participation import find_training_overlap
from wardround.log import get_logger
from wardround.methods.adaptation import Adaptation, TrainingOverlap, adapt_classifier
from wardround.models.calibration import Calibration
from wardround.models.model import Model, get_model_path
from wardround.outputs.directories import MODEL_LAYOUT, check_output_directory
from wardround.privacy.ledger import open_ledger
from wardround.privacy.site_columns import apply_site_columns, find_site_columns
from wardround.storage import PathLike

logger = get_logger(__name__)


def adapt(
    model: Model | PathLike,
    data: DataSource,
    out: PathLike | None = None,
    *,
    new_site: bool = False,
    home: PathLike | None = None,
    overwrite: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> tuple[Model, Adaptation]:
    """Fit this site's own model, by stacking a shared model with one of the site's training records.

    Args:
        model: The shared model.
        data: The site's records.
        out: The directory for the adapted model.
        new_site: State that no record in `data` trained `model`. It applies if the ledger does not know the model.
        home: The directory of the site's ledger, which shows the records that it contributed.
        overwrite: Replace an earlier model in `out`.
        **keywords: Column names and encoder paths.

    Returns:
        The adapted model, which has no privacy noise and is not shareable, and its cross-validated scores. It has
        label sets of its own, and the shared model's detector of unfamiliar images.
    """
    if out:
        check_output_directory(out, MODEL_LAYOUT, overwrite, [get_model_path(model), data])
    model, options = resolve_model(model, keywords)
    check_probes(model.probes, model.study, "The model")
    study = model.study
    with open_ledger(home) as ledger:
        dataset = load_training_dataset(data, *apply_site_columns(study, find_site_columns(ledger, study), options))
        overlap = find_training_overlap(model, dataset, ledger)
    if new_site and not overlap.is_known:
        overlap = TrainingOverlap(np.zeros(len(dataset), bool), is_exact=True)
    elif not overlap.is_known:
        logger.warning(
            "%s has no record of this model's training, so any of these records may have trained it, and the adapted "
            "model may gain less. Set WARDROUND_HOME to the directory that this site contributed with or, if it took "
            "no part, pass --new-site.",
            ledger.home,
        )
    fit = adapt_classifier(model.classifier, dataset, overlap)
    predicted = fit.classifier.predict_labels(fit.held_out)
    predictions = LabeledPredictions(dataset.indicators, fit.held_out, predicted, dataset.patients)
    calibration = Calibration(
        sets=fit_local_label_sets(predictions, study.labels, study.multi_label),
        ood_detector=model.calibration.ood_detector if model.calibration else None,
    )
    adapted = replace(model.with_local_classifier(fit.classifier), calibration=calibration)
    record_local_training(adapted, dataset, start=model, home=home)
    if out:
        adapted.save(out, overwrite=overwrite)
    return adapted, fit.adaptation
