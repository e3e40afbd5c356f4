"""Validation of the settings from which kits are provisioned."""

import re
from collections.abc import Iterable

from wardround.errors import ConfigurationError, format_list
from wardround.methods.registry import build_method
from wardround.privacy.enrollment import check_roster
from wardround.study import Study, normalize_label, validate_config
from wardround.transports.network.kits import HOST_PATTERN, KitConfig

MAX_VALIDITY_DAYS = 3650


def build_kit_config(study: Study, host: str, port: int, sites: Iterable[str], validity_days: int) -> KitConfig:
    """Validate the study and the options of `wardround.network.provision`, and return the kits' configuration."""
    build_method(study)
    check_roster(study)
    if not re.fullmatch(HOST_PATTERN, host):
        raise ConfigurationError(f"--host {host} is not a host name or an IPv4 address. Give the port with --port.")
    if not 1 <= validity_days <= MAX_VALIDITY_DAYS:
        raise ConfigurationError(f"Kits last from 1 to {MAX_VALIDITY_DAYS} days, not {validity_days}. Correct --days.")
    fields = {"study": study.fingerprint, "host": host, "port": port, "sites": _resolve_site_names(study, sites)}
    return validate_config(KitConfig, fields, "The network")


def _resolve_site_names(study: Study, sites: Iterable[str]) -> tuple[str, ...]:
    names = tuple(sorted(map(study.resolve_site_name, sites)))
    if study.roster and names and names != study.site_names:
        raise ConfigurationError(
            f"The roster already names the sites: {format_list(study.site_names, 100)}. Leave out --site."
        )
    if not (study.roster or names):
        raise ConfigurationError("The study has no roster. Name each of its sites with --site.")
    if len(set(map(normalize_label, names))) < len(names):
        raise ConfigurationError(
            f"Two sites have the same name, ignoring case and spaces: {format_list(names, 100)}. Rename one --site."
        )
    return study.site_names or names
