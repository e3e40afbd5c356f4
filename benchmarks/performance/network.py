"""The network transport on loopback. `network-overhead` and `network-finetune` need 14 GB of free memory."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

import wardround
from benchmarks.baselines.nvflare_echo import find_free_port, measure_round_costs
from benchmarks.harness import Options, Row, Table, create_temporary_directory
from wardround import network
from wardround.data.options import DataOptions
from wardround.data.reader import read_study_records
from wardround.encoders.dataset import EncodedDataset
from wardround.federation.client import SiteClient
from wardround.federation.phases import TrainingPhase
from wardround.federation.site import UnattendedSite
from wardround.federation.study_builder import format_roster, format_study
from wardround.methods.protocol import Aggregate, Method, Release, ServerState, Shapes, Site
from wardround.methods.registry import build_method
from wardround.privacy.ledger import open_ledger
from wardround.study import FrozenConfig, PrivacyLevel, Study
from wardround.terminal import get_console
from wardround.transports.network.client import CoordinatorClient
from wardround.transports.network.job_store import JobStore
from wardround.transports.network.kits import Kit
from wardround.transports.network.round_scheduler import RoundScheduler
from wardround.transports.network.site_worker import run_site_worker
from wardround.transports.network.update_collector import QuorumPolicy

SITE_COUNT, TIMED_ROUND_COUNT = 3, 2
NOTES = pd.DataFrame({"note": ["cough", "fever"], "label": ["a", "b"], "patient": ["1", "2"]})
# (level, values per update, site counts), sized like the default method's update on images.
SIZING_CASES: list[tuple[PrivacyLevel, int, tuple[int, ...]]] = [
    ("private", 135_000, (3, 30, 100)),
    ("masked", 4_750_000, (3, 10)),
]


class Echo(Method[FrozenConfig]):
    """A method without training, so that a round costs only its transfer, verification and averaging."""

    name, settings_class, rounds = "echo", FrozenConfig, 100

    def __init__(self, study: Study, sizes: list[int], send_back: bool) -> None:
        super().__init__(study)
        self.sizes, self.send_back = sizes, send_back

    def initialize_state(self, cards: Aggregate) -> ServerState:
        rng = np.random.default_rng(0)
        return ServerState(tensors={str(index): rng.random(size, np.float32) for index, size in enumerate(self.sizes)})

    def get_update_shapes(self, state: ServerState) -> Shapes:
        return {str(index): (size,) for index, size in enumerate(self.sizes)}

    def compute_update(self, state: ServerState, site: Site, release: Release) -> None:
        for name, shape in self.get_update_shapes(state).items():
            tensor = state.tensors[name] if self.send_back else np.ones(shape)
            release(name, tensor, 1.0, 1 / self.rounds / len(self.sizes))

    def aggregate_updates(self, state: ServerState, total: Aggregate) -> ServerState:
        means = {name: (sums / len(total.sites)).astype(np.float32) for name, sums in total.sums.items()}
        return ServerState(state.round + 1, means if self.send_back else {})

    def build_classifier(self, state: ServerState) -> Any:
        raise NotImplementedError("the benchmark stops before the last round")


@dataclass(frozen=True)
class RoundCosts:
    """The seconds of each timed round and, by party, the CPU seconds of a round and the peak bytes."""

    seconds: list[float]
    cpu: dict[str, float]
    memory: dict[str, int]
    update_bytes: float


@cache
def build_omnimed_study() -> Study:
    from wardround.papers.omnimed import REFERENCE
    from wardround.synthetic.notes import CLASSES

    method = {"name": "fedavg", "rounds": 2, "local_epochs": 1, **REFERENCE.settings}
    return Study(labels=CLASSES, method=method, privacy={"level": "open"}, image=REFERENCE.image, text=REFERENCE.text)


def run_quietly(party: Callable[..., object], *arguments: object, **options: object) -> None:
    get_console().quiet = True
    party(*arguments, **options)


def run_sites(method: Echo, kits: list[Path], directory: Path) -> None:
    """Run several sites in this process, each with its own connection, keys and ledger."""

    def run_site(kit: Kit) -> None:
        with open_ledger(directory / str(kit.config.site)) as ledger:
            site = SiteClient(TrainingPhase(method, method.study), str(kit.config.site), ledger, presence_check=True)
            run_site_worker(CoordinatorClient(kit), UnattendedSite(site, dataset, lambda _: dataset))

    dataset = EncodedDataset(
        read_study_records(NOTES, method.study, DataOptions.from_keywords(text="note")), method.study
    )
    sites = [threading.Thread(target=run_site, args=[Kit.load(kit, of_site=True)]) for kit in kits]
    for step in (threading.Thread.start, threading.Thread.join):
        for site in sites:
            step(site)


def run_scheduler(method: Echo, kit: Kit) -> None:
    RoundScheduler(kit, method.study, QuorumPolicy(len(kit.config.sites), 600)).run(method)


def enroll_sites(directory: Path, level: PrivacyLevel, names: list[str]) -> Study:
    study, cards = Study(labels=("a", "b"), text={}, privacy={"level": level}), []
    for name in names if level != "open" else ():
        with open_ledger(directory / name) as ledger:
            site = SiteClient(TrainingPhase(Echo(study, [], False), study), name, ledger)
            cards.append(
                site.enroll(
                    EncodedDataset(read_study_records(NOTES, study, DataOptions.from_keywords(text="note")), study),
                    lambda: None,
                )
            )
    (directory / "study.toml").write_text(
        format_study(study) + (format_roster(cards) if cards else ""), encoding="utf-8"
    )
    return Study.load(directory / "study.toml")


def measure_echo_rounds(level: PrivacyLevel, site_count: int, sizes: list[int], send_back: bool) -> RoundCosts:
    """Run `Echo` over the network. The first round includes start-up and has no state to fetch, so it is not timed."""
    names, spawn = [f"site-{index}" for index in range(site_count)], multiprocessing.get_context("spawn")
    with create_temporary_directory() as directory, ExitStack() as stack:
        method = Echo(enroll_sites(directory, level, names), sizes, send_back)
        kits = network.provision(
            directory / "study.toml", directory / "kits", host="localhost", port=find_free_port(), sites=names
        )
        kit = Kit.load(kits[None], of_site=False)
        parties = {"serve": (network.serve, kit.directory), "run": (run_scheduler, method, kit)}
        parties |= {
            f"join{index}": (run_sites, method, [kits[name] for name in names[index::SITE_COUNT]], directory)
            for index in range(SITE_COUNT)
        }
        processes = {}
        for name, arguments in parties.items():
            (process := spawn.Process(target=run_quietly, args=arguments)).start()
            stack.callback(process.join)
            stack.callback(process.kill)
            processes[name] = psutil.Process(process.pid)

        job_store, memory, cpu_samples = JobStore(kit), dict.fromkeys(processes, 0), []
        for completed_count in (1, 1 + TIMED_ROUND_COUNT):
            while len((journal := job_store.read_journal()).rounds) < completed_count:
                if any(process.status() == psutil.STATUS_ZOMBIE for process in processes.values()):
                    raise RuntimeError("A party exited before the timed rounds finished")
                memory = {name: max(memory[name], process.memory_info().rss) for name, process in processes.items()}
                time.sleep(0.02)
            cpu_samples.append(
                (len(journal.rounds), {name: sum(process.cpu_times()[:2]) for name, process in processes.items()})
            )
    (first, before), (last, after) = cpu_samples
    cpu = {name: (after[name] - before[name]) / max(last - first, 1) for name in processes}
    cpu["join"] = sum(seconds for name, seconds in cpu.items() if name.startswith("join")) / site_count
    seconds = [entry["seconds"] for entry in journal.rounds[1:]]
    return RoundCosts(seconds, cpu, memory, journal.costs.bytes_up / last / site_count)


def format_costs(costs: RoundCosts) -> Row:
    cpu = [f"{costs.cpu[name]:.2f}" for name in ("serve", "run", "join")]
    memory = [f"{costs.memory[name] / 1e6:,.0f}" for name in ("serve", "run")]
    return [f"{costs.update_bytes / 1e6:,.1f}", f"{np.mean(costs.seconds):.1f}", *cpu, *memory]


COST_COLUMNS = ["Update, MB", "Round, s", "`serve` CPU, s", "`run` CPU, s", "A site's CPU, s", "`serve` MB", "`run` MB"]


def measure_finetuning(options: Options) -> Table:
    """Fine-tuning over the network.

    Two rounds of `fedavg` on OmniMed-FL's whole model and the evaluation, by the four commands with default settings.
    """
    data = options.data_directory
    names, table = ["north", "south"], pd.read_csv(data / "chest5/notes.csv", dtype=str).query("split == 'train'")
    with create_temporary_directory() as directory, ExitStack() as stack:

        def start_command(*arguments: object) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-m", "wardround", "network", *map(str, arguments)]
            log = stack.enter_context((directory / "log").open("a"))
            environment = os.environ | {"WARDROUND_HOME": str(directory / "home")}
            process = stack.enter_context(
                subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
            )
            stack.callback(process.terminate)
            return process

        (directory / "study.toml").write_text(format_study(build_omnimed_study()), encoding="utf-8")
        sites = [option for name in names for option in ("--site", name)]
        start_command(
            "provision",
            "--study",
            "study.toml",
            "--host",
            "localhost",
            "--port",
            find_free_port(),
            "--out",
            "kits",
            *sites,
        ).wait()
        start_command("serve", "--kit", "kits/coordinator")
        running = [start_command("run", "--kit", "kits/coordinator", "--out", "model")]
        for seed, name in enumerate(names):
            table.sample(4, random_state=seed).to_csv(directory / f"{name}.csv", index=False)
            columns = ["--text", "note_a", "--image-root", (data / "chest5").resolve()]
            running.append(start_command("join", f"{name}.csv", "--kit", f"kits/{name}", "--yes", *columns))
        while None in (statuses := [process.poll() for process in running]) and not any(statuses):
            time.sleep(0.5)
        if any(statuses):
            raise RuntimeError((directory / "log").read_text(encoding="utf-8"))

        (run,) = json.loads((directory / "model" / "results.json").read_text(encoding="utf-8"))["runs"]
        yield ["Sites", "Model, MB", "Up, MB", "Down, MB", "Rounds, s", "Training loss"]
        sizes = [(directory / "model" / "model.safetensors").stat().st_size, run["bytes_up"], run["bytes_down"]]
        by_round = [", ".join(f"{entry[key]:.3g}" for entry in run["rounds"]) for key in ("seconds", "training_loss")]
        yield [
            str(len(wardround.Model.load(directory / "model").sites)),
            *(f"{size / 1e6:,.0f}" for size in sizes),
            *by_round,
        ]


def measure_overhead(options: Options) -> Table:
    """Network overhead.

    OmniMed-FL's 616 MB of weights go to three sites and back and are averaged, with no training: as a stock NVFLARE
    job, and as a wardround study at `open`, which also checksums each message and saves each state. Means of two rounds
    on loopback.
    """
    sizes = [1000] if options.quick else _list_omnimed_tensor_sizes()
    with create_temporary_directory() as directory:
        stock_seconds, stock_cpu = measure_round_costs(directory / "stock", SITE_COUNT, sizes, TIMED_ROUND_COUNT)
    costs = measure_echo_rounds("open", SITE_COUNT, sizes, send_back=True)
    seconds, cpu = np.mean(costs.seconds), costs.cpu["serve"] + costs.cpu["run"] + SITE_COUNT * costs.cpu["join"]
    yield ["", "A round", "CPU time of all parties"]
    yield ["Stock NVFLARE job", f"{stock_seconds:.1f} s", f"{stock_cpu:.1f} s"]
    yield ["wardround", f"{seconds:.1f} s", f"{cpu:.1f} s"]
    yield ["Ratio", f"{seconds / stock_seconds:.2f}", f"{cpu / stock_cpu:.2f}"]


def measure_sizing(options: Options) -> Table:
    """Network sizing.

    The cost of a round without the method's own work, on loopback, with one connection for each site.
    """
    yield ["Level", "Sites", *COST_COLUMNS]
    cases = [(level, [size], site_count) for level, size, site_counts in SIZING_CASES for site_count in site_counts]
    for level, sizes, site_count in cases[: 1 if options.quick else None]:
        yield [
            f"`{level}`",
            str(site_count),
            *format_costs(measure_echo_rounds(level, site_count, sizes, send_back=False)),
        ]
    if not options.quick:
        yield [
            "`open`",
            str(SITE_COUNT),
            *format_costs(measure_echo_rounds("open", SITE_COUNT, _list_omnimed_tensor_sizes(), send_back=True)),
        ]


def _list_omnimed_tensor_sizes() -> list[int]:
    return [
        tensor.size for tensor in build_method(build_omnimed_study()).initialize_state(Aggregate()).tensors.values()
    ]
