"""The `contribute` command."""

from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

from wardround.api.arguments import resolve_study, to_list
from wardround.api.prompts import create_update_approver
from wardround.data.options import DataKeywords, DataOptions, DataSource
from wardround.federation.site import LocalSite
from wardround.outputs.files import check_not_input, write_idempotently
from wardround.privacy.ledger import open_ledger
from wardround.privacy.withdrawal import Withdrawal
from wardround.storage import PathLike
from wardround.study import Study
from wardround.transports.files import read_state


def contribute(
    data: DataSource,
    study: Study | PathLike,
    name: str,
    out: PathLike,
    *,
    state: PathLike | None = None,
    without: Iterable[str] = (),
    withdrawals: Iterable[PathLike] = (),
    home: PathLike | None = None,
    yes: bool = False,
    overwrite: bool = False,
    **keywords: Unpack[DataKeywords],
) -> Path:
    """Compute this site's update for one round and, with consent, write it.

    Args:
        data: The site's records.
        study: The study, with its roster.
        name: The site's name.
        out: The update file to write.
        state: The coordinator's latest state file, from round 2 on.
        without: The sites that the round excludes.
        withdrawals: The withdrawal files of those sites, in a masked study.
        home: The directory of the site's keys and ledger.
        yes: Approve without a prompt.
        overwrite: Replace `out` if its content differs.
        **keywords: Column names.

    Returns:
        `out`, with `~` expanded.
    """
    withdrawal_paths = to_list(withdrawals)
    check_not_input(out, data, study, state, *withdrawal_paths)
    study, options = resolve_study(study), DataOptions.from_keywords(**keywords)
    signed_withdrawals = [Withdrawal.read(path) for path in withdrawal_paths]
    name, without = study.resolve_site_name(name), tuple(map(study.resolve_site_name, to_list(without)))
    approve = create_update_approver(study, out, yes=yes, overwrite=overwrite)
    with open_ledger(home) as ledger:
        site = LocalSite(data, study, name, ledger, options)
        update = site.contribute(read_state(state, site.phase), approve, without, signed_withdrawals)
    write_idempotently(out, overwrite, update.write)
    return Path(out).expanduser()
