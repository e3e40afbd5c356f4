"""The `check` command."""

from typing import Unpack

from wardround.api.arguments import resolve_study
from wardround.data.options import DataKeywords, DataOptions, DataSource
from wardround.encoders.public_basis import load_study_bases
from wardround.privacy.site_columns import apply_site_columns, load_site_columns
from wardround.storage import PathLike
from wardround.study import Study
from wardround.validation.findings import Findings
from wardround.validation.loading import check_data


def check(
    data: DataSource,
    study: Study | PathLike | None = None,
    *,
    multi_label: bool | None = None,
    **keywords: Unpack[DataKeywords],
) -> Findings:
    """List every problem in `data`.

    Args:
        data: The site's records.
        study: Sets the labels and inputs. Without it, they are inferred, and note columns are found by name.
        multi_label: Whether a record may have several labels; by default inferred.
        **keywords: Column names.

    Returns:
        The findings. Invalid rows are listed in `errors`, and raise no exception.
    """
    options = DataOptions.from_keywords(**keywords)
    local_study = resolve_study(study) if study else None
    if local_study:
        load_study_bases(local_study)
        local_study, options = apply_site_columns(local_study, load_site_columns(local_study), options)
    return check_data(data, local_study, options, multi_label=multi_label)
