"""The `network provision` command."""

from collections.abc import Iterable
from pathlib import Path

from wardround.api.arguments import to_list
from wardround.outputs.directories import KITS_LAYOUT, check_output_directory, replace_output_directory
from wardround.storage import PathLike, read_bytes
from wardround.study import Study
from wardround.transports.network.kits import write_kits
from wardround.transports.network.provisioning import build_kit_config


def provision(
    study: PathLike,
    out: PathLike,
    *,
    host: str,
    port: int = 8443,
    sites: Iterable[str] = (),
    days: int = 365,
    overwrite: bool = False,
) -> dict[str | None, Path]:
    """Write a kit for the coordinator and for each site.

    Args:
        study: The study file.
        out: The output directory.
        host: The coordinator's host name or IPv4 address, as the sites reach it.
        port: The port that the sites connect to.
        sites: The site names, for an open study without a roster.
        days: The validity period of the certificates.
        overwrite: Replace earlier kits. The coordinator's round state is kept.

    Returns:
        Each kit's directory by site name. The coordinator's key is None.
    """
    directory = check_output_directory(out, KITS_LAYOUT, overwrite)
    config = build_kit_config(Study.load(study), host, port, to_list(sites), days)
    with replace_output_directory(directory, KITS_LAYOUT) as staging_directory:
        names = write_kits(staging_directory, config, read_bytes(study, "study"), days)
    return {site: directory / name for site, name in names.items()}
