import threading
from contextlib import ExitStack

import pytest

from tests.support.network import ThreadFederation
from wardround.federation.client import SiteClient
from wardround.federation.phases import TrainingPhase
from wardround.transports.network import client


@pytest.fixture
def create_federation(monkeypatch):
    """Return a factory of federations whose parties are threads of this process."""
    stop_event, lock, iter_backoff = threading.Event(), threading.RLock(), client.iter_backoff

    def iter_until_stopped():
        for _ in iter_backoff():
            if stop_event.is_set():
                raise KeyboardInterrupt
            yield

    def synchronize(function):
        def call_with_lock(*arguments):
            with lock:  # threads share torch's random state, whereas real parties do not
                return function(*arguments)

        return call_with_lock

    monkeypatch.setattr(client, "iter_backoff", iter_until_stopped)
    monkeypatch.setattr(SiteClient, "create_update", synchronize(SiteClient.create_update))
    monkeypatch.setattr(TrainingPhase, "create_initial_state", synchronize(TrainingPhase.create_initial_state))
    with ExitStack() as federations:
        yield lambda parties, **options: federations.enter_context(ThreadFederation(parties, stop_event, **options))
