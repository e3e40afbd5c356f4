"""The phases of a study: training, then evaluation of a model. Both run the same protocol of masked rounds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar, override

from wardround.errors import PrivacyError
from wardround.federation.evaluation import FederatedEvaluation
from wardround.federation.messages import RoundConfig, StateMessage
from wardround.methods.protocol import Aggregate, Method
from wardround.models.model import Model
from wardround.privacy.enrollment import sum_enrollments
from wardround.privacy.ledger import Ledger, LedgerEntry, build_evaluation_account
from wardround.privacy.noise import get_min_site_count
from wardround.study import Study


class Phase(ABC):
    """All that differs between training and evaluation, for `SiteClient` and `RoundAggregator`.

    Attributes:
        study: The study, with its roster.
        method: Computes and aggregates the updates.
        account: The key of this phase's entries in a site's ledger.
        command: The command that writes a site's update, for error messages.
    """

    study: Study
    method: Method
    account: str
    command: ClassVar[str]

    @abstractmethod
    def create_initial_state(self) -> StateMessage:
        """Return the state before round 1, which every party computes for itself."""

    @abstractmethod
    def list_prior_entries(self, ledger: Ledger, site: str) -> list[LedgerEntry]:
        """Return the ledger entries of `site` from earlier phases, renumbered as round 0."""

    @abstractmethod
    def check_dropout_allowed(self) -> None:
        """Reject the exclusion of a site from a round that no presence check preceded, if the phase forbids it."""

    def create_round_config(self, previous: StateMessage, absent: Iterable[str]) -> RoundConfig:
        """Return the config of the round after `previous`, without the `absent` sites."""
        return RoundConfig(
            study=self.study.fingerprint,
            method_version=self.method.version,
            round=previous.state.round + 1,
            state=previous.checksum,
            absent=tuple(sorted(set(absent))),
        )

    def count_update_values(self, previous: StateMessage) -> int:
        """Return the number of values in one site's update for the round after `previous`."""
        return sum(map(math.prod, self.method.get_update_shapes(previous.state).values()))

    def format_dropout_remedy(self, previous: StateMessage, dropped: tuple[str, ...]) -> str:
        """Return how to finish the round after `previous` without the `dropped` sites."""
        level, site_count, flags = self.study.privacy.level, len(self.study.roster), format_without_flags(dropped)
        if level == "open":
            return f"To finish without it, add {flags}."
        if site_count - len(previous.absent) - len(dropped) < get_min_site_count(site_count):
            return "Too few sites would remain to mask each other, so the only alternative is a new study."
        steps = f"every other site runs `wardround {self.command}` again with {flags}"
        if level == "masked":
            steps = f"the absent site runs `wardround withdraw`, {steps} and that file as --withdrawal"
        return f"To finish without it, {steps}, and the coordinator combines the new updates with {flags}."


class TrainingPhase(Phase):
    """The rounds of the study's method, on each site's training records."""

    command = "contribute"

    def __init__(self, method: Method, study: Study) -> None:
        self.method, self.study, self.account = method, study, study.protocol_fingerprint

    @override
    def create_initial_state(self) -> StateMessage:
        # No checksum: floating-point rounding may differ between parties.
        names = self.study.site_names
        return StateMessage(self.method.initialize_state(Aggregate(names, *sum_enrollments(self.study))), names)

    @override
    def list_prior_entries(self, ledger: Ledger, site: str) -> list[LedgerEntry]:
        return []

    @override
    def check_dropout_allowed(self) -> None:
        """Any site may drop out of training, subject to the checks of `SiteClient`."""


class EvaluationPhase(Phase):
    """One round that scores `model` on held-out records. It uses the training keys and a separate ledger account."""

    method: FederatedEvaluation
    command = "evaluate"

    def __init__(self, study: Study, model: Model) -> None:
        self.method, self.study, self.model = FederatedEvaluation(study, model), study, model
        self.account = build_evaluation_account(study.protocol_fingerprint, model.checksum)

    @override
    def create_initial_state(self) -> StateMessage:
        # With the model's checksum, masks cancel only if all sites score the same model.
        enrolled, trained = set(self.study.site_names), set(self.model.sites)
        absent = tuple(sorted(enrolled - trained)) if enrolled & trained else ()
        state = self.method.initialize_state(Aggregate())
        return StateMessage(state, self.study.site_names, absent, checksum=self.model.checksum)

    @override
    def list_prior_entries(self, ledger: Ledger, site: str) -> list[LedgerEntry]:
        entries = ledger.list_entries(account=self.study.protocol_fingerprint, site=site)
        return [replace(entry, round=0) for entry in entries]

    @override
    def check_dropout_allowed(self) -> None:
        if self.study.privacy.level == "masked":
            raise PrivacyError(
                "At the masked level, totals with and without a site would reveal its counts, so an evaluation "
                "cannot leave one out. Ask that site for its file; with --abstain, it counts no patient."
            )

    @override
    def format_dropout_remedy(self, previous: StateMessage, dropped: tuple[str, ...]) -> str:
        abstain = "A site with no patient to count can run `wardround evaluate` with --abstain."
        if self.study.privacy.level == "masked":
            return f"At the masked level, an evaluation needs a file from every site. {abstain}"
        return f"{abstain} {super().format_dropout_remedy(previous, dropped)}"


def format_without_flags(sites: Iterable[str]) -> str:
    """Return the command-line flags that exclude `sites`."""
    return " ".join(f"--without {name!r}" for name in sorted(sites))
