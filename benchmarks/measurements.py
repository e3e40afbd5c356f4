"""Recorded measurements, and the page that is generated from them."""

import json
import os
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from benchmarks.harness import REPOSITORY_ROOT, Row
from benchmarks.registry import BENCHMARKS

MEASUREMENT_DIRECTORY = Path(__file__).with_name("measurements")
TEMPLATE_PATH = Path(__file__).with_name("page_template.md")
PAGE_PATH = REPOSITORY_ROOT / "docs" / "benchmarks.md"


@dataclass(frozen=True)
class Measurement:
    """One table, header row first, with its provenance. `note` comments on these figures; `--record` drops it."""

    title: str
    command: str
    hardware: str
    version: str
    method: str
    rows: list[Row]
    note: str = ""

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**tomllib.loads(path.read_text(encoding="utf-8")))

    def save(self, name: str) -> None:
        fields = asdict(self)
        rows = "".join(f"    {json.dumps(row, ensure_ascii=False)},\n" for row in fields.pop("rows"))
        # A JSON string is also a TOML string.
        scalars = "".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items() if value
        )
        (MEASUREMENT_DIRECTORY / f"{name}.toml").write_text(f"{scalars}rows = [\n{rows}]\n", encoding="utf-8")

    def render(self) -> str:
        table = "\n".join(format_row(row, is_header=index == 0) for index, row in enumerate(self.rows))
        provenance = f"Measured with wardround {self.version} on {self.hardware}. To repeat: `{self.command}`"
        return "\n\n".join(filter(None, [f"### {self.title}", self.method, table, self.note, provenance]))


def format_row(row: Row, *, is_header: bool = False) -> str:
    return f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * is_header


def describe_hardware() -> str:
    """Call this after a benchmark: it imports torch, which would count in the peak memory of child processes."""
    from wardround.encoders.device import get_device_config
    from wardround.encoders.hardware import describe_processor

    config = get_device_config()
    parts = [describe_processor(), f"encoding in {config.precision}"]
    if config.device.type == "cuda":
        import torch

        parts.append(torch.cuda.get_device_name())
    parts += [f"{name}={os.environ[name]}" for name in ("OMP_NUM_THREADS", "OPENBLAS_CORETYPE") if name in os.environ]
    return ", ".join(parts)


def render_page() -> str:
    """Return docs/benchmarks.md. Files named `paper-*` hold results of `wardround reproduce`, and have no benchmark."""
    paths = {path.stem: path for path in sorted(MEASUREMENT_DIRECTORY.glob("*.toml"))}
    section_by_name = {name: target.partition(".")[0] for name, target in BENCHMARKS.items() if name in paths}
    section_by_name |= {name: "papers" for name in paths if name.startswith("paper-")}
    if unknown_names := paths.keys() - section_by_name.keys():
        raise ValueError(f"No benchmark is registered for the measurements {sorted(unknown_names)}")
    sections: dict[str, list[str]] = {"accuracy": [], "performance": [], "papers": []}
    for name, section in section_by_name.items():
        sections[section].append(Measurement.load(paths[name]).render())
    template = TEMPLATE_PATH.read_text(encoding="utf-8")
    return template.format(**{section: "\n\n".join(entries) for section, entries in sections.items()})
