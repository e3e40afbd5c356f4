"""Waiting for the sites in one round, with a timeout and a quorum."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from wardround.errors import ConfigurationError, WardroundError, format_list
from wardround.log import get_logger
from wardround.privacy.noise import get_min_site_count
from wardround.progress import track_progress
from wardround.study import Study
from wardround.transports.network.job_store import JobStore
from wardround.transports.network.locks import is_running
from wardround.transports.network.messages import RoundTask

logger = get_logger(__name__)

POLL_INTERVAL_SECONDS = 0.05
FIRST_REMINDER_SECONDS = 30.0
PRESENCE_TIMEOUT_SECONDS = 10.0  # a waiting site polls at least every 2 seconds
RESUME_HINT = "Nothing is lost: `wardround network run` resumes from here."
NO_SERVER_MESSAGE = "`wardround network serve` is not running with this kit, so no site can connect. Start it."


@dataclass(frozen=True)
class QuorumPolicy:
    """The minimum number of sites to continue with, and the seconds to wait for the others."""

    quorum: int
    timeout: float

    @classmethod
    def create(cls, quorum: int | None, timeout: float, study: Study, site_count: int) -> Self:
        """Validate the arguments against the study's privacy level. The default `quorum` is `site_count`."""
        min_quorum = 1 if study.privacy.level == "open" else get_min_site_count(site_count)
        if quorum is not None and not min_quorum <= quorum <= site_count:
            raise ConfigurationError(
                f"At the {study.privacy.level} level, the quorum of {site_count} sites is from {min_quorum} to "
                f"{site_count}, not {quorum}. Correct --quorum."
            )
        if not timeout > 0:
            raise ConfigurationError(f"The timeout must be more than 0 seconds, not {timeout}. Correct --timeout.")
        return cls(quorum or site_count, timeout)


@dataclass(frozen=True)
class UpdateCollector:
    """Polls the job store for heartbeats and updates."""

    store: JobStore
    policy: QuorumPolicy

    def wait_for_sites(self, sites: Iterable[str]) -> list[str]:
        """Wait until all `sites` are connected at the same time, and return those that are not at the timeout."""
        missing = sites = list(sites)
        for _ in self._iter_polls(lambda: f"Waiting to begin, for {self._format_sites(missing)}."):
            if not (missing := [site for site in sites if not self._is_present(site)]):
                break
        return missing

    def wait_for_updates(self, sites: Iterable[str], task: RoundTask, on_update: Callable[[str], None]) -> list[str]:
        """Call `on_update(site)` as each update arrives, and return the sites that have none at the timeout."""
        missing = list(sites)
        with track_progress(f"Updates for {task}", len(missing)) as advance:
            for _ in self._iter_polls(lambda: f"Waiting in {task} for {self._format_sites(missing)}."):
                for site in [site for site in missing if self.store.get_update_path(site, task).exists()]:
                    on_update(site)
                    missing.remove(site)
                    advance(1)
                if not missing:
                    break
        return missing

    def check_quorum(self, missing: list[str], expected_count: int, task: RoundTask) -> None:
        """Raise unless the study may continue without the `missing` sites, of `expected_count`."""
        if not is_running("serve", self.store.directory):  # exclusion is permanent, and the site is not at fault
            raise self.create_timeout_error(missing, task, NO_SERVER_MESSAGE)
        if (remaining_count := expected_count - len(missing)) < self.policy.quorum:
            reason = f"That leaves {remaining_count} sites, and the quorum is {self.policy.quorum}."
            raise self.create_timeout_error(missing, task, reason)

    def create_timeout_error(self, missing: list[str], task: RoundTask, reason: str) -> WardroundError:
        """Return the error for `missing` sites; `reason` says why the study cannot continue without them."""
        return WardroundError(
            f"After {self.policy.timeout:g} seconds, {task} still lacks {self._format_sites(missing)}. {reason} "
            + RESUME_HINT
        )

    def _iter_polls(self, format_reminder: Callable[[], str]) -> Iterator[None]:
        """Yield at each poll and once after the timeout, so that the caller's own work never makes a site late."""
        start_time, reminder_seconds = time.monotonic(), FIRST_REMINDER_SECONDS
        while (elapsed := time.monotonic() - start_time) < self.policy.timeout:
            yield
            if elapsed > reminder_seconds:
                logger.warning(format_reminder() if is_running("serve", self.store.directory) else NO_SERVER_MESSAGE)
                reminder_seconds *= 2
            time.sleep(POLL_INTERVAL_SECONDS)
        yield

    def _is_present(self, site: str) -> bool:
        return (age := self.store.get_heartbeat_age(site)) is not None and age < PRESENCE_TIMEOUT_SECONDS

    def _format_sites(self, sites: list[str]) -> str:
        unseen = [site for site in sites if self.store.get_heartbeat_age(site) is None]
        seen = [site for site in sites if site not in unseen]
        parts = [format_list(seen, 100), f"{format_list(unseen, 100)}, not yet connected" if unseen else ""]
        return "; and ".join(filter(None, parts))
