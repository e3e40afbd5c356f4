"""The back end of a study's `[text]` section. The code that needs torch is in `text_inference`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, override

import numpy as np

from wardround.data.label_masking import LabelMasker
from wardround.data.records import Records
from wardround.encoders.pooling_config import EXACT_TEXT_POOLING, TEXT_POOLING, PoolingConfig
from wardround.encoders.pretrained import FeatureBatches, PretrainedEncoder
from wardround.encoders.weights import DEFAULT_TEXT_WEIGHTS
from wardround.errors import DataError
from wardround.study import ReportSpec, Study, TextSpec

if TYPE_CHECKING:
    from wardround.encoders.device import DeviceConfig


class TextEncoder(PretrainedEncoder):
    """Encodes one string per record: its note, with label words masked, or a generated report. "" is absent."""

    spec: TextSpec
    block_name = "note"
    budget_weight = 0.3
    width_setting = "note_width"
    hashed_block_name = "words"
    exact_pooling = EXACT_TEXT_POOLING
    private_pooling = TEXT_POOLING
    default_weights = DEFAULT_TEXT_WEIGHTS
    progress_label = "Encoding notes"

    def __init__(self, study: Study, name: str) -> None:
        assert study.text
        self.name, self.spec, self._study = name, study.text, study
        self.identity = (study.text, study.labels, study.format)
        self.is_private = study.privacy.level == "private"

    @override
    def read_values(self, records: Records) -> np.ndarray:
        if self.spec.reports:
            return self._generate_reports(records, self.spec.reports)
        if not self.spec.mask:
            return records.notes
        masker = LabelMasker.from_study(self._study)
        masked_notes = {note: masker.mask_note(note) for note in set(records.notes)}
        return np.array([masked_notes[note] for note in records.notes], dtype=object)

    @override
    def get_presence(self, values: np.ndarray) -> np.ndarray:
        return values != ""

    @override
    def run_model(
        self, values: Sequence[str], pooling: PoolingConfig, device_config: "DeviceConfig | None" = None
    ) -> FeatureBatches:
        from wardround.encoders.text_inference import encode_notes

        return encode_notes(values, self.spec, pooling, device_config)

    @override
    def create_probe(self) -> str:
        return "Cough and fever for 3 days; crackles at the left base. No chest pain."

    @override
    def create_validation_values(self) -> list[str]:
        return ["No fever.", "Dry cough. " * 200]  # the first is padded, and the second fills a window

    @override
    def create_samples(self, count: int) -> list[str]:
        from wardround.synthetic.notes import CLASSES, generate_notes

        return generate_notes([CLASSES[index % len(CLASSES)] for index in range(count)], seed=0)

    def _generate_reports(self, records: Records, spec: ReportSpec) -> np.ndarray:
        from wardround.captioning.generation import generate_reports

        if records.images is None:
            raise DataError(f"{records.source} has no images to report on. Name their column with --image.")
        # Rounding within a batch can change a word, so one patient could affect another's record and break the
        # sensitivity bound.
        return generate_reports(list(records.images), spec, unbatched=self._study.privacy.level == "private").texts
