"""A study's inputs, and the presence patterns that say which of them a record has."""

import numpy as np

from wardround.encoders.protocol import Encoder
from wardround.encoders.registry import build_encoders
from wardround.study import Study


def contains_pattern(patterns: np.ndarray, required: int) -> np.ndarray:
    """Return whether each of `patterns` has every bit of `required`."""
    return patterns & required == required


class StudyInputs:
    """The encoders of a study, in the order of every stored layout: required inputs first.

    A record's *presence pattern* is an integer with one bit for each optional input that the record has.

    Attributes:
        encoders: The encoder of each input, by name.
        bits: Each input's bit in a presence pattern. It is 0 for a required input, which every pattern contains.
        pattern_count: The length of a tensor's pattern axis. Stored layouts have two patterns even if no input is
            optional.
    """

    def __init__(self, study: Study) -> None:
        encoders = sorted(build_encoders(study).values(), key=lambda encoder: encoder.is_optional)
        optional_names = [encoder.name for encoder in encoders if encoder.is_optional]
        self.encoders: dict[str, Encoder] = {encoder.name: encoder for encoder in encoders}
        self.bits = dict.fromkeys(self.encoders, 0) | {name: 1 << index for index, name in enumerate(optional_names)}
        self.pattern_count: int = 1 << max(len(optional_names), 1)

    @property
    def hashed_names(self) -> list[str]:
        """The inputs whose values are strings, and whose words give auxiliary hashed features."""
        return [name for name, encoder in self.encoders.items() if encoder.hashed_block_name]
