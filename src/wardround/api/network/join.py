"""The `network join` command."""

from contextlib import closing
from functools import partial
from typing import Unpack

from wardround.api.arguments import resolve_study
from wardround.api.prompts import ask_consent
from wardround.data.options import DataKeywords, DataOptions, DataSource
from wardround.federation.site import LocalSite
from wardround.models.model import Model
from wardround.outputs.directories import MODEL_LAYOUT, check_output_directory
from wardround.privacy.ledger import open_ledger
from wardround.storage import PathLike
from wardround.study import Study
from wardround.transports.network.client import CoordinatorClient
from wardround.transports.network.kits import Kit
from wardround.transports.network.locks import hold_command_lock
from wardround.transports.network.site_worker import run_site_worker


def join(
    data: DataSource,
    kit: PathLike,
    *,
    study: Study | PathLike | None = None,
    out: PathLike | None = None,
    home: PathLike | None = None,
    yes: bool = False,
    overwrite: bool = False,
    **keywords: Unpack[DataKeywords],
) -> Model:
    """Validate the data, ask for consent once, and answer the coordinator until the study is finished.

    Args:
        data: The site's records.
        kit: The site's kit.
        study: The site's own copy of the study; by default the kit's.
        out: The directory for the finished model.
        home: The directory of the site's keys and ledger.
        yes: Approve without a prompt.
        overwrite: Replace an earlier model in `out`.
        **keywords: Column names.

    Returns:
        The finished model.
    """
    if out:
        check_output_directory(out, MODEL_LAYOUT, overwrite, [data, kit, study])
    site_kit = Kit.load(kit, of_site=True)
    study, config = site_kit.load_study(resolve_study(study) if study else None), site_kit.config
    name = str(config.site)
    with (
        open_ledger(home) as ledger,
        hold_command_lock("join", ledger.get_account_directory(study.protocol_fingerprint, name)),
        closing(CoordinatorClient(site_kit)) as client,
    ):
        site = LocalSite(data, study, name, ledger, DataOptions.from_keywords(**keywords))
        model = run_site_worker(client, site.join(partial(ask_consent, yes=yes), config.address, config.sites))
    if out:
        model.save(out, overwrite=overwrite)
    return model
