"""Run a benchmark and print its table, or generate docs/benchmarks.md from the recorded measurements."""

import argparse
import inspect
import os
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import Options
from benchmarks.measurements import PAGE_PATH, Measurement, describe_hardware, format_row, render_page
from benchmarks.registry import BENCHMARKS, load_benchmark


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=["page", *BENCHMARKS], metavar="NAME", help=", ".join(["page", *BENCHMARKS]))
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("WARDROUND_DATA", "data"),
        help="directory of the public data sets (default: WARDROUND_DATA, else ./data)",
    )
    parser.add_argument("--cpu-time", action="store_true", help="time by CPU seconds; set OMP_NUM_THREADS=1 too")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="use the smallest sizes, to check that the benchmark runs")
    mode.add_argument("--record", action="store_true", help="store the table and regenerate docs/benchmarks.md")
    return parser.parse_args(argv)


def run_benchmark(name: str, options: Options) -> Measurement:
    """Run one benchmark, printing each row as it is measured."""
    benchmark = load_benchmark(name)
    title, _, method = inspect.cleandoc(benchmark.__doc__ or name).partition("\n\n")
    print(f"{title}\n\n{method}\n", flush=True)
    rows = []
    for row in benchmark(options):
        print(format_row(row, is_header=not rows), flush=True)
        rows.append(row)

    return Measurement(
        title=title.removesuffix("."),
        method=method,
        command=f"python -m benchmarks {name}" + " --cpu-time" * options.cpu_time,
        hardware=describe_hardware(),
        version=version("wardround"),
        rows=rows,
    )


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if arguments.name != "page":
        options = Options(arguments.data.resolve(), arguments.quick, arguments.cpu_time)
        measurement = run_benchmark(arguments.name, options)
        if not arguments.record:
            return
        measurement.save(arguments.name)
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
    print(f"Wrote {PAGE_PATH}", file=sys.stderr)


if __name__ == "__main__":
    main()
