"""The `price` command."""

from typing import Unpack

from wardround.api.arguments import build_privacy_fields, resolve_study
from wardround.data.options import DataKeywords, DataOptions, DataSource
from wardround.errors import ConfigurationError
from wardround.federation.holdout import load_training_dataset
from wardround.methods.forecast import StudyForecast, forecast_study_utility
from wardround.storage import PathLike
from wardround.study import Study


def price(
    data: DataSource,
    study: Study | PathLike,
    *,
    sites: int | None = None,
    patients: int | None = None,
    epsilon: float | None = None,
    **keywords: Unpack[DataKeywords],
) -> StudyForecast:
    """Forecast what this site gains on its own patients, and how the noise affects each label. No budget is spent.

    Args:
        data: The site's records.
        study: The study, at any privacy level.
        sites: The number of sites; by default the roster's.
        patients: The number of patients over all sites; by default this site's times `sites`.
        epsilon: The budget; by default the study's.
        **keywords: Column names.
    """
    study = resolve_study(study)
    if sites is None and not study.roster:
        raise ConfigurationError("The study has no roster yet. Give the expected number of sites with --sites.")
    study = study.replace(privacy=dict(study.privacy) | build_privacy_fields("private", epsilon))
    dataset = load_training_dataset(data, study, DataOptions.from_keywords(**keywords))
    return forecast_study_utility(dataset, len(study.roster) if sites is None else sites, patients)
