"""NVFLARE's FedAvg recipe and simulator, fine-tuning a pretrained ResNet-18."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import load_file

from benchmarks.baselines.nvflare_fedavg_site import ResNet
from benchmarks.harness import REPOSITORY_ROOT
from wardround.data.reader import read_records
from wardround.data.splits import compute_class_indices, compute_test_mask
from wardround.simulation.partitioning import partition_records

MAX_ROUND_COUNT = 1000


def measure_round_errors(data: Path, site_count: int, alpha: float, timeout: float, directory: Path) -> list[float]:
    """Return the test error after each round that ends within `timeout` seconds, on the partition of `simulate`."""
    records = read_records(data)
    pixels, targets, is_test = (
        np.stack(records.images),
        compute_class_indices(records),
        compute_test_mask(records, seed=0),
    )
    shards = partition_records(records.take(~is_test), "omnimed", site_count, alpha, seed=0)
    directory.mkdir()
    for index, indices in enumerate(filter(len, shards.values()), start=1):
        np.savez(directory / f"site-{index}.npz", pixels=pixels[~is_test][indices], targets=targets[~is_test][indices])
    _run_until_timeout(timeout, directory, class_count := int(targets.max()) + 1)

    model, errors = ResNet(class_count).eval(), []
    for path in sorted(directory.glob("round-*.safetensors")):
        model.load_state_dict(load_file(path))
        with torch.inference_mode():
            predicted = torch.cat(
                [model(batch).argmax(dim=1) for batch in torch.from_numpy(pixels[is_test]).split(256)]
            )
        errors.append(float(np.mean(predicted.numpy() != targets[is_test])))
    if not errors:
        sys.exit(f"FedAvg finished no round in {timeout:.0f} s:\n{(directory / 'log').read_text()[-3000:]}")
    return errors


def _run_until_timeout(timeout: float, directory: Path, class_count: int) -> None:
    python_path = os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
    with (directory / "log").open("w") as log:
        job = psutil.Popen(
            [sys.executable, "-m", __name__, directory, str(class_count)],
            cwd=directory,
            env=os.environ | {"PYTHONPATH": python_path},
            stdout=log,
            stderr=log,
        )
    try:
        with suppress(psutil.TimeoutExpired):
            job.wait(timeout)
            sys.exit(f"FedAvg stopped early:\n{(directory / 'log').read_text()[-3000:]}")
    finally:
        for process in [*job.children(recursive=True), job] if job.is_running() else []:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _run_recipe(directory: Path, class_count: int) -> None:
    from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
    from nvflare.recipe import SimEnv

    site_count = len(list(directory.glob("site-*.npz")))
    recipe = FedAvgRecipe(
        model={"class_path": "benchmarks.baselines.nvflare_fedavg_site.ResNet", "args": {"class_count": class_count}},
        min_clients=site_count,
        num_rounds=MAX_ROUND_COUNT,
        train_script=str(Path(__file__).with_name("nvflare_fedavg_site.py")),
        train_args=f"{directory} {class_count}",
    )
    recipe.execute(SimEnv(num_clients=site_count, workspace_root=str(directory / "workspace")))


if __name__ == "__main__":
    _run_recipe(Path(sys.argv[1]), int(sys.argv[2]))
