"""The console, and the escaping of control characters in labels, names, notes and paths."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.console import Console

# C0 and C1 controls except tab and line feed, bytes that a file name's decoding escaped, and bidirectional overrides.
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff\u202a-\u202e\u2066-\u2069]")
# tqdm, which draws download progress, starts a write with a carriage return or writes only cursor-up codes.
_PROGRESS_PREFIX = re.compile(r"\r|(?:\x1b\[A)+\Z|")


@cache
def get_console() -> "Console":
    """Return the console for log records, prompts and progress bars. It uses stderr, so that results can be piped."""
    from rich.console import Console

    # The output quotes users' text, which must not be interpreted as markup.
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def escape_control_characters(text: str) -> str:
    r"""Replace each control character in `text` by its Python escape, such as `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class EscapingStream:
    """A proxy of a text stream that escapes control characters."""

    def __init__(self, stream: TextIO) -> None:
        # Rich writes to this attribute directly, so help and progress bars keep their styles.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        prefix = _PROGRESS_PREFIX.match(text)
        start = prefix.end() if prefix else 0
        self.rich_proxied_file.write(text[:start] + escape_control_characters(text[start:]))
        return len(text)

    def flush(self) -> None:
        self.rich_proxied_file.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


@contextmanager
def escape_standard_streams() -> Iterator[None]:
    """Escape control characters in all output, including the warnings and log records of libraries."""
    with redirect_stdout(EscapingStream(sys.stdout)), redirect_stderr(EscapingStream(sys.stderr)):
        yield
