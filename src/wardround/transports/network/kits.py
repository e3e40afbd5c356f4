"""Kits: each party's directory of TLS credentials and connection settings. It holds no masking or signing key."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from wardround.errors import ConfigurationError, WardroundError
from wardround.storage import KIT_FILE, PathLike, create_private_directory, create_private_file, read_bytes
from wardround.study import (
    FrozenConfig,
    SiteName,
    Study,
    check_format,
    format_fingerprint,
    normalize_label,
    validate_config,
)
from wardround.transports.network.certificates import KEY_FILE, SERVER_IDENTITY, CertificateAuthority, check_credentials

STUDY_FILE, COORDINATOR_DIRECTORY = "study.toml", "coordinator"
HOST_PATTERN = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,251}[A-Za-z0-9])?"


class KitConfig(FrozenConfig):
    """The content of kit.json. `study` is the fingerprint; `site` is the kit's holder, or None for the coordinator."""

    format: Literal[1] = 1
    study: str
    host: str = Field(pattern=f"^{HOST_PATTERN}$")
    port: int = Field(ge=1, le=65535)
    sites: tuple[SiteName, ...] = Field(min_length=1)
    site: SiteName | None = None

    def get_identity(self, site: str | None) -> str:
        """Return a party's certificate name. NVFLARE's names allow fewer characters than site names do."""
        return SERVER_IDENTITY if site is None else f"site-{self.sites.index(site) + 1}"

    @property
    def address(self) -> str:
        """The server's host and port."""
        return f"{self.host}:{self.port}"

    @property
    def identity(self) -> str:
        """The certificate name of the kit's holder."""
        return self.get_identity(self.site)


@dataclass(frozen=True)
class Kit:
    """A kit directory and its validated config."""

    directory: Path
    config: KitConfig

    @classmethod
    def load(cls, path: PathLike, *, of_site: bool) -> Self:
        """Load and validate the kit at `path`: a site's if `of_site`, otherwise the coordinator's."""
        directory = Path(path).expanduser().resolve()
        try:
            fields = dict(json.loads(read_bytes(directory / KIT_FILE, "kit")))
        except (WardroundError, ValueError, TypeError):
            raise ConfigurationError(
                f"{path} is not a kit. Name one of the directories inside the one that `network provision` wrote."
            ) from None
        check_format(fields.get("format"), 1, path)
        config = validate_config(KitConfig, fields, f"The kit {path}")
        if of_site and config.site not in config.sites:
            raise ConfigurationError(f"{path} is not a site's kit. Name the one that was made for this site.")
        if not of_site and config.site is not None:
            raise ConfigurationError(f"{path} is the kit of the site {config.site!r}. Name the coordinator's.")
        check_credentials(directory, config.identity)
        if os.name == "posix" and all(entry.stat().st_mode & 0o077 for entry in (directory, directory / KEY_FILE)):
            raise ConfigurationError(f"Other users of this machine can read the key in {path}. Run `chmod 700` on it.")
        return cls(directory, config)

    def load_study(self, study: Study | None = None) -> Study:
        """Return the party's own `study` or else the kit's copy, after checking it against the kit's fingerprint."""
        study = study or Study.load(self.directory / STUDY_FILE)
        if study.fingerprint != self.config.study:
            raise ConfigurationError(
                f"The study or its roster has changed: it has the fingerprint {format_fingerprint(study.fingerprint)}, "
                f"and the kit {self.directory} was made for {format_fingerprint(self.config.study)}. Use the study as "
                "it was agreed, or have the coordinator make new kits."
            )
        return study


def write_kits(directory: Path, config: KitConfig, study_text: bytes, days: int) -> dict[str | None, str]:
    """Write one kit for each party, valid for `days`, and return the directory names by site (None: coordinator)."""
    authority, names = CertificateAuthority(days), _assign_directory_names(config.sites)
    for site, name in names.items():
        kit_directory, kit_config = create_private_directory(directory / name), config.model_copy(update={"site": site})
        authority.issue_certificate(kit_config.identity, kit_directory)
        create_private_file(kit_directory / STUDY_FILE).write_bytes(study_text)
        create_private_file(kit_directory / KIT_FILE).write_text(
            kit_config.model_dump_json(indent=2) + "\n", encoding="utf-8"
        )
    return names


def _assign_directory_names(sites: tuple[str, ...]) -> dict[str | None, str]:
    names: dict[str | None, str] = {None: COORDINATOR_DIRECTORY}
    for site in sites:
        name = re.sub(r"[^\w-]+", "-", site).strip("-") or "site"
        while normalize_label(name) in map(normalize_label, names.values()):
            name += "_"
        names[site] = name
    return names
