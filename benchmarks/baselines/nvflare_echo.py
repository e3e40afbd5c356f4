"""A stock NVFLARE federation on loopback, with a job that sends arrays to the sites and averages the replies.

NVFLARE copies this file into the job for `Averaging` and `Echo`, so it imports nothing from `benchmarks`.
"""

import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.base_fedavg import BaseFedAvg

ADMIN = "admin@example.org"


class Averaging(BaseFedAvg):
    def __init__(self, sizes: list[int], timings_path: str, **settings: Any) -> None:
        super().__init__(persistor_id="", **settings)
        self.sizes, self.timings_path = sizes, timings_path

    def run(self) -> None:
        rng = np.random.default_rng(0)
        model = FLModel(params={str(index): rng.random(size, np.float32) for index, size in enumerate(self.sizes)})
        for index in range(self.num_rounds):
            self.current_round, start = index, time.perf_counter()
            results = self.send_model_and_wait(targets=self.sample_clients(self.num_clients), data=model)
            assert len(results) == self.num_clients
            model = FLModel(params=self.aggregate(results).params)
            del results
            with Path(self.timings_path).open("a") as file:
                print(time.perf_counter() - start, file=file)


class Echo(Executor):
    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        from nvflare.app_common.utils.fl_model_utils import FLModelUtils

        return FLModelUtils.to_shareable(FLModel(params=FLModelUtils.from_shareable(shareable).params))


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def provision_kits(directory: Path, sites: list[str]) -> Path:
    """Write NVFLARE's kits with its default settings, except that jobs are stored in `directory`."""
    port, builders = find_free_port(), "nvflare.lighter.impl"
    project = {
        "api_version": 3,
        "name": "bare",
        "participants": [
            {"name": "localhost", "type": "server", "org": "bare", "fed_learn_port": port, "admin_port": port},
            *({"name": site, "type": "client", "org": "bare"} for site in sites),
            {"name": ADMIN, "type": "admin", "org": "bare", "role": "project_admin"},
        ],
        "builders": [
            {"path": f"{builders}.workspace.WorkspaceBuilder"},
            {"path": f"{builders}.static_file.StaticFileBuilder", "args": {"config_folder": "config"}},
            {"path": f"{builders}.cert.CertBuilder"},
            {"path": f"{builders}.signature.SignatureBuilder"},
        ],
    }
    directory.mkdir(parents=True)
    (directory / "project.yml").write_text(json.dumps(project))
    command = [sys.executable, "-m", "nvflare.lighter.provision", "-p", "project.yml", "-w", "."]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    kits = directory / "bare" / "prod_00"
    resources = kits / "localhost" / "local" / "resources.json.default"
    resources.write_text(resources.read_text().replace("/tmp/nvflare", str(directory / "storage")))
    return kits


def start_party(kit: Path) -> subprocess.Popen[bytes]:
    role = "server" if kit.name == "localhost" else "client"
    command = [
        sys.executable,
        "-m",
        f"nvflare.private.fed.app.{role}.{role}_train",
        "-m",
        kit,
        "-s",
        f"fed_{role}.json",
    ]
    command += ["--set", "secure_train=true", f"uid={kit.name}", "org=bare", "config_folder=config"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)


@contextmanager
def start_federation(kits: Path, sites: list[str]) -> Iterator[tuple[Any, dict[str, subprocess.Popen[bytes]]]]:
    """Yield an administrator's session and the processes by name, once every site has connected."""
    from nvflare.fuel.flare_api.flare_api import new_secure_session

    processes = {name: start_party(kits / name) for name in ("localhost", *sites)}
    try:
        session = new_secure_session(ADMIN, str(kits / ADMIN), timeout=120)
        try:
            wait_until(lambda: len(session.get_connected_client_list()) == len(sites))
            yield session, processes
        finally:
            session.close()
    finally:
        for process in [process for process in processes.values() if process.poll() is None]:
            for member in _list_process_tree(process):
                member.kill()
            process.wait()


def write_job(directory: Path, site_count: int, sizes: list[int], round_count: int) -> Path:
    """Write the job. Each round appends its seconds to the file `timings` beside `directory`."""
    arguments = {
        "sizes": sizes,
        "timings_path": str(directory.with_name("timings")),
        "num_clients": site_count,
        "num_rounds": round_count,
    }
    files = {
        "meta.json": {"name": "bare", "deploy_map": {"app": ["@ALL"]}, "min_clients": site_count},
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "workflows": [{"id": "averaging", "path": "nvflare_echo.Averaging", "args": arguments}],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": ["train"], "executor": {"path": "nvflare_echo.Echo"}}],
        },
    }
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    (directory / "app" / "custom").mkdir()
    shutil.copy(__file__, directory / "app" / "custom")
    return directory


def wait_until(condition: Callable[[], object], timeout: float = 600) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after {timeout} s")
        time.sleep(0.1)


def measure_round_costs(directory: Path, site_count: int, sizes: list[int], round_count: int) -> tuple[float, float]:
    """Return the mean wall seconds and total CPU seconds of `round_count` rounds after the first, on float32 arrays."""
    names, timings_path, cpu_totals = [f"site-{index}" for index in range(1, site_count + 1)], directory / "timings", []
    with start_federation(provision_kits(directory, names), names) as (session, processes):
        session.submit_job(str(write_job(directory / "job", site_count, sizes, round_count + 2)))
        for completed_count in (1, 1 + round_count):
            wait_until(
                lambda completed_count=completed_count: (
                    timings_path.exists() and len(timings_path.read_text().split()) >= completed_count
                )
            )
            cpu_totals.append(
                sum(
                    sum(member.cpu_times()[:2])
                    for process in processes.values()
                    for member in _list_process_tree(process)
                )
            )
    return np.mean([float(seconds) for seconds in timings_path.read_text().split()[1 : 1 + round_count]]), np.ptp(
        cpu_totals
    ) / round_count


def _list_process_tree(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    parent = psutil.Process(process.pid)
    return [*parent.children(recursive=True), parent]
