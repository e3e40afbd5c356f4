import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from wardround import network
from wardround.cli import options as o

CoordinatorKit = Annotated[Path, Option(description="The coordinator's kit.")]
LocalStudy = Annotated[Path | None, Option(description="Your own copy of the study.", show_default="the kit's")]


def provision(
    study: o.Study,
    host: Annotated[str, Option(description="The coordinator's host name or IPv4 address, as sites reach it.")],
    out: o.OutputDirectory,
    port: Annotated[int, Option(description="The port that sites connect to.")] = 8443,
    sites: Annotated[
        list[str] | None, Option("--site", description="A site of an open study that has no roster. Repeatable.")
    ] = None,
    days: Annotated[int, Option(description="The certificates' validity, in days.")] = 365,
    overwrite: o.Overwrite = False,
) -> None:
    """Create a kit for the coordinator and for each site."""
    with _exit_on_signal("Stopped."):
        kits = network.provision(study, out, host=host, port=port, sites=sites or (), days=days, overwrite=overwrite)
    for site, directory in kits.items():
        print(f"{directory}: {'keep it here' if site is None else f'for {site}'}")
    print("Each kit holds a private key. Send a site only its own, by a channel fit for secrets, and delete your copy.")


def serve(
    kit: CoordinatorKit,
    bind: Annotated[
        str | None, Option(description="The address to listen on.", show_default="all, or loopback for a localhost kit")
    ] = None,
    port: Annotated[int | None, Option(description="The port to listen on, if another is forwarded to it.")] = None,
) -> None:
    """Accept the sites' connections until interrupted. It must be running during `run`."""
    with _exit_on_signal("Stopped.", is_failure=False):
        network.serve(kit, bind=bind, port=port)


def join(
    data: o.Data,
    kit: Annotated[Path, Option(description="This site's kit.")],
    study: LocalStudy = None,
    out: Annotated[Path | None, Option(description="The output directory for the model.")] = None,
    *,
    columns: o.ReleaseDataGroup,
    yes: o.Yes = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Join as a site: validate the data, ask for consent once, and send an update in every round."""
    with _exit_on_signal("Stopped. Run the same command to resume; no budget is spent twice."):
        network.join(data, kit, study=study, out=out, yes=yes, overwrite=overwrite, **columns)
    print("The study is finished." + (f" Wrote the model to {out}." if out else ""))


def run(
    kit: CoordinatorKit,
    out: Annotated[Path, Option(description="The directory for the model and its report.")],
    study: LocalStudy = None,
    quorum: Annotated[int | None, Option(description="The minimum number of sites.", show_default="all")] = None,
    timeout: Annotated[float, Option(description="The seconds that a round waits for all sites.")] = 86400,
    without: o.Without = None,
    withdrawals: Annotated[
        list[Path] | None, Option("--withdrawal", description="A site's withdrawal file. Repeatable.")
    ] = None,
    evaluate: Annotated[bool, Option(description="End by scoring the model on the sites' held-out records.")] = True,
    overwrite: o.Overwrite = False,
) -> None:
    """Run or resume the study's rounds, and write the model and its report."""
    with _exit_on_signal("Stopped. Run the same command to resume."):
        model = network.run(
            kit,
            out,
            study=study,
            quorum=quorum,
            timeout=timeout,
            without=without or (),
            withdrawals=withdrawals or (),
            evaluate=evaluate,
            overwrite=overwrite,
        )
    print(f"Wrote the model and its report to {out}. Sites: {', '.join(model.sites)}. Privacy: {model.study.privacy}.")


@contextmanager
def _exit_on_signal(message: str, *, is_failure: bool = True) -> Iterator[None]:
    """On SIGINT or SIGTERM, print `message` and exit: with 128 + the signal number if `is_failure`, else with 0."""

    def raise_interrupt(signal_number: int, _frame: object) -> None:
        raise KeyboardInterrupt(signal_number)

    previous_handlers = {number: signal.signal(number, raise_interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt as interrupt:
        print(message, file=sys.stderr)
        raise Exit(128 + interrupt.args[0] if is_failure else 0) from None
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
