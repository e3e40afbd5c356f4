"""The `audit` command."""

from typing import Unpack

from wardround.api.arguments import resolve_study
from wardround.data.options import DataKeywords, DataOptions, DataSource
from wardround.federation.holdout import load_training_dataset
from wardround.privacy.noise import MIN_SITES
from wardround.simulation.audit import AuditResult, audit_levels, compute_attack_bound
from wardround.storage import PathLike
from wardround.study import Study


def audit(data: DataSource, study: Study | PathLike, **keywords: Unpack[DataKeywords]) -> list[AuditResult]:
    """Run membership inference tests on this site's records at each privacy level. No budget is spent.

    Returns:
        One result per level and test, followed by the theoretical bound at `private` if that level was tested.
    """
    study = resolve_study(study)
    dataset = load_training_dataset(data, study, DataOptions.from_keywords(**keywords))
    results = audit_levels(dataset, max(len(study.roster), MIN_SITES))
    return [*results, compute_attack_bound(study.privacy)] if results[-1].level == "private" else results
