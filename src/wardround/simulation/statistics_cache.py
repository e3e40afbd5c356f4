"""A site's sufficient statistics for the shared model also determine its local model, so they are computed once."""

from tempfile import TemporaryFile
from typing import IO, override

import numpy as np

from wardround.methods.closed_form.exact import ClosedForm
from wardround.methods.protocol import Release, ServerState, Site
from wardround.storage import get_cache_directory
from wardround.study import Study

MIN_CACHED_RECORDS = 500  # with fewer, recomputing the statistics is as fast as reading them
MAX_CACHED_SITES = 20

# By site name. Anonymous temporary files take no memory and are deleted even after a crash.
type StatisticsCache = dict[str, IO[bytes]]


class CachedClosedForm(ClosedForm):
    """Pops a site's statistics from `cache` or, on a miss, computes them and, if `store`, caches them.

    The studies that share a cache must differ only in privacy.
    """

    def __init__(self, study: Study, cache: StatisticsCache, *, store: bool) -> None:
        super().__init__(study)
        self._cache, self._store = cache, store

    @override
    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        if site.name in self._cache:
            with self._cache.pop(site.name) as file:
                file.seek(0)
                for name in self.get_update_shapes(state):
                    release(name, np.load(file))
            return
        statistics: dict[str, np.ndarray] = {}
        super().compute_update(state, site, statistics.__setitem__)  # type: ignore[arg-type]
        if self._store and len(site.dataset) >= MIN_CACHED_RECORDS and len(self._cache) < MAX_CACHED_SITES:
            self._cache[site.name] = TemporaryFile(dir=get_cache_directory())  # noqa: SIM115
        for name in self.get_update_shapes(state):
            release(name, statistics[name])
            if site.name in self._cache:
                np.save(self._cache[site.name], statistics[name])
