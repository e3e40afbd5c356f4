"""The `init` command."""

from collections.abc import Sequence
from typing import Any, Unpack

from wardround.api.arguments import build_privacy_fields, split_keywords
from wardround.api.prompts import confirm
from wardround.data.options import DataOptions, DataSource, Purpose
from wardround.data.reader import read_records
from wardround.federation.study_builder import StudyKeywords, StudyOptions, assign_new_id, build_study, format_study
from wardround.federation.study_disclosure import review_disclosure
from wardround.outputs.files import check_output
from wardround.storage import PathLike, write_text
from wardround.study import DEFAULT_METHOD, PrivacyLevel, Study


def init(
    data: DataSource,
    out: PathLike,
    *,
    privacy: PrivacyLevel | None = None,
    epsilon: float | None = None,
    method: str = DEFAULT_METHOD,
    settings: dict[str, Any] | None = None,
    labels: Sequence[str] = (),
    hold_out: float = 0.0,
    public_data: DataSource | None = None,
    yes: bool = False,
    overwrite: bool = False,
    **keywords: Unpack[StudyKeywords],
) -> Study:
    """Build a study from one site's data and, with consent to what it discloses, write and return it.

    Args:
        data: The site's records.
        out: The study file to write.
        privacy: The privacy level; by default "private".
        epsilon: The budget per patient at the `private` level.
        method: The method's name.
        settings: The method's settings.
        labels: All labels of the study; by default those in `data`.
        hold_out: The fraction of patients that a site holds out if its data marks no split.
        public_data: A few hundred public records of the same kind, whose principal axes the study will hold.
        yes: Approve without a prompt. It also states that `public_data` is public.
        overwrite: Replace `out` if it exists.
        **keywords: Column names, and `multi_label`, `mask`, `synonyms`, `image_size`, `reports`, `prompt`,
            `image_encoder` and `text_encoder`, which `StudyOptions` describes.
    """
    path = check_output(out, overwrite, [data, public_data])
    study_options, data_keywords = split_keywords(keywords, StudyOptions)
    options, multi_label = DataOptions.from_keywords(**data_keywords), study_options.get("multi_label")
    if options.skip_bad_rows:  # only this needs the checks, which are slow to import
        from wardround.validation.loading import load_validated_records

        records = load_validated_records(data, None, options, Purpose.DRAFTING, multi_label=multi_label).records
    else:
        records = read_records(data, options, Purpose.DRAFTING, multi_label=multi_label)
    privacy_fields = build_privacy_fields(privacy, epsilon)
    study = build_study(
        records,
        method=method,
        settings=settings or {},
        privacy=privacy_fields,
        labels=labels,
        hold_out=hold_out,
        **study_options,
    )
    study = assign_new_id(study)
    public = None
    if public_data is not None:  # only this needs the encoders, which are slow to import
        from wardround.federation.public_data import PublicData, check_uses_public_data

        check_uses_public_data([method], is_private=study.privacy.level == "private")
        public = PublicData.load(public_data, study, records)
    confirm(review_disclosure(study, records, study_options, labels_given=bool(labels)), "May these be public?", yes)
    if public:
        confirm(public.format_summary(), "Is this data public?", yes)
        study = public.add_to_study(study)
    write_text(path, format_study(study))
    return study
