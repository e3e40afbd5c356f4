"""The `network run` command."""

from collections.abc import Iterable

from wardround.api.arguments import resolve_study, to_list
from wardround.api.combine import save_with_results
from wardround.federation.aggregator import warn_low_snr_labels
from wardround.federation.closed_rosters import close_roster
from wardround.methods.registry import build_method
from wardround.models.model import Model
from wardround.outputs.directories import MODEL_LAYOUT, check_output_directory
from wardround.privacy.withdrawal import Withdrawal
from wardround.storage import PathLike
from wardround.study import Study
from wardround.transports.network.kits import Kit
from wardround.transports.network.round_scheduler import RoundScheduler
from wardround.transports.network.update_collector import QuorumPolicy


def run(
    kit: PathLike,
    out: PathLike,
    *,
    study: Study | PathLike | None = None,
    quorum: int | None = None,
    timeout: float = 86400,
    without: Iterable[str] = (),
    withdrawals: Iterable[PathLike] = (),
    evaluate: bool = True,
    overwrite: bool = False,
) -> Model:
    """Run the remaining rounds and the evaluation, and write and return the model.

    Args:
        kit: The coordinator's kit.
        out: The directory for the model and its report.
        study: The coordinator's own copy of the study; by default the kit's.
        quorum: The minimum number of sites with which a round continues after `timeout`; by default all.
        timeout: The seconds that a round waits for all sites.
        without: The sites to exclude.
        withdrawals: The withdrawal files of sites that have left.
        evaluate: Finish by scoring and calibrating the model on the sites' held-out records.
        overwrite: Replace an earlier model in `out`.
    """
    directory = check_output_directory(out, MODEL_LAYOUT, overwrite, [kit, study])
    coordinator_kit = Kit.load(kit, of_site=False)
    study = coordinator_kit.load_study(resolve_study(study) if study else None)
    policy = QuorumPolicy.create(quorum, timeout, study, len(coordinator_kit.config.sites))
    signed_withdrawals = map(Withdrawal.read, to_list(withdrawals))
    scheduler = RoundScheduler(coordinator_kit, study, policy, to_list(without), signed_withdrawals)
    model = scheduler.run(build_method(study), evaluate=evaluate)
    close_roster(study)
    save_with_results(model, directory, costs=scheduler.journal.costs, rounds=scheduler.journal.rounds)
    warn_low_snr_labels(model)
    return model
