"""Methods of several rounds: crashes, divergence, drop-outs and memory."""

import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest

import wardround
from tests.support.datasets import CLINICS, read_dataset
from wardround import Model, Study, WardroundError
from wardround.errors import PrivacyError, ProtocolError
from wardround.methods import registry
from wardround.methods.protocol import Method, ServerState
from wardround.models.classifier import Classifier
from wardround.privacy.accounting import compute_epsilon, compute_mu
from wardround.serialization import TensorFile
from wardround.study import FrozenConfig
from wardround.transports.in_process import run_federation

THREE_SITES, FOUR_SITES = CLINICS[:3], CLINICS[:4]


class CountingSettings(FrozenConfig):
    rounds: int = 3
    width: int = 2
    share: float = 0.25
    diverging: str = ""


class ConstantClassifier(Classifier):
    kind = "stand-in"
    deserialize = None

    def __init__(self, tensors):
        self.tensors = tensors

    def predict_probabilities(self, dataset):
        return np.full(dataset.indicators.shape, 1 / len(dataset.study.labels))

    def serialize(self):
        return {}, self.tensors


class CountingMethod(Method[CountingSettings]):
    """Sums each site's patient count, multiplied by the round count in its client state."""

    name, settings_class = "census", CountingSettings
    rounds = property(lambda self: self.settings.rounds)

    def initialize_state(self, enrollments):
        return ServerState(tensors={"sum": np.zeros(self.settings.width)})

    def get_update_shapes(self, state):
        return {"count": (self.settings.width,)}

    def compute_update(self, state, site, release):
        round_count = site.client_state.get("answered", np.zeros(())) + 1
        count = np.nan if (site.name, state.round) == (self.settings.diverging, 2) else len(set(site.dataset.patients))
        release("count", np.full(self.settings.width, count * round_count), 10, self.settings.share)
        return {"answered": np.asarray(round_count)}

    def aggregate_updates(self, state, total):
        return ServerState(state.round + 1, {"sum": state.tensors["sum"] + total.sums["count"]})

    def build_classifier(self, state):
        return ConstantClassifier(state.tensors)


@pytest.fixture
def create_counting_parties(consortium, monkeypatch):
    monkeypatch.setitem(registry.METHODS, "census", registry.MethodEntry(f"{__name__}:CountingMethod"))
    return lambda level, names=THREE_SITES, **settings: consortium(level, names, method="census", settings=settings)


def count_patients(parties, names):
    return sum(parties.tables[name].query("split == 'train'")["patient"].nunique() for name in names)


def run_first_round(parties):
    state, files = parties.directory / "state", parties.contribute_all(suffix="1")
    assert parties.combine(files, state=state) is None
    return state, files


@pytest.mark.parametrize("level", ["open", "masked"])
def test_contribute_and_combine_are_idempotent(create_counting_parties, level):
    parties, model = create_counting_parties(level), None
    state = parties.directory / "state"
    for round_number in (1, 2, 3):
        for _ in range(2):
            files = parties.contribute_all(suffix=str(round_number), state=state if round_number > 1 else None)
        for _ in range(2):
            model = parties.combine(files, state=state, overwrite=True)
    assert model.classifier.tensors["sum"][0] == (1 + 2 + 3) * count_patients(parties, THREE_SITES)


def test_contribute_crash_during_write_spends_nothing(create_counting_parties, monkeypatch):
    parties = create_counting_parties("private")

    def raise_interrupt(self, path, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as crash, pytest.raises(KeyboardInterrupt):
        crash.setattr(TensorFile, "write", raise_interrupt)
        parties.contribute("ash")
    assert parties.get_epsilon_spent("ash") == 0
    assert parties.run_all_rounds().sites == THREE_SITES


def test_contribute_accumulates_budget_and_rejects_overspending(create_counting_parties):
    parties = create_counting_parties("private", share=0.4)
    state, _ = run_first_round(parties)
    assert parties.get_epsilon_spent("ash") == pytest.approx(compute_epsilon(0.4**0.5 * compute_mu(4, 1e-5), 1e-5))
    parties.combine(parties.contribute_all(suffix="2", state=state), state=state)
    assert parties.get_epsilon_spent("ash") == pytest.approx(compute_epsilon(0.8**0.5 * compute_mu(4, 1e-5), 1e-5))
    with pytest.raises(ValueError, match=r"120\.0% of the study's privacy budget"):
        parties.contribute("ash", "3", state=state)
    assert not (parties.directory / "3").exists()


def test_contribute_rejects_second_state_for_one_round(create_counting_parties):
    parties = create_counting_parties("private")
    state, _ = run_first_round(parties)
    parties.contribute("ash", "2", state=state)
    state_file = TensorFile.read(state)
    TensorFile("state", state_file.header, {"sum": state_file.tensors["sum"] + 1}).write(state)
    with pytest.raises(PrivacyError, match="from another state, and answers a round once"):
        parties.contribute("ash", "again", state=state)


def test_combine_keeps_state_after_stale_or_missing_update(create_counting_parties):
    parties = create_counting_parties("open")
    state, stale_updates = run_first_round(parties)
    original_state_bytes, current_updates = state.read_bytes(), parties.contribute_all(suffix="2", state=state)
    for files, message in [
        ([stale_updates[0], *current_updates[1:]], "'ash'.* is for round 1"),
        (current_updates[1:], "no update from 'ash'"),
    ]:
        with pytest.raises(ProtocolError, match=message):
            parties.combine(files, state=state)
        assert state.read_bytes() == original_state_bytes


@pytest.mark.parametrize("level", ["open", "masked"])
def test_later_rounds_exclude_dropped_site(create_counting_parties, level):
    parties = create_counting_parties(level, FOUR_SITES)
    state, _ = run_first_round(parties)
    dropout_options = {"without": ["elm"], "withdrawals": [parties.withdraw("elm")]} if level == "masked" else {}
    parties.combine(
        parties.contribute_all(THREE_SITES, "2", state=state, **dropout_options), state=state, without=["elm"]
    )
    model = parties.combine(parties.contribute_all(THREE_SITES, "3", state=state), state=state)
    assert model.classifier.tensors["sum"][0] == count_patients(parties, FOUR_SITES) + (2 + 3) * count_patients(
        parties, THREE_SITES
    )


def test_simulate_names_diverging_site_and_keeps_checkpoint(create_counting_parties, clinics, tmp_path):
    with pytest.raises(WardroundError, match=r"'cedar'.*NaN.*last good round is saved in"):
        wardround.simulate(
            clinics, tmp_path / "out", study=create_counting_parties("open", diverging="cedar").study, site="clinic"
        )
    [checkpoint] = (tmp_path / "out" / "checkpoints").iterdir()
    assert wardround.inspect(checkpoint)["round"] == 2


def test_run_federation_memory_is_constant_in_sites_and_rounds(create_counting_parties, clinics):
    def measure_peak_memory(sites, rounds):
        study = Study.load(create_counting_parties("open", width=200_000, rounds=rounds).study)
        dataset = read_dataset(clinics, study)
        datasets = {str(n): dataset.take(np.arange(n, n + 3)) for n in range(sites)}
        tracemalloc.start()
        try:
            run_federation(CountingMethod(study), datasets)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_memory(1, 1)  # loads the encoders
    assert max(measure_peak_memory(30, 5), measure_peak_memory(3, 50)) < 1.1 * measure_peak_memory(3, 5)


@pytest.mark.slow
def test_simulate_resumes_to_same_model_after_kill(consortium, clinics, tmp_path):
    settings = {"rounds": 6, "local_epochs": 1, "batch_size": 64, "fusion": "dual-projection"}
    study = consortium("open", method="scaffold", settings=settings).study
    wardround.simulate(clinics, tmp_path / "whole", study=study, site="clinic")

    output_directory = tmp_path / "killed"
    command = [
        sys.executable,
        "-m",
        "wardround",
        "simulate",
        clinics,
        "--study",
        study,
        "--site",
        "clinic",
        "--out",
        output_directory,
    ]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(output_directory.glob("checkpoints/scaffold-*")):
            time.sleep(0.005)
        process.kill()
    [checkpoint] = output_directory.glob("checkpoints/scaffold-*")
    saved = wardround.inspect(checkpoint)["rounds"]
    assert 1 <= len(saved) < 6

    [run] = wardround.simulate(clinics, output_directory, study=study, site="clinic")["runs"]
    assert run["rounds"][: len(saved)] == saved  # equal timings show that the rounds were not rerun
    expected, resumed = (
        Model.load(directory / "model").predict_proba(clinics) for directory in (tmp_path / "whole", output_directory)
    )
    np.testing.assert_array_equal(expected, resumed)
    assert not (output_directory / "checkpoints").exists()
