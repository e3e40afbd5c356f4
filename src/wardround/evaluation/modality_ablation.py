"""Predict without the text, with a model that was trained with it."""

from dataclasses import replace

import numpy as np

from wardround.encoders.dataset import EncodedDataset
from wardround.models.model import Model
from wardround.study import Study


def disable_text_preprocessing(study: Study) -> Study:
    """Return `study` without masking and report generation, for text that must be encoded as it is."""
    return study.replace(text=study.text and study.text.model_copy(update={"mask": False, "reports": None}))


def ablate_text(model: Model, dataset: EncodedDataset) -> tuple[Model, EncodedDataset]:
    """Return a copy of `model` that generates no reports, and `dataset` without its notes."""
    study = disable_text_preprocessing(model.study)
    records = replace(dataset.raw_records, notes=np.full(len(dataset), "", object))
    return replace(model, study=study), EncodedDataset(records, study)
