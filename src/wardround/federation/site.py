"""A site's entry points for any transport: load its data once, obtain consent, and create its releases."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from wardround.data.options import DataOptions, DataSource, Purpose
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.weights import pin_encoder_weights
from wardround.errors import PrivacyError
from wardround.federation.client import SiteClient
from wardround.federation.consent import Approve, ConsentRequestBuilder
from wardround.federation.holdout import (
    check_hinted_patient_column,
    check_model_study,
    select_training_dataset,
    split_holdout,
)
from wardround.federation.messages import RoundConfig, StateMessage
from wardround.federation.phases import EvaluationPhase, TrainingPhase
from wardround.methods.registry import build_method
from wardround.models.header import ModelHeader
from wardround.models.model import Model
from wardround.privacy.ledger import Ledger
from wardround.privacy.site_columns import apply_site_columns, resolve_site_columns
from wardround.privacy.withdrawal import Withdrawal
from wardround.serialization import TensorFile
from wardround.study import Columns, Enrollment, Study, format_fingerprint, validate_config
from wardround.validation.loading import load_validated_records


class LocalSite:
    """A site with its data read and validated. Its first release pins the columns, which replace the study's hints.

    Args:
        data: The site's table or directory.
        study: The site's copy of the study.
        name: The site's name.
        ledger: The site's ledger, which must stay open while this object is used.
        options: The caller's column options.
    """

    def __init__(self, data: DataSource, study: Study, name: str, ledger: Ledger, options: DataOptions) -> None:
        pin_encoder_weights(study)
        self.study, self.name, self.ledger = study, study.resolve_site_name(name), ledger
        self.phase = TrainingPhase(build_method(study), study)
        level = study.privacy.level
        site_columns = ledger.get_site_columns(self.phase.account, self.name) if level != "open" else None
        local_study, options = apply_site_columns(study, site_columns, options, required=tuple(Columns.model_fields))
        purpose = Purpose.RELEASE if level == "private" else Purpose.TRAINING
        self._findings = load_validated_records(data, local_study, options, purpose)
        self.dataset = select_training_dataset(self._findings.records, local_study)
        if level == "private":
            check_hinted_patient_column(ledger, study, self.name, self.dataset, options)
        self._columns = resolve_site_columns(self.dataset.raw_records, options)
        self._client = SiteClient(self.phase, self.name, ledger)
        self._consent = ConsentRequestBuilder(study, self.name, self.dataset, ledger)

    def enroll(self, approve: Approve) -> Enrollment:
        """Return the site's enrolment."""
        enrollment = self._client.enroll(self.dataset, lambda: approve(self._consent.build_enrollment_request()))
        self._pin_columns()
        return enrollment

    def contribute(
        self,
        previous: StateMessage,
        approve: Approve,
        without: tuple[str, ...] = (),
        withdrawals: Iterable[Withdrawal] = (),
    ) -> TensorFile:
        """Return the site's update for the round after `previous`. See `SiteClient.create_update`."""
        method = self.phase.method

        def approve_update(config: RoundConfig) -> None:
            contents = f"{self.phase.count_update_values(previous):,} numbers ({method.update_description})"
            contents += f", for round {config.round} of {method.rounds}"
            approve(self._consent.build_update_request(config, contents))

        update = self._client.create_update(self.dataset, previous, approve_update, without, withdrawals)
        self._pin_columns()
        return update

    def join(self, approve: Approve, destination: str, site_names: tuple[str, ...]) -> "UnattendedSite":
        """Obtain consent once, for every training round and one evaluation.

        Args:
            approve: Receives the consent request.
            destination: Where the transport sends the updates, as shown to the operator.
            site_names: All sites according to the transport.
        """
        method = self.phase.method
        self._client.check_ready(self.dataset)
        config = RoundConfig(study=self.study.fingerprint, method_version=method.version, round=1)
        rounds = "the one round" if method.rounds == 1 else f"each of the {method.rounds} rounds"
        schedule = f"{destination} in {rounds} of {method.name}"
        approve(self._consent.build_study_request(config, method.update_description, schedule, site_names))
        self._pin_columns()
        client = SiteClient(self.phase, self.name, self.ledger, presence_check=True)
        return UnattendedSite(client, self.dataset, self._select_held_out)

    def _select_held_out(self, model: Model) -> EncodedDataset:
        is_private = self.study.privacy.level == "private"
        split = split_holdout(self._findings, model, self.ledger, self.name, for_release=is_private)
        return split.create_dataset(split.held_out)

    def _pin_columns(self) -> None:
        self.ledger.pin_columns(self.phase.account, self.name, self._columns)


@dataclass(frozen=True)
class UnattendedSite:
    """Handles the coordinator's requests within the consent that `LocalSite.join` obtained, and rejects all others.

    Attributes:
        client: The client of the training phase. The coordinator must run a presence check before round 1.
        dataset: The training records.
        select_held_out: Returns the records on which to evaluate a model.
    """

    client: SiteClient
    dataset: EncodedDataset
    select_held_out: Callable[[Model], EncodedDataset]

    def create_update(
        self, state_file: TensorFile | None, absent: tuple[str, ...], withdrawals: Iterable[Withdrawal]
    ) -> TensorFile:
        """Return the update for the round after `state_file` (None in round 1), without the `absent` sites."""
        phase = self.client.phase
        if state_file:
            previous = StateMessage.deserialize(state_file, phase.method, phase.study, "The coordinator's state")
        else:
            previous = phase.create_initial_state()
        return self.client.create_update(self.dataset, previous, lambda _: None, absent, withdrawals)

    def create_evaluation(self, model_file: TensorFile, absent: tuple[str, ...]) -> TensorFile:
        """Return the counts that score the coordinator's model, without the `absent` sites."""
        site, model = self.client, self.load_model(model_file)
        entries = site.ledger.list_entries(study=site.study.protocol_fingerprint, site=site.name)
        has_trained = any(entry.is_update and entry.round == site.phase.method.rounds for entry in entries)
        if not has_trained or any(entry.model not in ("", model.checksum) for entry in entries):
            raise PrivacyError(
                "The coordinator requests an evaluation before the last round, or of a second model, so it is "
                "refused. To evaluate another model, use `wardround evaluate`."
            )
        phase = EvaluationPhase(site.study, model)
        client = SiteClient(phase, site.name, site.ledger, presence_check=True)
        return client.create_update(self.select_held_out(model), phase.create_initial_state(), lambda _: None, absent)

    def load_model(self, file: TensorFile) -> Model:
        """Return the coordinator's model with this site's copy of the study, so that it cannot name a path to open."""
        source, study = "The coordinator's model", pin_encoder_weights(self.client.study.replace(roster=()))
        check_model_study(validate_config(ModelHeader, file.header, source).study, study, source)
        return Model.deserialize(replace(file, header=file.header | {"study": study}), source)


def release_evaluation(
    phase: EvaluationPhase,
    name: str,
    ledger: Ledger,
    dataset: EncodedDataset,
    approve: Approve,
    without: tuple[str, ...] = (),
    *,
    embeds_model: bool = False,
) -> TensorFile:
    """Return a site's update in an evaluation.

    Args:
        phase: The study and the model.
        name: The site's name.
        ledger: The site's ledger.
        dataset: The held-out records; empty to abstain.
        approve: Receives the consent request.
        without: The sites to exclude.
        embeds_model: Whether the transport adds a copy of the model, which the consent request must state.
    """
    previous, consent = phase.create_initial_state(), ConsentRequestBuilder(phase.study, name, dataset, ledger)

    def approve_update(config: RoundConfig) -> None:
        contents = f"{phase.count_update_values(previous):,} numbers ({phase.method.update_description})"
        contents += f" on the model {format_fingerprint(phase.model.checksum)}"
        contents += ", and a copy of that model" * embeds_model
        approve(consent.build_evaluation_request(config, contents, phase.model))

    return SiteClient(phase, name, ledger).create_update(dataset, previous, approve_update, without)


def withdraw_site(study: Study, name: str, ledger: Ledger) -> Withdrawal:
    """Remove the site `name` from `study` permanently, and return its signed withdrawal."""
    return SiteClient(TrainingPhase(build_method(study), study), study.resolve_site_name(name), ledger).withdraw()
