"""Loggers for the library.

The library adds no handler, not even a `NullHandler`, so Python prints its warnings to standard error unless the
application configures logging. The command line also prints records of level INFO.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from wardround.terminal import escape_control_characters, get_console

package_logger = logging.getLogger("wardround")


class ConsoleHandler(logging.Handler):
    """Prints records to standard error, above any progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        get_console().print(self.format(record))


def get_logger(name: str) -> logging.Logger:
    """Return the logger `name`. It escapes control characters, since messages quote users' data."""
    logger = logging.getLogger(name)
    logger.addFilter(_escape_record)
    return logger


@contextmanager
def log_to_console(level: int) -> Iterator[None]:
    """Send the library's records of at least `level` to the console, and to no other handler."""
    previous = package_logger.handlers, package_logger.propagate, package_logger.level
    package_logger.handlers = [ConsoleHandler()]
    package_logger.propagate = False
    package_logger.setLevel(level)
    try:
        yield
    finally:
        package_logger.handlers, package_logger.propagate, previous_level = previous
        package_logger.setLevel(previous_level)


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), ()
    return True
