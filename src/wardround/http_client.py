"""The connection pool and the retry policy of every HTTP request that wardround makes itself."""

import threading
from contextlib import suppress
from typing import Any, Self
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

from urllib3 import BaseHTTPResponse, PoolManager, ProxyManager, Retry, make_headers
from urllib3.exceptions import InvalidHeader
from urllib3.util import parse_url

MAX_ATTEMPTS = 5
BACKOFF_FACTOR_SECONDS = 1.0
MAX_DELAY_SECONDS = 60
TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


class RequestCancelledError(Exception):
    """The request's `cancel_event` was set while it waited for its next attempt."""


class _CancellableRetry(Retry):
    """Waits on an event instead of sleeping, and falls back to the backoff if `Retry-After` is malformed."""

    cancel_event: threading.Event

    def new(self, **options: Any) -> Self:
        retry = super().new(**options)
        retry.cancel_event = self.cancel_event
        return retry

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        delay_seconds = max(self.get_backoff_time(), self.backoff_factor)
        if response is not None:
            with suppress(InvalidHeader):
                delay_seconds = max(delay_seconds, self.get_retry_after(response) or 0)
        if self.cancel_event.wait(delay_seconds):
            raise RequestCancelledError


def create_pool(url: str, *, use_proxy: bool, **options: Any) -> PoolManager:
    """Create a connection pool for requests to `url`.

    Args:
        url: Selects the proxy, by its scheme and host.
        use_proxy: Whether the environment's proxy variables apply. Must be false for requests with patient data.
        **options: Passed to `urllib3.PoolManager`.

    Returns:
        The pool, which is a context manager.
    """
    if use_proxy:
        target = parse_url(url)
        if (proxy_url := getproxies().get(str(target.scheme))) and not proxy_bypass(str(target.netloc)):
            proxy_url = proxy_url if "://" in proxy_url else f"http://{proxy_url}"
            credentials = parse_url(proxy_url).auth
            proxy_headers = make_headers(proxy_basic_auth=credentials and unquote(credentials))
            return ProxyManager(proxy_url, proxy_headers=proxy_headers, **options)
    return PoolManager(**options)


def create_retry(cancel_event: threading.Event | None = None) -> Retry:
    """Create the policy for one request: exponential backoff, or longer if `Retry-After` says so.

    Args:
        cancel_event: Once set, a request that waits for its next attempt raises `RequestCancelledError`.

    Returns:
        A policy that retries connection errors, timeouts and `TRANSIENT_STATUSES` for any method. After the last
        attempt the response is returned, whatever its status.
    """
    retry = _CancellableRetry(
        total=MAX_ATTEMPTS - 1,
        allowed_methods=None,
        status_forcelist=TRANSIENT_STATUSES,
        raise_on_status=False,
        backoff_factor=BACKOFF_FACTOR_SECONDS,
        backoff_max=MAX_DELAY_SECONDS,
        retry_after_max=MAX_DELAY_SECONDS,
    )
    retry.cancel_event = cancel_event or threading.Event()
    return retry
