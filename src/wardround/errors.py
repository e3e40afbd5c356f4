"""The exceptions that report a problem which the user can correct."""

from collections.abc import Iterable
from textwrap import shorten

from wardround.terminal import escape_control_characters


class WardroundError(Exception):
    """The base class. The message names the cause and the remedy, with control characters escaped."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class ConfigurationError(WardroundError):
    """A study setting, an option or an output path is invalid."""


class DataError(WardroundError):
    """A table, an image or a note cannot be used."""


class EncoderError(WardroundError):
    """An encoder or a report model cannot be loaded or run, or differs from the one that the study pins."""


class FileFormatError(WardroundError):
    """A file that wardround wrote is missing, damaged, of another kind or from a newer release."""


class PrivacyError(WardroundError):
    """A release was refused: it lacks consent, or the privacy level, the ledger or the cap forbids it."""


class ProtocolError(WardroundError):
    """Another party's message is invalid, or the exchange cannot continue."""


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` items, quoted and comma-separated, followed by the number of omitted items."""
    names = [repr(str(item)) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def summarize_error(error: BaseException) -> str:
    """Return the exception's message on one line. transformers often names a missing library after the first line."""
    return shorten(str(error), 500) or type(error).__name__
