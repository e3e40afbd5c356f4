"""Whole commands on public data, each in a new process."""

import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.datasets import DATASETS
from benchmarks.harness import Options, ProcessResult, Table, create_temporary_directory, run_python
from benchmarks.performance.scaling import CALL_SCRIPT

SITE_COUNT, ALPHA = 5, 0.1
FEDAVG_TIME_FACTOR = 5
QUICK_RECORD_COUNT = 500


def measure_startup(options: Options) -> Table:
    """Start-up.

    Medians of five alternating runs, each in a new process.
    """
    yield ["", "wardround", "Against", "Ratio"]
    table = options.data_directory / DATASETS["covid-notes"].path
    commands = {
        "`--help`": ["--help"],
        "`inspect` on a model": ["inspect", "run/model"],
        "`init` on covid-notes": ["init", table, "--out", "study.toml", "--yes", "--overwrite"],
    }
    with create_temporary_directory() as directory:
        _run_command(directory, "simulate", _write_blood_subset(options, 100, directory), "--out", "run")
        import_seconds, *command_seconds = options.measure_interleaved(
            partial(run_python, ["-c", "import torch, transformers"], directory),
            *(partial(_run_command, directory, *arguments) for arguments in commands.values()),
        )
    baseline = f"importing torch and transformers: {import_seconds:.2f} s"
    for title, seconds in zip(commands, command_seconds, strict=True):
        yield [title, f"{seconds:.2f} s", baseline, f"{import_seconds / seconds:.1f}×"]


def measure_simulation(options: Options) -> Table:
    """A whole study against FedAvg.

    The default `simulate`, with its comparisons and report. The second run has 4 sites and α 1, and reuses the cache.
    NVFLARE's `FedAvgRecipe` runs on the same partition for five times the first run's time. Its best round on the test
    split counts, and scoring is not timed. It tunes all of `microsoft/resnet-18` at 64 px with random quarter turns; a
    round is one epoch of SGD with momentum 0.9, batch 64 and rate 0.01. That was the best of five settings in short
    trials, and a longer search could favour others.
    """
    yield ["", "wardround", "Against", "Ratio"]
    with create_temporary_directory() as directory:
        data = _get_blood_path(options, directory)
        first, second = (
            options.measure_seconds(
                partial(_run_command, directory, "simulate", data, "--out", name, "--sites", sites, "--alpha", alpha)
            )
            for name, sites, alpha in (("first", SITE_COUNT, ALPHA), ("second", SITE_COUNT - 1, 10 * ALPHA))
        )
        title = "A second `simulate` of blood28, with other sites and α"
        yield [title, f"{second:.1f} s", f"the first: {first:.1f} s", f"{first / second:.1f}×"]
        if options.quick:
            return

        from benchmarks.baselines.nvflare_fedavg import measure_round_errors

        error = 1 - json.loads((directory / "first/results.json").read_bytes())["runs"][0]["accuracy"]
        timeout = FEDAVG_TIME_FACTOR * first
        errors = measure_round_errors(data, SITE_COUNT, ALPHA, timeout, directory / "fedavg")
    yield [
        f"Error on blood28, {SITE_COUNT} sites, α {ALPHA}, cold cache",
        f"{error:.1%} in {first:.0f} s",
        f"NVFLARE's FedAvg in {timeout:.0f} s, the best of {len(errors)} rounds: {min(errors):.1%}",
        f"{error / min(errors):.2f} of it",
    ]


def measure_contribution(options: Options) -> Table:
    """`contribute`.

    One of five sites of blood28, through the command line. Features are cached unless the row says otherwise, and the
    three levels are medians of five runs.
    """
    yield ["Site", "Time", "Peak memory"]
    with create_temporary_directory() as directory:
        with np.load(path := _get_blood_path(options, directory)) as archive:
            images, labels = (
                np.concatenate([archive[f"train_{key}"], archive[f"val_{key}"]]) for key in ("images", "labels")
            )
        shards = [directory / f"site-{index}.npz" for index in range(SITE_COUNT)]
        for index, shard in enumerate(shards):
            np.savez(shard, train_images=images[index::SITE_COUNT], train_labels=labels[index::SITE_COUNT])
        contribute = partial(_contribute_to_new_study, shards, directory / "cache")
        title = f"{len(images[::SITE_COUNT]):,} records"
        results = {f"{title}, `masked`, nothing cached": [contribute(shards[0], "masked")]}
        contribute(shards[0], "private")  # fills the cache for this level's pooling
        for _ in range(options.get_repeat_count(5)):
            for level in ("open", "masked", "private"):
                results.setdefault(f"{title}, `{level}`", []).append(contribute(shards[0], level))
        contribute(path, "open")
        results[f"{len(images):,} records, `open`"] = [contribute(path, "open")]
    for title, samples in results.items():
        seconds = statistics.median(sample.wall_seconds for sample in samples)
        yield [title, f"{seconds:.2f} s", f"{statistics.median(sample.peak_megabytes for sample in samples):,.0f} MB"]


def _contribute_to_new_study(shards: list[Path], cache: Path, data: Path, level: str) -> ProcessResult:
    """Enrol in another process and with another cache, so that neither affects the measured command."""
    with create_temporary_directory() as directory:
        calls = [("init", [str(shards[0]), "study.toml"], {"privacy": level, "labels": list("01234567"), "yes": True})]
        if level != "open":
            keywords = {"yes": True, "one_row_per_patient": True}
            calls += [("enroll", [str(shard), "study.toml", shard.stem, shard.stem], keywords) for shard in shards]
            calls.append(("roster", [[shard.stem for shard in shards], "study.toml"], {}))
        run_python(["-c", CALL_SCRIPT], directory, stdin=json.dumps(calls), WARDROUND_CACHE=f"{cache}-enrollment")
        arguments = ["contribute", data, "--study", "study.toml", "--name", shards[0].stem, "--out", "update", "--yes"]
        return run_python(["-m", "wardround", *arguments], directory, WARDROUND_CACHE=str(cache))


def _run_command(directory: Path, *arguments: object) -> None:
    run_python(["-m", "wardround", *arguments], directory)


def _get_blood_path(options: Options, directory: Path) -> Path:
    if options.quick:
        return _write_blood_subset(options, QUICK_RECORD_COUNT, directory)
    return options.data_directory / DATASETS["blood28"].path


def _write_blood_subset(options: Options, record_count: int, directory: Path) -> Path:
    """Write about `record_count` records of blood28, in the proportions of its splits."""
    with np.load(options.data_directory / DATASETS["blood28"].path) as archive:
        arrays = dict(archive)
    share = record_count / sum(len(array) for name, array in arrays.items() if name.endswith("labels"))
    np.savez(directory / "subset.npz", **{name: array[: round(share * len(array))] for name, array in arrays.items()})
    return directory / "subset.npz"
