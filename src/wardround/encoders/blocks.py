"""The feature blocks that a linear head reads without noise, reduced to widths that fit in an update."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import Field

from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.hashing_vectorizer import compute_hashed_features
from wardround.encoders.inputs import StudyInputs
from wardround.encoders.protocol import Encoder
from wardround.seeds import generate_shared_signs
from wardround.study import FrozenConfig, Study

QUANTIZATION_STEP = 2.0**-16
MAX_BLOCK_WIDTH = 8192
_PROJECTION_SEED_LABEL = "linear head"  # stored


class BlockWidths(FrozenConfig):
    """The maximum width of each block. Wider features are projected down. `words_width=0` omits hashed words."""

    image_width: int = Field(default=3072, ge=8, le=MAX_BLOCK_WIDTH)
    note_width: int = Field(default=512, ge=8, le=MAX_BLOCK_WIDTH)
    words_width: int = Field(default=384, ge=0, le=MAX_BLOCK_WIDTH)

    def get_max_width(self, encoder: Encoder) -> int:
        """Return the maximum width of the dense block of `encoder`."""
        return getattr(self, encoder.width_setting) if encoder.width_setting else MAX_BLOCK_WIDTH


def quantize(values: np.ndarray, step: float = QUANTIZATION_STEP) -> np.ndarray:
    """Round to multiples of `step`. Their sums and products are exact in float64, whatever the order of addition."""
    steps = values * (1 / step)
    return np.multiply(np.rint(steps, out=steps), step, out=steps)


def reduce_width(features: np.ndarray, width: int, seed: int, *purpose: str) -> np.ndarray:
    """Return (records, `width`) signed sums of adjacent `features`, or `features` itself if it has that width.

    This is an orthogonal projection that does not mix layers of different scale. `seed` and `purpose` give the signs.
    """
    if features.shape[1] == width:
        return features
    signs = generate_shared_signs(features.shape[1:], seed, *purpose)
    starts = np.arange(width) * features.shape[1] // width
    return np.add.reduceat(quantize(features.astype(np.float64)) * signs, starts, axis=1)


@dataclass(frozen=True)
class Block:
    """A range of `columns` that one input fills, with its encoder's features or its hashed words.

    `bit` is the input's bit in a presence pattern, or 0 if the input is required.
    """

    name: str
    input_name: str
    bit: int
    columns: slice
    is_hashed: bool

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)


class BlockLayout:
    """Concatenates the blocks of a study's inputs. The layout depends on the study and `widths` only."""

    def __init__(self, study: Study, widths: BlockWidths) -> None:
        self.study = study
        self.widths = widths
        self.inputs = StudyInputs(study)

    @cached_property
    def blocks(self) -> dict[str, Block]:
        """The blocks by name, in column order."""
        blocks, start = {}, 0
        for input_name, encoder in self.inputs.encoders.items():
            feature_width = encoder.get_feature_width(encoder.exact_pooling)
            widths = {encoder.block_name: min(self.widths.get_max_width(encoder), feature_width)}
            if encoder.hashed_block_name and self.widths.words_width:
                widths[encoder.hashed_block_name] = self.widths.words_width
            for name, width in widths.items():
                columns, is_hashed = slice(start, start + width), name == encoder.hashed_block_name
                blocks[name] = Block(name, input_name, self.inputs.bits[input_name], columns, is_hashed)
                start += width
        return blocks

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks.values())

    def iter_chunks(self, dataset: EncodedDataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield record indices and their float64 rows (records, width). The blocks of an absent input are zero."""
        for index, chunk in dataset.iter_chunks():
            yield index, np.hstack([self._compute_block(block, chunk) for block in self.blocks.values()], dtype=float)

    def _compute_block(self, block: Block, dataset: EncodedDataset) -> np.ndarray:
        if block.is_hashed:
            return compute_hashed_features(dataset.load_values(block.input_name), block.width)
        features = dataset.get_features(block.input_name, self.inputs.encoders[block.input_name].exact_pooling)
        return reduce_width(features, block.width, self.study.seed, _PROJECTION_SEED_LABEL, block.name)
