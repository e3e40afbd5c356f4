"""Run the manual's examples with the installed package on generated data: `python -m tests.manual.follow [PAGE…]`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

from tests.manual import workspaces
from tests.manual.pages import PAGES, read_code_blocks
from tests.manual.workspaces import ALL_SITES, SITES

# A block with one of these substrings starts in a new directory, after that setup. Others continue the previous block.
SETUPS = {
    "wardround demo": None,
    "wardround init": None,
    "wardround simulate": None,
    "wardround check records.csv  ": workspaces.init_study,
    "--label-map": workspaces.init_study,
    "wardround audit": workspaces.init_study,
    "--name berlin": partial(workspaces.init_study, text=["age", "sex"], privacy="open"),
    "wardround prepare": workspaces.enroll_sites,
    "--state state.bin --out model": partial(workspaces.contribute_updates, method="refine"),
    "--without west --out north-2": partial(workspaces.contribute_updates, ALL_SITES),
    "wardround network provision": workspaces.enroll_sites,
    "wardround withdraw": partial(workspaces.enroll_sites, ALL_SITES, privacy="masked"),
    "--by sex": workspaces.train_model,
    "wardround explain": workspaces.train_model,
}

# A command with one of these substrings is skipped, because it needs what the value names.
SKIP_REASONS = {
    "meta-llama/": "a licensed model of 11 billion parameters",
    "--server": "a server of that model",
    "--full": "a GPU, and days",
    "--quorum": "a site that is absent for an hour",
    "--withdrawal west": "a masked study that has stalled",
    "network.serve(": "several processes",
}


class ExampleRunner:
    """Acts as every party. A command that the manual shows for the site `north` runs at all three sites."""

    def __init__(self, root):
        self.data_directory, self.directory = root / "data", root / "work"
        self.background_processes = []
        self.data_directory.mkdir()
        os.environ |= {"WARDROUND_HOME": str(self.directory / "home"), "WARDROUND_CACHE": str(root / "cache")}
        with chdir(self.data_directory):
            workspaces.write_data()
        self.reset_workspace()

    def reset_workspace(self, setup=None):
        for process in self.background_processes:
            process.terminate()
            process.wait()
        self.background_processes.clear()
        os.environ.pop("WARDROUND_ENCODERS", None)
        shutil.rmtree(self.directory, ignore_errors=True)
        shutil.copytree(self.data_directory, self.directory)
        if setup:
            with chdir(self.directory):
                setup()
        self.confirmed_sites = {path.stem for path in self.directory.glob("*.update")}

    def run_block(self, block):
        if setups := [setup for substring, setup in SETUPS.items() if substring in block.text]:
            self.reset_workspace(setups[0])
        for argv in block.commands or [["python", "-c", block.text]]:
            line = " ".join(argv)
            if reasons := [reason for substring, reason in SKIP_REASONS.items() if substring in line]:
                print(f"Skipped, because it needs {reasons[0]}: {line}", flush=True)
            elif argv[0] == "export":
                name, _, value = argv[1].partition("=")
                os.environ[name] = value.replace("/path/to", str(self.directory))
            elif argv[:2] == ["python", "-c"] or argv[0] == "wardround":
                print(f"$ {line}", flush=True)
                for site in SITES if {"--name", "--kit"} & set(argv) and "north" in argv else ["north"]:
                    self._run_command(argv, site)

    def _run_command(self, argv, site):
        replacements = {"records.csv": workspaces.get_table_name(site), "coordinator.example.org": "localhost"}
        argv = [replacements.get(argument, argument.replace("north", site)) for argument in argv]
        if "join" in argv:  # each site receives its kit, and writes its own copy of the model
            (self.directory / "kits" / site).rename(self.directory / site)
            argv = [f"{site}-model" if argument == "model" else argument for argument in argv]
        reply = self._get_reply(argv, site)
        program = Path(sys.executable).with_name(argv[0])
        process = subprocess.Popen([program, *argv[1:]], cwd=self.directory, stdin=subprocess.PIPE, text=True)
        with process.stdin as stdin:
            stdin.write(f"{reply}\n")
        if {"serve", "join"} & set(argv):
            self.background_processes.append(process)
        elif process.wait():
            raise RuntimeError(f"Exit code {process.returncode}: {' '.join(argv)}")

    def _get_reply(self, argv, site):
        """Return the study's fingerprint for a site's first update under a roster, and "y" for any other prompt."""
        if site in self.confirmed_sites or not {"contribute", "join"} & set(argv):
            return "y"
        self.confirmed_sites.add(site)
        command = [Path(sys.executable).with_name("wardround"), "inspect", "study.toml", "--json"]
        study = json.loads(subprocess.check_output(command, cwd=self.directory))
        return study["fingerprint"] if study["roster"] else "y"


def main(pages):
    failures = []
    with tempfile.TemporaryDirectory() as root:
        runner = ExampleRunner(Path(root))
        for page in pages:
            try:
                for block in read_code_blocks(page):
                    runner.run_block(block)
            except RuntimeError as error:
                failures.append(f"{page}: {error}")
            finally:
                runner.reset_workspace()
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main(sys.argv[1:] or PAGES)
