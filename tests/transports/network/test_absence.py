"""Quorum and timeout: a study continues only where that is safe; otherwise it stops, and can be resumed."""

import shutil
from contextlib import suppress

import numpy as np
import pytest

import wardround
from tests.support.datasets import CLINICS, read_dataset
from tests.support.methods import load_sites
from tests.support.network import wait_until
from wardround import Study, WardroundError
from wardround.errors import ConfigurationError, PrivacyError, ProtocolError
from wardround.federation.aggregator import RoundAggregator
from wardround.federation.client import SiteClient
from wardround.federation.phases import TrainingPhase
from wardround.methods.registry import build_method
from wardround.privacy.accounting import compute_mu
from wardround.privacy.ledger import open_ledger
from wardround.transports.in_process import run_federation
from wardround.transports.network.job_store import JobStore

pytestmark = [pytest.mark.network, pytest.mark.slow]

FOUR_SITES = CLINICS[:4]
MIN_TIMEOUT = 1e-9  # expires after one poll
REFINE = {"method": "refine", "settings": {"rounds": 3}}


def run_until_timeout(federation, *present, **options):
    """Time out once, which leaves the task posted, and wait for the updates of the `present` sites."""
    with pytest.raises(WardroundError, match="still lacks") as error:
        federation.run(timeout=MIN_TIMEOUT, evaluate=False, **options)
    wait_until(lambda: federation.has_delivered(*present))
    return str(error.value)


def run_until_finished(federation, **options):
    """Retry with a timeout too short for any site, so that the set of absent sites does not depend on timing."""

    def try_run():
        try:
            return federation.run(timeout=MIN_TIMEOUT, **options)
        except WardroundError as error:
            if "the quorum is" not in str(error):
                raise

    return wait_until(try_run)


def inject_crash(round_number, name, monkeypatch):
    update = SiteClient.create_update

    def crash_once(self, dataset, server_state, *rest):
        if (self.name, server_state.state.round + 1) == (name, round_number) and not crashes:
            crashes.append(name)
            raise MemoryError
        return update(self, dataset, server_state, *rest)

    crashes = []
    monkeypatch.setattr(SiteClient, "create_update", crash_once)


def predict_with_simulation(parties, names):
    method, sites = load_sites(parties)
    return run_federation(method, {name: sites[name] for name in names}).model.predict_proba(parties.table)


@pytest.mark.parametrize("level", ["private", "masked", "open"])
def test_run_without_quorum_names_absent_site_and_resumes(consortium, create_federation, level):
    federation = create_federation(consortium(level, FOUR_SITES))
    federation.serve()
    federation.join_all(FOUR_SITES[:3])
    run_until_timeout(federation, *(FOUR_SITES[:3] if level == "open" else ()))
    with pytest.raises(WardroundError, match=r"round 1 still lacks 'elm', not yet connected\. .* the quorum is 4"):
        federation.run(timeout=MIN_TIMEOUT)
    assert not federation.out.exists()

    federation.join("elm")
    assert federation.run().sites == FOUR_SITES


@pytest.mark.parametrize("level", ["masked", "open"])
def test_run_with_quorum_gives_exact_model_of_present_sites(consortium, create_federation, level):
    parties = consortium(level, FOUR_SITES, **REFINE)
    federation = create_federation(parties)
    federation.serve()
    federation.join_all(FOUR_SITES[:3])
    model = run_until_finished(federation, quorum=3, evaluate=False)

    assert model.sites == FOUR_SITES[:3]
    np.testing.assert_array_equal(model.predict_proba(parties.table), predict_with_simulation(parties, FOUR_SITES[:3]))
    with pytest.raises(ProtocolError, match="continued without 'elm'"):
        federation.join("elm").result()


@pytest.mark.parametrize("level", ["private", "open"])
def test_run_with_quorum_survives_site_crash_at_no_extra_cost(consortium, create_federation, monkeypatch, level):
    parties = consortium(level, FOUR_SITES, **REFINE)
    federation = create_federation(parties)
    inject_crash(2, "elm", monkeypatch)
    federation.serve()
    *other_futures, elm_future = federation.join_all()
    wait_until(lambda: run_until_timeout(federation) and elm_future.done())
    model = run_until_finished(federation, quorum=3)

    assert model.sites == FOUR_SITES[:3] == other_futures[0].result().sites
    assert parties.get_epsilon_spent("ash") == pytest.approx(4 if level == "private" else 0, abs=1e-4)


def test_run_masked_requires_withdrawal_of_crashed_site(consortium, create_federation, monkeypatch):
    parties = consortium("masked", FOUR_SITES, **REFINE)
    federation = create_federation(parties)
    inject_crash(2, "elm", monkeypatch)
    federation.serve()
    elm_future = federation.join_all()[-1]
    wait_until(lambda: run_until_timeout(federation) and elm_future.done())
    wait_until(lambda: federation.has_delivered(*FOUR_SITES[:3]))

    with pytest.raises(WardroundError, match=r"round 2 still lacks 'elm'\. .*wardround withdraw"):
        federation.run(quorum=3, timeout=MIN_TIMEOUT)
    with pytest.raises(PrivacyError, match="Ask 'elm' to run `wardround withdraw`"):
        federation.run(without="elm")
    assert federation.run(withdrawals=parties.withdraw("elm")).sites == FOUR_SITES[:3]


def test_run_private_excludes_unconnected_site_in_first_attempt(consortium, create_federation, monkeypatch):
    aggregates, advance_state = [], RoundAggregator.advance_state
    monkeypatch.setattr(
        RoundAggregator, "advance_state", lambda self, total: aggregates.append(total) or advance_state(self, total)
    )
    federation = create_federation(consortium("private"))
    federation.serve()
    federation.join_all(FOUR_SITES)
    run_until_timeout(federation)  # the default quorum needs 'fir'
    assert run_until_finished(federation, quorum=4, evaluate=False).sites == FOUR_SITES
    assert aggregates[0].noise["sums"] * compute_mu(4, 1e-5) * 0.9**0.5 == pytest.approx((4 / 3) ** 0.5, rel=1e-4)


def test_run_private_rejects_third_attempt(consortium, create_federation, monkeypatch):
    parties = consortium("private", enroll=False)
    parties.tables["oak"] = parties.tables["fir"]
    wardround.roster([parties.enroll(name) for name in parties.tables], parties.study)
    federation = create_federation(parties)
    federation.serve()
    inject_crash(1, "fir", monkeypatch)
    fir_future = federation.join_all(CLINICS)[-1]
    federation.job_store.record_heartbeat("oak")
    wait_until(lambda: run_until_timeout(federation) and fir_future.done())
    run_until_timeout(federation, *FOUR_SITES, without="oak")
    with pytest.raises(PrivacyError, match=r"a third total would reveal too much\. It needs 'fir'"):
        federation.run(quorum=4, timeout=MIN_TIMEOUT)

    federation.join("fir")
    assert federation.run().sites == CLINICS


def test_run_gives_same_model_after_crash_before_each_journal_write(consortium, create_federation, monkeypatch):
    parties, write_journal, crashes = consortium("masked", FOUR_SITES[:3], **REFINE), JobStore.write_journal, set()

    def crash_once(self, journal):
        if (step := (journal.call.key, journal.posted)) not in crashes:
            crashes.add(step)
            raise MemoryError
        write_journal(self, journal)

    def try_run():
        with suppress(MemoryError):
            return federation.run(evaluate=False)

    monkeypatch.setattr(JobStore, "write_journal", crash_once)
    federation = create_federation(parties)
    federation.serve()
    federation.join_all()
    np.testing.assert_array_equal(
        wait_until(try_run).predict_proba(parties.table), predict_with_simulation(parties, FOUR_SITES[:3])
    )
    assert len(crashes) == 7
    assert [log["round"] for log in federation.job_store.read_journal().rounds] == [1, 2, 3]


def test_provision_again_rejects_old_kits_and_keeps_progress(consortium, create_federation, tmp_path):
    federation = create_federation(consortium("private", FOUR_SITES[:3]))
    stop = federation.serve()
    old_kit = shutil.copytree(federation.kits["cedar"], tmp_path / "old")
    federation.join_all(FOUR_SITES[:2])
    run_until_timeout(federation, *FOUR_SITES[:2])
    stop()

    federation.provision()
    federation.serve()
    assert federation.has_delivered(*FOUR_SITES[:2])
    with pytest.raises(ProtocolError, match="Ask the coordinator for the newest kit"):
        federation.join("cedar", kit=old_kit).result()
    federation.join("cedar")
    assert federation.run(evaluate=False).sites == FOUR_SITES[:3]


@pytest.mark.parametrize(("first_excluded", "second_excluded"), [((), ("elm",)), (("elm",), ())])
def test_create_update_masked_allows_one_site_set_in_round_1(consortium, first_excluded, second_excluded):
    parties = consortium("masked", FOUR_SITES)
    study = Study.load(parties.study)
    phase, dataset = TrainingPhase(build_method(study), study), read_dataset(parties.tables["ash"], study)
    with open_ledger(parties.homes / "ash") as ledger:
        site = SiteClient(phase, "ash", ledger, presence_check=True)
        checksums = [
            site.create_update(dataset, phase.create_initial_state(), print, first_excluded).checksum for _ in range(2)
        ]
        assert checksums[0] == checksums[1]
        with pytest.raises(PrivacyError, match="Ask 'elm' to run `wardround withdraw`"):
            site.create_update(dataset, phase.create_initial_state(), print, second_excluded)


def test_join_masked_rejects_exclusion_after_round_1(consortium, create_federation):
    federation = create_federation(consortium("masked", FOUR_SITES, **REFINE))
    stop = federation.serve()
    sites = federation.join_all()
    run_until_timeout(federation, *FOUR_SITES)
    stop()
    run_until_timeout(federation)

    journal = federation.job_store.read_journal()
    assert journal.call.round == 2
    task = journal.call.model_copy(update={"absent": ("elm",), "attempt": 2})
    federation.job_store.write_journal(journal.model_copy(update={"call": task}))
    federation.serve()
    for site in sites[:3]:
        with pytest.raises(PrivacyError, match="a second exact total would reveal it"):
            site.result()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quorum": 3}, "quorum of 5 sites is from 4 to 5, not 3"),
        ({"quorum": 6}, "from 4 to 5, not 6"),
        ({"timeout": 0}, "more than 0 seconds"),
        ({"without": "oak"}, "--without names 'oak'"),
    ],
)
def test_run_rejects_invalid_options(consortium, create_federation, options, message):
    with pytest.raises(ConfigurationError, match=message):
        create_federation(consortium("private")).run(**options)


def test_run_excludes_no_site_while_server_is_down(consortium, create_federation):
    federation = create_federation(consortium("open", FOUR_SITES[:2]))
    stop = federation.serve()
    federation.join_all(FOUR_SITES[:1])
    run_until_timeout(federation, "ash")
    stop()
    with pytest.raises(WardroundError, match=r"still lacks 'birch'.* serve` is not running"):
        federation.run(quorum=1, timeout=MIN_TIMEOUT, evaluate=False)
    assert federation.call.absent == ()
