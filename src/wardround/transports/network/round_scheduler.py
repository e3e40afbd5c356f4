"""The coordinator's loop on the network: post a task, aggregate the uploaded updates, and advance the journal."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from wardround.errors import ConfigurationError, PrivacyError, ProtocolError, WardroundError, format_list
from wardround.federation.aggregator import RoundAggregator, build_final_model
from wardround.federation.messages import StateMessage
from wardround.federation.phases import EvaluationPhase, Phase, TrainingPhase
from wardround.log import get_logger
from wardround.methods.protocol import Method
from wardround.models.model import Model
from wardround.privacy.enrollment import check_remaining_sites
from wardround.privacy.noise import get_min_site_count
from wardround.privacy.withdrawal import Withdrawal, check_withdrawn
from wardround.serialization import TensorFile
from wardround.study import Study
from wardround.transports.network.job_store import JobStore, Journal
from wardround.transports.network.kits import Kit
from wardround.transports.network.locks import hold_command_lock
from wardround.transports.network.messages import RoundTask, Step
from wardround.transports.network.update_collector import RESUME_HINT, QuorumPolicy, UpdateCollector

logger = get_logger(__name__)

MAX_HEADER_BYTES = 16 * 2**20  # allowed in an update in addition to the released tensors


class RoundScheduler:
    """Runs a study from the point that its journal has reached.

    Args:
        kit: The coordinator's kit.
        study: The study that the kit was made for.
        policy: The timeout and quorum of each round.
        without: Sites to exclude without waiting.
        withdrawals: Signed withdrawals, each of which excludes its site from its round on.
    """

    def __init__(
        self,
        kit: Kit,
        study: Study,
        policy: QuorumPolicy,
        without: Iterable[str] = (),
        withdrawals: Iterable[Withdrawal] = (),
    ) -> None:
        self._study, self._sites, self._level = study, kit.config.sites, study.privacy.level
        self._without, self._withdrawals = set(map(study.resolve_site_name, without)), tuple(withdrawals)
        if unknown := sorted(self._without - set(self._sites)):
            raise ConfigurationError(
                f"--without names {format_list(unknown)}, but the sites are {format_list(self._sites, 100)}. "
                "Check the name."
            )
        for withdrawal in self._withdrawals:
            check_withdrawn(study, [withdrawal.site], withdrawal.from_round, [withdrawal])
        self.store = JobStore(kit)
        self._collector = UpdateCollector(self.store, policy)
        self.journal = Journal()

    def run(self, method: Method, *, evaluate: bool = True) -> Model:
        """Train, optionally evaluate, then publish the finished model and return it."""
        with hold_command_lock("run", self.store.directory):
            self.journal = self.store.read_journal()
            if self._task.step == "finished":
                logger.info("This study has already finished. This is its model.")
            elif self.journal.posted or self.journal.rounds:
                logger.info("Resuming %s.", self._task)
            else:
                logger.info("Waiting for %s. They connect to `wardround network serve`.", format_list(self._sites, 100))

            if self._task.step == "training":
                final = self._run_phase(TrainingPhase(method, self._study))
                self._start_step("evaluation", build_final_model(method, final))
            model = Model.deserialize(
                self._read_published(self._task.model, "model"), "The model", local_study=self._study
            )
            if self._task.step == "evaluation":
                model = self._evaluate_model(model) if evaluate else model
                self._start_step("finished", model)
            return model

    @property
    def _task(self) -> RoundTask:
        return self.journal.call

    @property
    def _is_before_masked_phase(self) -> bool:
        """Whether a `masked` phase has posted no task, so that a site can be excluded without its withdrawal."""
        return self._level == "masked" and self._task.round == 1 and not self.journal.posted

    @property
    def _is_before_private_round(self) -> bool:
        """Whether a `private` round has posted no task, so that a site can be excluded without a second attempt."""
        can_exclude = len(self._sites) - len(self._task.absent) > get_min_site_count(len(self._sites))
        return self._level == "private" and self._study.format >= 2 and can_exclude and not self.journal.posted

    def _evaluate_model(self, model: Model) -> Model:
        phase = EvaluationPhase(self._study, model)
        try:
            return phase.method.build_calibrated_model(self._run_phase(phase).state)
        except WardroundError as error:
            raise type(error)(f"{error} For the model as it is, with no scores, add --no-evaluate.") from None

    def _run_phase(self, phase: Phase) -> StateMessage:
        """Run the remaining rounds. The last state is not stored; the caller stores the model built from it."""
        if self._task.state:
            file = self._read_published(self._task.state, "state")
            message = StateMessage.deserialize(file, phase.method, self._study, "The saved state")
        else:
            message = phase.create_initial_state()
        while True:
            start_seconds = self.journal.costs.seconds
            with self.journal.costs.measure():
                message, file = self._run_round(phase, message)
                checksum = self.store.publish_file(file) if message.state.round < phase.method.rounds else None
            self._log_round(phase.method, message, self.journal.costs.seconds - start_seconds)
            if not checksum:
                return message
            next_task = self._task.model_copy(
                update={"round": message.state.round + 1, "attempt": 1, "state": checksum}
            )
            self._update_journal(call=next_task, posted=False)

    def _run_round(self, phase: Phase, previous: StateMessage) -> tuple[StateMessage, TensorFile]:
        round_number = previous.state.round + 1
        excluded = self._without | {item.site for item in self._withdrawals if item.from_round <= round_number}
        if self._is_before_masked_phase or self._is_before_private_round:  # the presence check
            expected = [site for site in self._sites if site not in {*excluded, *self._task.absent}]
            if missing := self._collector.wait_for_sites(expected):
                self._collector.check_quorum(missing, len(expected), self._task)
            excluded |= set(missing)
        while True:
            task = self._post_task(phase, previous, excluded)
            present = [site for site in self._sites if site not in task.absent]
            aggregator = RoundAggregator(phase, previous, len(present), task.absent)
            if not (missing := self._collector.wait_for_updates(present, task, partial(self._add_update, aggregator))):
                break
            self._collector.check_quorum(missing, len(present), task)
            if self._level == "masked":
                reason = (
                    "A second exact total would reveal that site's part of the first, so the others continue only "
                    "with its signature: have it join again, or run `wardround withdraw` and give that file as "
                    "--withdrawal."
                )
                raise self._collector.create_timeout_error(missing, task, reason)
            excluded |= set(missing)

        downloads = [self.store.get_published_path(checksum) for checksum in (task.state, task.model) if checksum]
        self.journal.costs.bytes_up += sum(self.store.get_update_path(site, task).stat().st_size for site in present)
        self.journal.costs.bytes_down += len(present) * sum(path.stat().st_size for path in downloads)
        return aggregator.advance_state(aggregator.compute_aggregate())

    def _post_task(self, phase: Phase, previous: StateMessage, excluded: set[str]) -> RoundTask:
        task = self._task
        if dropped := sorted(excluded - set(task.absent)):
            absent = tuple(sorted({*task.absent, *dropped}))
            self._check_exclusion(dropped, absent)
            logger.warning("Continuing without %s, for the rest of the study.", format_list(dropped, 100))
            attempt = 1 if self._level == "open" or self._is_before_private_round else 2
            task = task.model_copy(update={"absent": absent, "withdrawals": self._withdrawals, "attempt": attempt})
        self._update_journal(call=task, posted=True, largest=8 * phase.count_update_values(previous) + MAX_HEADER_BYTES)
        return task

    def _add_update(self, aggregator: RoundAggregator, site: str) -> None:
        path = self.store.get_update_path(site, self._task)
        try:
            update = TensorFile.read(path, "update")
            if update.header.get("site") != site:
                raise ProtocolError("It was made under another site's name.")
            aggregator.add_update(update, "It")
        except WardroundError as error:
            path.unlink()
            raise ProtocolError(
                f"The update of {site!r} for {self._task} is refused. {error} {RESUME_HINT} It asks that site again, "
                f"unless you add --without {site!r}."
            ) from None

    def _check_exclusion(self, dropped: list[str], absent: tuple[str, ...]) -> None:
        """Reject here a task that every site would reject, which would end their processes."""
        if len(absent) == len(self._sites):
            raise ConfigurationError("No site would remain. Omit --without.")
        check_remaining_sites(self._study, absent)
        if self.journal.posted and self._task.attempt == 2:
            raise PrivacyError(
                f"{str(self._task).capitalize()} is already in its second attempt, and a third total would reveal too "
                f"much. It needs {format_list(dropped, 100)}. {RESUME_HINT}"
            )
        if self._level == "masked" and not self._is_before_masked_phase:
            check_withdrawn(self._study, dropped, self._task.round, self._withdrawals)

    def _log_round(self, method: Method, message: StateMessage, seconds: float) -> None:
        task, site_count = self._task, len(message.sites)
        if task.step == "evaluation":
            logger.info("Evaluated at %d sites, in %.1f s.", site_count, seconds)
            return
        metrics = message.state.info.get("progress", {})
        rounds = (*self.journal.rounds, {"round": task.round, "seconds": seconds, **metrics})
        self.journal = self.journal.model_copy(update={"rounds": rounds})  # stored together with the next task
        details = "".join(
            f", {name.replace('_', ' ')} {value:.4g}" for name, value in metrics.items() if isinstance(value, float)
        )
        logger.info("Round %d of %d: %d sites, %.1f s%s.", task.round, method.rounds, site_count, seconds, details)

    def _start_step(self, step: Step, model: Model) -> None:
        task = RoundTask(step=step, model=self.store.publish_file(model.serialize()), absent=self._task.absent)
        self._update_journal(call=task, posted=step == "finished")

    def _read_published(self, checksum: str | None, kind: str) -> TensorFile:
        assert checksum
        return TensorFile.read(self.store.get_published_path(checksum), kind)

    def _update_journal(self, **changes: Any) -> None:
        self.journal = self.journal.model_copy(update=changes)
        self.store.write_journal(self.journal)
