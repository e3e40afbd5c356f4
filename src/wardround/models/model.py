"""The saved model: a classifier with the labels, preprocessing and encoder weights that it was trained with."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from wardround.data.options import DataKeywords, DataOptions, DataSource, Purpose
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.pretrained import check_probes, encode_probes
from wardround.encoders.weights import override_encoder_paths, pin_encoder_weights
from wardround.errors import ConfigurationError, FileFormatError, format_list
from wardround.log import get_logger
from wardround.models.calibration import Calibration, apply_temperature
from wardround.models.card import render_model_card
from wardround.models.classifier import Classifier, Tensors, deserialize_classifier
from wardround.models.header import ModelHeader
from wardround.outputs.directories import MODEL_LAYOUT, check_output_directory, replace_output_directory
from wardround.serialization import TensorFile, add_prefix, strip_prefix
from wardround.storage import MODEL_CARD_FILE, MODEL_FILE, PathLike, write_text
from wardround.study import LABEL_SEPARATOR, Study, validate_config

if TYPE_CHECKING:
    from wardround.validation.findings import Findings

logger = get_logger(__name__)

MODEL_KIND = "model"
CLASSIFIER_PREFIX, PROBE_PREFIX, CALIBRATION_PREFIX = "classifier", "probe", "calibration"
CALIBRATION_REMEDY = "Have the sites run `wardround evaluate --out` on enough held-out patients; combine their files."


def get_model_path(model: "Model | PathLike") -> PathLike | None:
    """Return the path that `model` is or was loaded from, or None for a model that exists only in memory."""
    return model.source_path if isinstance(model, Model) else model


def read_model_file(path: PathLike) -> TensorFile:
    """Read the model file at `path`, or in the directory `path`."""
    path = Path(path).expanduser()
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise FileFormatError(f"There is no model at {path}. Name the directory that `combine` or `simulate` wrote.")
    return TensorFile.read(file, MODEL_KIND)


@dataclass(frozen=True, eq=False)
class Predictions:
    """Three (records, labels) arrays, and (records,) `unfamiliar`. The last two are None without a calibration."""

    probabilities: np.ndarray
    predicted: np.ndarray
    sets: np.ndarray | None = None
    unfamiliar: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """A trained classifier with a scikit-learn interface: `Model.load(directory).predict_proba(table)`.

    Attributes:
        study: The labels, the inputs and the pinned encoders.
        probes: The encoders' features of fixed inputs at training time, to verify them on another machine.
        sites: The sites that trained it.
        drowned: The labels that privacy noise has made unreliable.
        shareable: False if it holds one site's records without noise, or is `simulated`.
        evaluation: The pooled `Evaluation` that fitted `calibration`, as JSON.
        simulated: Whether it comes from a simulation of a private study.
        source_path: The path that `load` read.
        sanitizes_probabilities: Replace NaN and out-of-range outputs. Crafted weights can produce them for a single
            patient, whom a failure in scoring would then reveal.
    """

    study: Study
    classifier: Classifier
    probes: Tensors
    sites: tuple[str, ...] = ()
    drowned: tuple[str, ...] = ()
    shareable: bool = True
    calibration: Calibration | None = None
    evaluation: dict[str, Any] | None = None
    simulated: bool = False
    source_path: Path | None = None
    sanitizes_probabilities: bool = False

    @classmethod
    def from_classifier(cls, study: Study, classifier: Classifier, **fields: Any) -> Self:
        """Wrap a newly trained `classifier`, pinning this machine's encoder weights and probe features."""
        return cls(pin_encoder_weights(study.replace(roster=())), classifier, encode_probes(study), **fields)

    @classmethod
    def load(cls, path: PathLike, *, image_encoder: str | None = None, text_encoder: str | None = None) -> Self:
        """Load a model.

        Args:
            path: The model's directory or file.
            image_encoder: This machine's directory of the model's image encoder, if its name does not resolve.
            text_encoder: Likewise for the text encoder.
        """
        file = read_model_file(path)
        model = cls.deserialize(file, str(path), image_encoder=image_encoder, text_encoder=text_encoder)
        return replace(model, source_path=Path(path).expanduser().resolve())

    @classmethod
    def deserialize(
        cls,
        file: TensorFile,
        source: str,
        *,
        image_encoder: str | None = None,
        text_encoder: str | None = None,
        local_study: Study | None = None,
    ) -> Self:
        """Restore the result of `serialize`.

        Args:
            file: The model file's content.
            source: Its name in error messages.
            image_encoder: As in `load`.
            text_encoder: As in `load`.
            local_study: This machine's copy of a study, which locates encoders that have the same weights.
        """
        header = validate_config(ModelHeader, file.header, source)
        by_weights = {spec.weights: spec.encoder for spec in local_study.encoders.values()} if local_study else {}
        paths = {name: by_weights.get(spec.weights) for name, spec in header.study.encoders.items() if spec.weights}
        image_encoder, text_encoder = image_encoder or paths.get("image"), text_encoder or paths.get("text")
        study = override_encoder_paths(header.study, image_encoder, text_encoder)
        tensors = strip_prefix(CLASSIFIER_PREFIX, file.tensors)
        classifier = deserialize_classifier(header.classifier, study, header.config, tensors)
        calibration = None
        if header.calibration:
            calibration = Calibration.deserialize(header.calibration, strip_prefix(CALIBRATION_PREFIX, file.tensors))
        fields = header.sites, header.drowned, header.shareable, calibration, header.evaluation, header.simulated
        return cls(study, classifier, strip_prefix(PROBE_PREFIX, file.tensors), *fields)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Atomically write the model and its card to the directory `path`."""
        check_output_directory(path, MODEL_LAYOUT, overwrite)
        with replace_output_directory(path, MODEL_LAYOUT) as staging_directory:
            self.write_files(staging_directory)

    def write_files(self, directory: Path) -> None:
        """Write the model and its card into an existing `directory`, without checking what it holds."""
        file = self.serialize()
        file.write(directory / MODEL_FILE, private=not self.shareable)
        write_text(directory / MODEL_CARD_FILE, render_model_card(ModelHeader(**file.header), self.checksum))

    def serialize(self) -> TensorFile:
        """Return the content of the model file."""
        config, classifier_tensors = self.classifier.serialize()
        calibration, calibration_tensors = self.calibration.serialize() if self.calibration else (None, {})
        header = ModelHeader(
            study=self.study,
            classifier=self.classifier.kind,
            config=config,
            sites=self.sites,
            drowned=self.drowned,
            shareable=self.shareable,
            calibration=calibration,
            evaluation=self.evaluation,
            simulated=self.simulated,
        )
        tensors = add_prefix(CLASSIFIER_PREFIX, classifier_tensors) | add_prefix(PROBE_PREFIX, self.probes)
        tensors |= add_prefix(CALIBRATION_PREFIX, calibration_tensors)
        return TensorFile(MODEL_KIND, header.model_dump(mode="json"), tensors)

    @cached_property
    def checksum(self) -> str:
        """A digest of everything that determines the predictions, independent of file paths."""
        header, tensors = (self.calibration or Calibration()).serialize()
        return TensorFile(MODEL_KIND, header.model_dump(mode="json") | {"of": self.training_checksum}, tensors).checksum

    @cached_property
    def training_checksum(self) -> str:
        """Like `checksum`, but independent of the calibration."""
        config, tensors = self.classifier.serialize()
        header = {"study": self.study.protocol_fingerprint, "classifier": self.classifier.kind, "config": config}
        return TensorFile(MODEL_KIND, header, tensors).checksum

    def with_local_classifier(self, classifier: Classifier) -> Self:
        """Return an uncalibrated, unshareable copy with a `classifier` that was trained on one site's exact records."""
        uncalibrated = replace(self, calibration=None, evaluation=None)
        return replace(uncalibrated, classifier=classifier, drowned=(), shareable=False, simulated=False)

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels, in the order of the columns of `predict_proba`."""
        return self.study.labels

    @property
    def classes_(self) -> np.ndarray:
        """`labels` as an array, under scikit-learn's name."""
        return np.array(self.labels, dtype=object)

    @property
    def temperature(self) -> float:
        """The divisor of the logits, which is 1 without a calibration."""
        return self.calibration.temperature if self.calibration else 1.0

    def predict_proba(self, data: DataSource, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Predict each label's probability.

        Args:
            data: A table, an image directory, an image or an archive.
            **keywords: Column names and `image_root`. `text=""` predicts without notes.

        Returns:
            (rows, labels), in the order of `data` and of `labels`.
        """
        return self.compute_probabilities(self.load_dataset(data, **keywords))

    def predict(self, data: DataSource, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Return (rows,) each row's predicted label or, if multi-label, its labels joined by `|`."""
        return self.join_labels(self.classify(self.load_dataset(data, **keywords))[1])

    def predict_set(self, data: DataSource, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Return (rows, labels) bool label sets, whose coverage `calibration.sets` states."""
        if not (self.calibration and self.calibration.sets):
            raise ConfigurationError(f"This model has no label sets. {CALIBRATION_REMEDY}")
        raw = self._compute_raw_probabilities(self.load_dataset(data, **keywords))
        return self.calibration.sets.compute_membership(raw, self.study.multi_label)

    def is_unfamiliar(self, data: DataSource, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Return (rows,) whether each image is out of the study's distribution."""
        if not (self.calibration and self.calibration.ood_detector):
            raise ConfigurationError(f"This model cannot flag unfamiliar images. {CALIBRATION_REMEDY}")
        check_probes(self.probes, self.study, "The model")
        return self.calibration.ood_detector.detect(self.load_dataset(data, **keywords))

    def load_input(self, data: DataSource, options: DataOptions, purpose: Purpose = Purpose.PREDICTION) -> "Findings":
        """Read and validate data to predict on, and warn about the `drowned` labels.

        Args:
            data: A table, an image directory, an image or an archive.
            options: The caller's options. `text=""` predicts without notes.
            purpose: `Purpose.EXPLANATION` also reads the label, patient and split columns, where `data` has them.

        Returns:
            The valid `records` in input order, and the (rows,) mask `kept` of the input rows that they come from.

        Raises:
            DataError: A row is invalid, or a table lacks a note column that the model reads.
        """
        from wardround.models.prediction_input import load_prediction_input  # imports pandas

        if self.drowned:
            labels = format_list(self.drowned, 50)
            logger.warning("Privacy noise has drowned %s in this model: do not rely on it for these.", labels)
        return load_prediction_input(self.study, data, options, purpose)

    def load_dataset(self, data: DataSource, **keywords: Unpack[DataKeywords]) -> EncodedDataset:
        """Load and validate one record per row of `data`, with the same checks as `wardround.predict`."""
        options = DataOptions.from_keywords(**keywords)
        if options.skip_bad_rows:
            raise ConfigurationError(
                "skip_bad_rows=True would misalign the returned array with the input rows. Use wardround.predict, "
                "which keeps a skipped row with empty cells."
            )
        return EncodedDataset(self.load_input(data, options).records, self.study)

    def compute_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        """Return (records, labels) calibrated probabilities."""
        return self._apply_temperature(self._compute_raw_probabilities(dataset))

    def classify(self, dataset: EncodedDataset) -> tuple[np.ndarray, np.ndarray]:
        """Return (records, labels) probabilities, and bool predictions, which calibration does not affect."""
        raw = self._compute_raw_probabilities(dataset)
        return self._apply_temperature(raw), self.classifier.predict_labels(raw)

    def compute_predictions(self, dataset: EncodedDataset) -> Predictions:
        """Return the result of `classify` with the label sets and out-of-distribution flags, where available."""
        raw, calibration = self._compute_raw_probabilities(dataset), self.calibration or Calibration()
        return Predictions(
            self._apply_temperature(raw),
            self.classifier.predict_labels(raw),
            calibration.sets.compute_membership(raw, self.study.multi_label) if calibration.sets else None,
            calibration.ood_detector.detect(dataset.with_study(self.study)) if calibration.ood_detector else None,
        )

    def join_labels(self, indicators: np.ndarray) -> np.ndarray:
        """Return (records,) the labels that are True in each row of (records, labels) `indicators`, joined by `|`."""
        return np.array([LABEL_SEPARATOR.join(compress(self.labels, row)) for row in indicators.tolist()], dtype=object)

    def _compute_raw_probabilities(self, dataset: EncodedDataset) -> np.ndarray:
        check_probes(self.probes, self.study, "The model")
        if not len(dataset):
            return np.zeros((0, len(self.labels)))
        return self._sanitize(self.classifier.predict_probabilities(dataset.with_study(self.study)))

    def _apply_temperature(self, probabilities: np.ndarray) -> np.ndarray:
        return self._sanitize(apply_temperature(probabilities, self.temperature, self.study.multi_label))

    def _sanitize(self, probabilities: np.ndarray) -> np.ndarray:
        if not self.sanitizes_probabilities:
            return probabilities
        return np.clip(np.nan_to_num(probabilities), np.finfo(probabilities.dtype).tiny, 1)
