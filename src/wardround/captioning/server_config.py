"""The address of a site's report server, and the consent to send images to it. No study or model file sets either."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from wardround.errors import ConfigurationError, PrivacyError

SERVER_VARIABLE = "WARDROUND_REPORT_SERVER"
KEY_VARIABLE = "WARDROUND_REPORT_KEY"
CONSENT_VARIABLE = "WARDROUND_REPORT_ALLOW_HOST"
TIMEOUT_VARIABLE = "WARDROUND_REPORT_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 120.0
MAX_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True)
class ServerConfig:
    """An OpenAI-compatible server. Construction fails for a non-loopback host unless `allowed_host` equals it."""

    url: str
    key: str = field(default="", repr=False)
    allowed_host: str = ""
    timeout: float = DEFAULT_TIMEOUT_SECONDS

    def __post_init__(self) -> None:
        if not _is_plain_url(self.url):
            # The URL is not quoted, since it may contain a password.
            raise ConfigurationError(
                "The report server's address must look like http://localhost:8000/v1, with no user, password or "
                f"query. Correct it; an API key goes in {KEY_VARIABLE}."
            )
        if not re.fullmatch(r"[!-~]*", self.key):
            raise ConfigurationError(f"The API key has spaces or is not printable ASCII. Correct {KEY_VARIABLE}.")
        if not 0 < self.timeout <= MAX_TIMEOUT_SECONDS:
            raise ConfigurationError(
                f"timeout is {self.timeout:g}, but must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds. "
                f"Correct --timeout or {TIMEOUT_VARIABLE}."
            )
        if not self.is_loopback and self.allowed_host.casefold() != self.host:
            raise PrivacyError(
                f"The report server {self.host} is not this machine, and patients' images would be sent to it. Nothing "
                f"was sent. If this site permits that, set {CONSENT_VARIABLE}={self.host}, or give `describe` "
                f"--allow-host {self.host}."
            )

    @classmethod
    def resolve(
        cls, url: str | None = None, key: str | None = None, allow_host: str | None = None, timeout: float | None = None
    ) -> Self | None:
        """Take each setting from its argument, else from its environment variable. Return None if there is no URL."""
        if not (url := url or os.environ.get(SERVER_VARIABLE)):
            return None
        if timeout is None:
            value = os.environ.get(TIMEOUT_VARIABLE)
            try:
                timeout = float(value or DEFAULT_TIMEOUT_SECONDS)
            except ValueError:
                raise ConfigurationError(f"{TIMEOUT_VARIABLE} is {value!r}. Set it to a number of seconds.") from None
        key, allow_host = key or os.environ.get(KEY_VARIABLE, ""), allow_host or os.environ.get(CONSENT_VARIABLE, "")
        return cls(url.strip(), key.strip(), allow_host.strip(), timeout)

    @property
    def host(self) -> str:
        """The URL's host name, in lower case."""
        return urlsplit(self.url).hostname or ""

    @property
    def is_loopback(self) -> bool:
        """Whether `host` is a loopback literal or "localhost". DNS is not consulted, since its answer may change."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def endpoint(self) -> str:
        """The URL of the chat completions endpoint."""
        parts = urlsplit(self.url)
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return f"{parts.scheme}://{parts.netloc}{path}/chat/completions"


def _is_plain_url(url: str) -> bool:
    """Accept only URLs on whose host all parsers agree."""
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./~-]*)?", url, re.ASCII):
        return False
    try:
        return urlsplit(url).port != 0
    except ValueError:
        return False
