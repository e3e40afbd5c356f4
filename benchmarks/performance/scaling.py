"""Every command and its Python function on small and large generated inputs.

Imports only the standard library, because a child process inherits its parent's peak memory.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.harness import Options, ProcessResult, Table, create_temporary_directory, run_python

type Call = tuple[str, list[Any], dict[str, Any]]

# Runs the calls on stdin, and prints the CPU seconds of the last one without the import of its module.
CALL_SCRIPT = """
import json, sys, time, wardround
for name, arguments, keywords in json.loads(sys.stdin.read()):
    function, start = getattr(wardround, name), time.process_time()
    try:
        function(*arguments, **keywords)
    except wardround.WardroundError as error:
        sys.exit(f"Error: {error}")
print(time.process_time() - start)
"""
DATA = "../input/site-0.csv"
SMALL_IMAGE_SIZE = 28  # gives the usual feature width from five tokens, so that encoding does not dominate
SIMULATE_KEYWORDS = {"out": "run", "text": "history", "alpha": 0.5, "image_size": SMALL_IMAGE_SIZE}


@dataclass
class Workspace:
    """A directory with its own cache and ledger, in which steps run as commands or as Python calls."""

    directory: Path
    use_python: bool
    results: dict[str, ProcessResult] = field(default_factory=dict)

    @property
    def site_names(self) -> list[str]:
        return [f"site-{index}" for index in range(len(list(self.directory.parent.glob("input/site-*.csv"))))]

    def get_init_keywords(self, **overrides: Any) -> dict[str, Any]:
        labels = json.loads((self.directory.parent / "input/labels.json").read_text())
        return {"labels": labels, "text": "history", "image_size": SMALL_IMAGE_SIZE, "yes": True, **overrides}

    def list_files(self, suffix: str) -> list[str]:
        return [f"{name}.{suffix}" for name in self.site_names]

    def measure_step(self, title: str, *arguments: Any, **keywords: Any) -> None:
        """Run the command that `title` names before its first comma, and store its cost. A refusal is a result."""
        name = title.partition(",")[0]
        command = (
            ["-c", CALL_SCRIPT] if self.use_python else ["-m", "wardround", name, *_build_argv(arguments, keywords)]
        )
        stdin = json.dumps([(name, arguments, keywords)]) if self.use_python else ""
        result = run_python(command, self.directory, check=False, stdin=stdin, OMP_NUM_THREADS="1")
        is_refusal = "Error: " in result.output and "Traceback" not in result.output and "Usage: " not in result.output
        if result.exit_code and not is_refusal:
            raise RuntimeError(f"Step {title!r} failed:\n{result.output}")
        if self.use_python and not result.exit_code:
            result = replace(result, cpu_seconds=float(result.output.split()[-1]))
        self.results[title] = result

    def run_untimed(self, *calls: Call) -> None:
        run_python(["-c", CALL_SCRIPT], self.directory, stdin=json.dumps(calls), OMP_NUM_THREADS="1")

    def init_study(self, path: str, **overrides: Any) -> None:
        self.run_untimed(("init", [DATA, path], self.get_init_keywords(**overrides)))

    def run_at_sites(self, command: str, study: str, suffix: str, first_index: int = 0) -> None:
        """Run `command`, untimed, at the sites from `first_index` on. Each writes NAME.`suffix`."""
        names = self.site_names[first_index:]
        self.run_untimed(
            *((command, [f"../input/{name}.csv", study, name, f"{name}.{suffix}"], {"yes": True}) for name in names)
        )


def measure_rows(options: Options) -> Table:
    """Scaling with rows.

    In this and the next tables a cell is *the command's CPU time / its Python function's, and the larger peak memory*,
    for one run on one thread, on generated data. The steps of a column run in order and share a cache. Each record has
    a 32 px PNG file, encoded at 28 px, and a twenty-word note. At 224 px, add the encoding time.
    """

    def run_steps(workspace: Workspace) -> None:
        _run_whole_study(workspace)
        workspace.measure_step("notes", DATA, out="notes.csv")

    return _measure_scenario(options, run_steps, _list_sizes("row", "row_count", (1, 10_000, 100_000)))


def measure_analyses(options: Options) -> Table:
    """Scaling of the commands that train several times.

    The records are those of the table of rows.
    """

    def run_steps(workspace: Workspace) -> None:
        workspace.init_study("study.toml")
        workspace.measure_step("simulate, nothing cached", DATA, sites=5, **SIMULATE_KEYWORDS)
        workspace.measure_step("price", DATA, study="study.toml", sites=3)
        workspace.measure_step("audit", DATA, study="study.toml")
        if (workspace.directory / "run").exists():
            workspace.measure_step("adapt", "run/model", DATA, out="adapted")

    return _measure_scenario(options, run_steps, _list_sizes("row", "row_count", (1, 2000, 20_000)))


def measure_large_files(options: Options) -> Table:
    """Large files.

    Images of 3,000 × 3,000 px, encoded at 224 px; the DICOM files have 12 bits and no compression. Long notes have
    2,000 words, beside a small image.
    """
    sizes = (
        _list_sizes("DICOM file", "row_count", (1, 200), side=3000, extension="dcm")
        | _list_sizes("JPEG file", "row_count", (1, 200), side=3000, extension="jpg")
        | _list_sizes("long note", "row_count", (1, 200), word_count=2000)
    )
    return _measure_scenario(options, lambda workspace: _run_open_study(workspace, image_size=None), sizes)


def measure_sites(options: Options) -> Table:
    """Scaling with sites.

    One site has 1,000 rows and the others 30. `simulate` partitions the 1,000, and also trains each site alone.
    """

    def run_steps(workspace: Workspace) -> None:
        _run_private_study(workspace)
        for level, command in (("open", "contribute"), ("masked", "enroll")):
            workspace.init_study(f"{level}.toml", privacy=level)
            workspace.run_at_sites(command, f"{level}.toml", level)
        workspace.measure_step("combine, `open`", workspace.list_files("open"), study="open.toml", out="model")
        workspace.run_untimed(("roster", [workspace.list_files("masked"), "masked.toml"], {}))
        workspace.measure_step("contribute, `masked`", DATA, study="masked.toml", name="site-0", out="update", yes=True)
        workspace.measure_step("simulate", DATA, sites=len(workspace.site_names), **SIMULATE_KEYWORDS)

    return _measure_scenario(options, run_steps, _list_sizes("site", "site_count", (3, 10, 100), row_count=1000))


def measure_labels(options: Options) -> Table:
    """Scaling with labels.

    1,500 rows.
    """

    def run_steps(workspace: Workspace) -> None:
        _run_whole_study(workspace)
        workspace.measure_step("simulate", DATA, sites=5, **SIMULATE_KEYWORDS)

    return _measure_scenario(options, run_steps, _list_sizes("label", "label_count", (5, 50), row_count=1500))


def measure_describe(options: Options) -> Table:
    """Scaling of `describe`.

    SmolVLM-256M on JPEG files of 3,000 × 3,000 px.
    """
    sizes = _list_sizes("image", "row_count", (1, 2, 20), side=3000, extension="jpg")
    return _measure_scenario(options, lambda workspace: workspace.measure_step("describe", DATA, out="out.csv"), sizes)


def measure_other_commands(options: Options) -> Table:
    """Commands without input data.

    Nothing is cached, and the encoders are already downloaded.
    """

    def run_steps(workspace: Workspace) -> None:
        workspace.measure_step("demo", out="demo")
        workspace.measure_step("prepare", out="prepared")
        workspace.measure_step("hardware")
        workspace.init_study("study.toml")
        workspace.run_at_sites("enroll", "study.toml", "card")
        workspace.run_untimed(("roster", [workspace.list_files("card"), "study.toml"], {}))
        workspace.measure_step("withdraw", study="study.toml", name="site-0", out="withdrawal", yes=True)

    return _measure_scenario(options, run_steps, {"Once": {"row_count": 1}})


def _run_open_study(workspace: Workspace, **overrides: Any) -> None:
    step = workspace.measure_step
    step("check, nothing cached", DATA, text="history")
    step("init", DATA, out="open.toml", **workspace.get_init_keywords(privacy="open", **overrides))
    step("contribute, `open`, no features cached", DATA, study="open.toml", name="site-0", out="open.update", yes=True)
    step("combine, `open`", ["open.update"], study="open.toml", out="model")
    step("predict", "model", DATA, out="predictions.csv")


def _run_private_study(workspace: Workspace) -> None:
    step, study = workspace.measure_step, "private.toml"
    workspace.init_study(study)
    step("enroll", DATA, study=study, name="site-0", out="site-0.card", yes=True)
    workspace.run_at_sites("enroll", study, "card", first_index=1)
    step("roster", workspace.list_files("card"), study=study)
    step("contribute, `private`", DATA, study=study, name="site-0", out="site-0.private", yes=True)
    workspace.run_at_sites("contribute", study, "private", first_index=1)
    step("combine, `private`", workspace.list_files("private"), study=study, out="private-model")


def _run_whole_study(workspace: Workspace) -> None:
    _run_open_study(workspace)
    _run_private_study(workspace)
    workspace.measure_step("evaluate", "model", DATA)
    workspace.measure_step("explain", "model", DATA, out="explanation.html")
    workspace.measure_step("inspect", "open.update")
    workspace.measure_step("ledger")


def _list_sizes(unit: str, key: str, counts: tuple[int, ...], **fixed: Any) -> dict[str, dict[str, Any]]:
    """Return the keywords of `generated_data.write_sites` by column title."""
    return {f"{count:,} {unit}{'s' * (count > 1)}": {**fixed, key: count} for count in counts}


def _measure_scenario(
    options: Options, run_steps: Callable[[Workspace], None], sizes: dict[str, dict[str, Any]]
) -> Table:
    sizes, columns = options.select_cases(sizes), []
    for size in sizes.values():
        with create_temporary_directory() as directory:
            run_python([Path(__file__).with_name("generated_data.py"), "input", json.dumps(size)], directory)
            command, function = Workspace(directory / "command", False), Workspace(directory / "function", True)
            for workspace in (command, function):
                workspace.directory.mkdir()
                run_steps(workspace)
        columns.append(
            {title: _format_cost(result, function.results[title]) for title, result in command.results.items()}
        )
    yield ["Command", *sizes]
    for title in columns[-1]:
        name, comma, detail = title.partition(",")
        yield [f"`{name}`{comma}{detail}", *(column.get(title, "no model") for column in columns)]


def _format_cost(command: ProcessResult, function: ProcessResult) -> str:
    if command.exit_code != function.exit_code:
        raise RuntimeError(f"The command and the function disagree:\n{command.output}\n{function.output}")
    if command.exit_code:
        return f"refused in {command.cpu_seconds:.1f} s"
    megabytes = max(command.peak_megabytes, function.peak_megabytes)
    return f"{command.cpu_seconds:.1f} / {function.cpu_seconds:.1f} s, {megabytes:,.0f} MB"


def _build_argv(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[str]:
    argv = [item for argument in arguments for item in (argument if isinstance(argument, list) else [argument])]
    for key, value in keywords.items():
        if value is not None:
            argv.append(f"--{key.replace('_', '-')}")
        if value is not None and value is not True:
            argv.append(",".join(value) if isinstance(value, list) else str(value))
    return argv
