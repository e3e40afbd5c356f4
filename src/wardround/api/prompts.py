"""Consent prompts. They use the console directly, so that no logging configuration can hide them."""

import sys
from typing import TYPE_CHECKING

from wardround.errors import PrivacyError
from wardround.outputs.files import check_output
from wardround.storage import PathLike
from wardround.study import Study
from wardround.terminal import escape_control_characters, get_console

if TYPE_CHECKING:
    from wardround.federation.consent import Approve, ConsentRequest


def confirm(summary: list[str], question: str, yes: bool) -> None:
    """Print `summary`, and raise `PrivacyError` unless `yes` is set or the user answers `question` with yes."""
    _print_text("\n".join(summary))
    if yes:
        return
    if _read_reply(f"{question} [y/N] ").casefold() not in ("y", "yes"):
        raise PrivacyError("Not approved, so nothing was written. Answer y, or pass --yes (in Python, yes=True).")


def ask_consent(request: "ConsentRequest", *, yes: bool) -> None:
    """Show `request`, and raise unless it is approved. `yes` approves, and states that fingerprints were compared."""
    # A model is evaluated once, so an operator at a terminal is always asked, and can stop a wrong table.
    yes = yes or (request.is_preapproved and not (sys.stdin and sys.stdin.isatty()))
    if request.requires_comparison and not yes:
        _print_text("\n".join(request.summary))
        _print_text(
            "Call another site on the roster, not the coordinator, and have it read out the fingerprint that "
            "`wardround inspect` shows for its study file."
        )
        request.check_fingerprint(_read_reply(f"{request.question} To approve, type that site's fingerprint: "))
        return
    fingerprint = f"Fingerprint: {request.fingerprint}"
    fingerprint += ". --yes states that you compared it with the other sites'." * request.requires_comparison
    confirm(request.summary + [fingerprint] * bool(request.fingerprint), request.question, yes)


def create_approver(out: PathLike | None, *, yes: bool, overwrite: bool) -> "Approve":
    """Return a callback that validates `out` before any privacy budget is spent, and then asks for consent."""

    def approve(request: "ConsentRequest") -> None:
        if out:
            check_output(out, overwrite)
        ask_consent(request, yes=yes)

    return approve


def create_update_approver(study: Study, out: PathLike, *, yes: bool, overwrite: bool) -> "Approve":
    """As `create_approver`. An open update costs no budget and may equal `out`, which is checked only on writing."""
    return create_approver(None if study.privacy.level == "open" else out, yes=yes, overwrite=overwrite)


def _print_text(text: str) -> None:
    get_console().print(escape_control_characters(text))


def _read_reply(prompt: str) -> str:
    """Return the user's reply to `prompt`; "" if there is no standard input."""
    try:
        return get_console().input(prompt, markup=False, emoji=False).strip()
    except (EOFError, OSError):
        _print_text("")
        return ""
