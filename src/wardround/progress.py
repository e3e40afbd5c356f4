"""Progress bars. They are shown only in a terminal or a notebook."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from wardround.log import log_to_console, package_logger
from wardround.terminal import escape_control_characters, get_console

if TYPE_CHECKING:
    from rich.progress import Progress


@cache
def _get_display() -> "Progress":
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=get_console(),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,  # Rich would interpret the escape codes in a library's warning
    )


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar with the remaining time. Bars may be nested.

    Args:
        description: The bar's label.
        total: The number of steps.

    Yields:
        A function that advances the bar by a number of steps.
    """
    if not (get_console().is_terminal or get_console().is_jupyter):
        yield lambda _: None
        return
    display = _get_display()
    task = display.add_task(escape_control_characters(description), total=total)
    display.start()
    try:
        # Without a handler, `logging.lastResort` would write into the bar.
        with nullcontext() if package_logger.hasHandlers() else log_to_console(logging.WARNING):
            yield lambda step_count: display.advance(task, step_count)
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()
