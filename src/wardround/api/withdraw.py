"""The `withdraw` command."""

from pathlib import Path

from wardround.api.arguments import resolve_study
from wardround.api.prompts import confirm
from wardround.federation.site import withdraw_site
from wardround.outputs.files import check_output
from wardround.privacy.ledger import open_ledger
from wardround.storage import PathLike, write_text
from wardround.study import Study


def withdraw(
    study: Study | PathLike,
    name: str,
    out: PathLike,
    *,
    home: PathLike | None = None,
    yes: bool = False,
    overwrite: bool = False,
) -> Path:
    """Leave a study permanently, and write the signed withdrawal that lets a masked study finish.

    Args:
        study: The study, with its roster.
        name: The site's name.
        out: The withdrawal file to write.
        home: The directory of the site's keys and ledger.
        yes: Approve without a prompt.
        overwrite: Replace `out` if it exists.

    Returns:
        `out`, with `~` expanded.
    """
    path, study = check_output(out, overwrite, [study]), resolve_study(study)
    confirm([f"{name} will never be able to contribute to this study again."], "Withdraw?", yes)
    with open_ledger(home) as ledger:
        write_text(path, withdraw_site(study, name, ledger).model_dump_json(indent=2) + "\n")
    return path
