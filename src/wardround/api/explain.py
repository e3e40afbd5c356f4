"""The `explain` command."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np

from wardround.api.arguments import ModelKeywords, resolve_model, to_list
from wardround.data.options import DataSource, Purpose
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import ConfigurationError
from wardround.explanation.explainer import Explainer, Explanation
from wardround.explanation.selection import get_label_indices, get_record_indices, select_past_cases
from wardround.models.model import Model, get_model_path
from wardround.outputs.files import check_output
from wardround.progress import track_progress
from wardround.report.explanation_page import render_explanation_page
from wardround.storage import PathLike, write_atomically
from wardround.validation.loading import load_validated_records


def explain(
    model: Model | PathLike,
    data: DataSource,
    out: PathLike | None = None,
    *,
    rows: int | Iterable[int] = (),
    why: str | Iterable[str] = (),
    past: DataSource | None = None,
    similar: int = 4,
    overwrite: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> list[Explanation]:
    """Explain predictions with heat maps, word weights and similar past cases.

    Args:
        model: The trained model.
        data: The records.
        out: The HTML page to write. It contains patient data.
        rows: Spreadsheet row numbers; by default the first eight rows, held-out ones if there are any.
        why: The labels to explain; by default the prediction.
        past: The labeled records to search for similar cases; by default `data`.
        similar: The number of similar cases per row.
        overwrite: Replace `out` if it exists.
        **keywords: Column names and encoder paths.

    Returns:
        One explanation per row.
    """
    page_path = check_output(out, overwrite, [data, get_model_path(model), past]) if out else None
    if similar < 0:
        raise ConfigurationError(f"--similar {similar} is negative. Give --similar 0 to show no similar cases.")
    model, options = resolve_model(model, keywords)
    label_indices = get_label_indices(to_list(why), model.labels)
    # With `past`, `label` names its column, which a table of new patients rarely has.
    data_options = options if past is None else options.replace_columns(label=None)
    records = past_records = model.load_input(data, data_options, Purpose.EXPLANATION).records
    indices = get_record_indices(records, rows if isinstance(rows, Iterable) else [rows])
    if past is not None:
        past_records = load_validated_records(past, model.study, options, Purpose.EXPLANATION).records
    past_cases = select_past_cases(past_records, model.study, similar, is_explicit=past is not None)

    explainer = Explainer(model, EncodedDataset(past_records, model.study), past_cases, similar)
    explanations = []
    with track_progress("Explaining", len(indices)) as advance:
        for index in indices:
            explanations.append(explainer.explain(records.take(np.array([index])), label_indices))
            advance(1)
    if page_path:
        has_patient_ids = records.has_patient_ids and past_records.has_patient_ids
        page = render_explanation_page(explanations, model, has_patient_ids=has_patient_ids)
        with write_atomically(page_path) as temporary_path:
            temporary_path.touch(mode=0o600)
            temporary_path.write_text(page, encoding="utf-8")
    return explanations
