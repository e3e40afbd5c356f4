"""DICOM lookup tables: modality, VOI, presentation and palette (PS3.3 C.11 and C.7.6.3.1.5).

pydicom 3.0 holds table indices in the entries' data type, so it wraps around in a table of over 256 8-bit entries.
"""

from dataclasses import dataclass

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_color_lut

from wardround.data.bit_depth import infer_bit_depth

_CHANNELS = ("Red", "Green", "Blue")


@dataclass(frozen=True)
class LookupTable:
    """`entries[i]` is the output for the input `first_input + i`."""

    entries: np.ndarray
    first_input: int
    declared_bit_depth: int

    def map_values(self, values: np.ndarray) -> np.ndarray:
        """Return the entry for each of `values`. Values outside the table get its first or last entry."""
        return np.take(self.entries, np.rint(values).astype(np.int64) - self.first_input, axis=0, mode="clip")

    def infer_max_output(self) -> int:
        """Return the output that means white. Devices often declare 16 bits per entry and fill fewer."""
        max_entry = int(self.entries.max())
        max_outputs = [2 ** infer_bit_depth(max_entry) - 1, 2**self.declared_bit_depth - 1]
        if max_entry > 255 and (max_entry + 1).bit_count() == 1:
            return max_entry
        return min(max_output for max_output in max_outputs if max_output >= max(max_entry, 1))


def read_lookup_table(dataset: Dataset, sequence_keyword: str, *, signed_input: bool) -> LookupTable:
    """Read the first table of a sequence.

    Args:
        dataset: The dataset that holds the sequence.
        sequence_keyword: For example, "VOILUTSequence".
        signed_input: Whether the table's input can be negative, which makes its first mapped value signed.
    """
    item = dataset[sequence_keyword][0]
    entry_count, first_input, bit_depth = item.LUTDescriptor
    is_implicit_vr = dataset.original_encoding[0]  # then pydicom has guessed the sign from PixelRepresentation
    if signed_input or is_implicit_vr:
        first_input = cast_16_bit(first_input, signed=signed_input)
    return LookupTable(_read_entries(dataset, item.LUTData, entry_count), first_input, bit_depth)


def read_palette(dataset: Dataset) -> LookupTable:
    """Read the palette, whose entries have shape (entry_count, 3)."""
    entry_count, first_input, bit_depth = dataset.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" in dataset:
        tables = (dataset[f"{channel}PaletteColorLookupTableData"].value for channel in _CHANNELS)
        entries = np.stack([_read_entries(dataset, table, entry_count) for table in tables], axis=-1)
    else:
        entries = _expand_segmented_palette(dataset, entry_count % 2**16 or 2**16, bit_depth)
    return LookupTable(entries, first_input, bit_depth)


def cast_16_bit(value: int, *, signed: bool) -> int:
    """Reinterpret the bits of a value whose VR is US or SS."""
    return (value + 2**15) % 2**16 - 2**15 if signed else value % 2**16


def _read_entries(dataset: Dataset, data: bytes | list[int] | int, entry_count: int) -> np.ndarray:
    """Decode table data that has one or two entries per 16-bit word. An `entry_count` of 0 means 2**16."""
    entry_count = entry_count % 2**16 or 2**16
    words = np.frombuffer(data, _get_word_type(dataset)) if isinstance(data, bytes) else np.ravel(data)
    words = words.astype("<u2")
    is_packed = len(words) == (entry_count + 1) // 2 < entry_count
    return (words.view(np.uint8) if is_packed else words)[:entry_count]


def _expand_segmented_palette(dataset: Dataset, entry_count: int, bit_depth: int) -> np.ndarray:
    needs_widening = bit_depth == 8 and entry_count > 256
    palette = Dataset()
    palette.file_meta = dataset.file_meta
    palette.add_new(
        "RedPaletteColorLookupTableDescriptor", "US", [entry_count % 2**16, 0, 16 if needs_widening else bit_depth]
    )
    for channel in _CHANNELS:
        keyword = f"Segmented{channel}PaletteColorLookupTableData"
        data = dataset[keyword].value
        if needs_widening:
            data = np.frombuffer(data, np.uint8).astype(_get_word_type(dataset)).tobytes()
        palette.add_new(keyword, "OW", data)
    return apply_color_lut(np.arange(entry_count), palette)


def _get_word_type(dataset: Dataset) -> str:
    return "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
