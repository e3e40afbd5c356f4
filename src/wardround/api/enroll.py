"""The `enroll` command."""

from typing import Unpack

from wardround.api.arguments import resolve_study
from wardround.api.prompts import create_approver
from wardround.data.options import DataKeywords, DataOptions, DataSource
from wardround.federation.site import LocalSite
from wardround.outputs.files import check_not_input, write_idempotently
from wardround.privacy.ledger import open_ledger
from wardround.storage import PathLike, write_text
from wardround.study import Enrollment, Study


def enroll(
    data: DataSource,
    study: Study | PathLike,
    name: str,
    out: PathLike,
    *,
    home: PathLike | None = None,
    yes: bool = False,
    overwrite: bool = False,
    **keywords: Unpack[DataKeywords],
) -> Enrollment:
    """Generate a site's keys and, with consent, write its public card.

    Args:
        data: The site's records.
        study: The study to enroll in.
        name: The site's name.
        out: The card file to write.
        home: The directory of the site's keys and ledger.
        yes: Approve without a prompt.
        overwrite: Replace `out` if its content differs.
        **keywords: Column names.

    Returns:
        The content of the card.
    """
    check_not_input(out, data, study)
    study, options = resolve_study(study), DataOptions.from_keywords(**keywords)
    name = study.resolve_site_name(name)
    with open_ledger(home) as ledger:
        site = LocalSite(data, study, name, ledger, options)
        enrollment = site.enroll(create_approver(out, yes=yes, overwrite=overwrite))
    write_idempotently(out, overwrite, lambda path: write_text(path, enrollment.model_dump_json(indent=2) + "\n"))
    return enrollment
