"""The command line. Each command passes its options to the function of the same name in `wardround`."""

import io
import logging
import sys
import traceback
from importlib import import_module
from typing import Annotated

import typer

from wardround.cli.parsing import StrictCommand, expand_option_groups
from wardround.errors import WardroundError
from wardround.log import log_to_console
from wardround.terminal import escape_control_characters, escape_standard_streams

# By help panel. Each command is a module of this package and of `wardround.api`.
COMMANDS = {
    "Try it": ("demo", "simulate", "notes", "describe", "reproduce"),
    "Run a study": ("init", "check", "prepare", "price", "enroll", "roster", "contribute", "combine", "withdraw"),
    "Use a model": ("predict", "evaluate", "explain", "adapt"),
    "Diagnostics": ("inspect", "audit", "ledger", "hardware"),
}
NETWORK_COMMANDS = ("provision", "serve", "join", "run")


def create_app(first_argument: str | None = None) -> typer.Typer:
    """Build the application. To shorten start-up, it omits what a command line with `first_argument` cannot use."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_run_root)
    panels = {name: panel for panel, names in COMMANDS.items() for name in names}
    for name in [first_argument] if first_argument in panels else panels:
        command = getattr(import_module(f"{__name__}.{name}"), name)
        if first_argument == "--help":  # shows only each command's docstring
            app.command(name, help=command.__doc__, rich_help_panel=panels[name])(lambda: None)
        else:
            app.command(cls=StrictCommand, rich_help_panel=panels[name])(expand_option_groups(command))
    network = typer.Typer(no_args_is_help=True, help="Run a study over the network instead of exchanging files.")
    for name in () if first_argument in (*panels, "--help") else NETWORK_COMMANDS:
        network.command(cls=StrictCommand)(expand_option_groups(getattr(import_module(f"{__name__}.network"), name)))
    app.add_typer(network, name="network", rich_help_panel="Run a study")
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"wardround {version('wardround')}")
        raise typer.Exit


def _run_root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, description="Show the version.")
    ] = False,
) -> None:
    """Train one diagnostic classifier across hospitals, from images and notes that never leave them."""


def _print_traceback(_type: object, error: BaseException, _traceback: object) -> None:
    sys.stderr.write(escape_control_characters("".join(traceback.format_exception(error))))


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and exit with its status."""
    app = create_app(next(iter(sys.argv[1:] if arguments is None else arguments), None))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows code page has no ε
    try:
        with escape_standard_streams(), log_to_console(logging.INFO):
            app(arguments, prog_name="wardround")
    except WardroundError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        message = f"{error.filename or 'a file'} cannot be used: {error.strerror or error}. Check the path and disk."
        sys.exit(f"Error: {escape_control_characters(message)}")
    except MemoryError:
        sys.exit("Error: this machine ran out of memory. Close other programs, or choose a smaller encoder.")
    except Exception:
        sys.excepthook = _print_traceback
        raise
