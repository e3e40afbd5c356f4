"""The `evaluate` command."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import numpy as np

from wardround.api.arguments import EncoderKeywords, ModelKeywords, resolve_study, split_keywords, to_list
from wardround.api.prompts import create_update_approver
from wardround.data.options import DataOptions, DataSource
from wardround.data.reader import read_extra_columns
from wardround.errors import ConfigurationError
from wardround.evaluation.local import evaluate_locally
from wardround.evaluation.results import Evaluation
from wardround.federation.holdout import load_holdout_split
from wardround.federation.participation import compare_at_site
from wardround.federation.phases import EvaluationPhase
from wardround.federation.site import release_evaluation
from wardround.models.model import Model, get_model_path, read_model_file
from wardround.outputs.files import check_not_input, check_output, write_idempotently
from wardround.privacy.ledger import open_ledger
from wardround.storage import PathLike
from wardround.study import Study
from wardround.transports.files import can_embed_model, create_evaluation_file


def evaluate(
    model: Model | PathLike,
    data: DataSource,
    *,
    by: str | Iterable[str] = (),
    report: PathLike | None = None,
    all_rows: bool = False,
    compare: bool = True,
    study: Study | PathLike | None = None,
    name: str | None = None,
    out: PathLike | None = None,
    without: Iterable[str] = (),
    abstain: bool = False,
    home: PathLike | None = None,
    yes: bool = False,
    overwrite: bool = False,
    **keywords: Unpack[ModelKeywords],
) -> Evaluation:
    """Score a model on this site's held-out patients and, with `out`, write counts for `combine` to pool.

    Args:
        model: The trained model.
        data: The site's records.
        by: The columns whose groups are also scored separately.
        report: The HTML report to write. It stays at the site.
        all_rows: Score every row, including training rows.
        compare: Fill in `own_patients`. For a shared model, that fits and adapts on the rows that are not scored.
            It has no effect with `out`.
        study: The study; required with `out`.
        name: The site's name; required with `out`.
        out: The evaluation file to write.
        without: The sites that the evaluation excludes.
        abstain: Count no patient in `out`.
        home: The directory of the site's keys and ledger.
        yes: Approve `out` without a prompt. Without a terminal, the first evaluation in a study that this site has
            contributed to needs no approval.
        overwrite: Replace `out` and `report` if they exist.
        **keywords: Column names and encoder paths.

    Returns:
        The site's scores, without noise.
    """
    _check_options(study, name, out, all_rows=all_rows, needs_out=abstain or bool(without))
    inputs = [data, study, get_model_path(model)]
    if out:
        check_not_input(out, *inputs)
    if report:
        check_output(report, overwrite, [*inputs, out])
    encoders, data_keywords = split_keywords(keywords, EncoderKeywords)
    study, options = resolve_study(study) if study else None, DataOptions.from_keywords(**data_keywords)
    model_file = model.serialize() if isinstance(model, Model) else read_model_file(model)
    source = "The model" if isinstance(model, Model) else str(model)
    model = replace(
        Model.deserialize(model_file, source, local_study=study, **encoders), sanitizes_probabilities=bool(out)
    )
    resolve_site_name = (study or model.study).resolve_site_name
    name, without = None if name is None else resolve_site_name(name), tuple(map(resolve_site_name, to_list(without)))
    phase = EvaluationPhase(study, model) if study and out else None

    with open_ledger(home) as ledger:
        split = load_holdout_split(data, model, ledger, name, options, release_study=study if phase else None)
        scored = split.select_scored(all_rows=all_rows, is_release=bool(out), may_be_empty=abstain and not report)
        dataset = split.create_dataset(scored)
        groups = read_extra_columns(data, to_list(by), dataset.raw_records, "by")
        if phase and name and out:
            embeds_model = can_embed_model(model_file, phase)
            approve = create_update_approver(phase.study, out, yes=yes, overwrite=overwrite)
            counted = dataset.take(np.arange(0)) if abstain else dataset
            update = release_evaluation(phase, name, ledger, counted, approve, without, embeds_model=embeds_model)
            write_idempotently(
                out, overwrite, create_evaluation_file(update, model_file if embeds_model else None).write
            )

    # After the release, so that a failure in scoring cannot determine whether the file is written.
    evaluation = evaluate_locally(model, dataset, groups)
    evaluation = evaluation.model_copy(update={"held_out": bool(split.held_out[scored].all())})
    training = split.create_dataset(~scored)
    if compare and not out and len(dataset) and evaluation.held_out:
        evaluation = evaluation.model_copy(update={"own_patients": compare_at_site(model, training, dataset, home)})
    if report:
        from wardround.report.results import build_site_results, write_report

        checks = split.findings.summary()
        write_report(report, build_site_results(model, training, dataset, evaluation, name=name, checks=checks))
    return evaluation


def _check_options(study: object, name: str | None, out: object, *, all_rows: bool, needs_out: bool) -> None:
    if out and not (study and name):
        raise ConfigurationError("--out writes counts for the coordinator, and needs --study and --name. Add them.")
    if out and all_rows:
        raise ConfigurationError("Only held-out patients are counted for the coordinator. Leave out --all, or --out.")
    if needs_out and not out:
        raise ConfigurationError("--abstain and --without are for the coordinator's file. Name it with --out.")
