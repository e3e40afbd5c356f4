"""Read CSV, TSV, XLSX and Parquet tables as text, and write CSV files."""

import codecs
import csv
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wardround.data.options import DataSource
from wardround.data.table import (
    MAX_SCANNED_ROWS,
    Table,
    build_column_keys,
    count_names,
    count_used_cells,
    find_header,
    format_cell,
)
from wardround.data.values import format_row_numbers, normalize_text
from wardround.errors import DataError, WardroundError
from wardround.log import get_logger
from wardround.storage import PathLike, write_atomically

if TYPE_CHECKING:
    import pandas as pd

logger = get_logger(__name__)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES)
MAX_TABLE_BYTES = 2 * 2**30
DELIMITERS = ",\t;|"
NO_DELIMITER = "\0"  # for a table of one column; a file that contains it is rejected
MAX_CHAOS = 0.3  # charset-normalizer's score; Cyrillic or Greek text decoded as Windows-1252 exceeds it

_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_INVALID_BYTE = re.compile("[\0\udc80-\udcff]")  # `surrogateescape` decodes an invalid byte to a surrogate
_DECODED_NON_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")
# Bytes that Windows-1252 leaves undefined, and characters whose bytes are common letters in other code pages.
_NOT_WINDOWS_1252 = re.compile("[\0\udc80-\udcffðÐþÞýÝÿŸ¹¥¯¸÷]")
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def read_table(data: DataSource, column_names: Iterable[str] = ()) -> "pd.DataFrame":
    """Return the result of `read_cells` as a DataFrame indexed by row number."""
    return read_cells(data, column_names).to_frame()


def read_cells(data: DataSource, column_names: Iterable[str] = ()) -> Table:
    """Read a table as text. Each row is read from the header and that row alone, or the table is rejected.

    Args:
        data: A CSV, TSV, XLSX or Parquet file, or a DataFrame.
        column_names: Names that identify the header row, in addition to the default column names.

    Returns:
        Cells without surrounding whitespace; "" where empty. Parquet and DataFrame rows are numbered from 1.
    """
    if not isinstance(data, str | os.PathLike):
        return _convert_frame(data)
    path = Path(data).expanduser()
    if not path.is_file():
        raise DataError(f"There is no table at {path}. Give the path of a CSV, TSV, XLSX or Parquet file.")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".zip", ".gz", ".npz"):
        raise DataError(f"{path} is a {suffix} file, not a table that can be read. Save it as XLSX or CSV.")
    try:
        if (size := _get_uncompressed_size(path)) > MAX_TABLE_BYTES:
            raise DataError(
                f"{path} is {size / 2**30:.1f} GiB uncompressed; the limit for a table is "
                f"{MAX_TABLE_BYTES // 2**30} GiB. Export only the columns that are needed."
            )
        if suffix in PARQUET_SUFFIXES:
            import pandas as pd

            return _convert_frame(pd.read_parquet(path, dtype_backend="numpy_nullable"))
        column_keys = build_column_keys(column_names)
        if suffix in WORKBOOK_SUFFIXES:
            from wardround.data.workbook import read_workbook

            return _convert_grid(read_workbook(path, column_keys), column_keys, path)
        return _convert_grid(read_delimited(path, column_keys), column_keys, path)
    except WardroundError:
        raise
    except Exception as error:  # zip, XML and Arrow readers share no error type
        raise DataError(f"{path} cannot be read ({error}). Export the table again.") from None


def _get_uncompressed_size(path: Path) -> int:
    """Return the size in bytes, from the file's metadata alone."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return get_unzipped_size(path)
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        return path.stat().st_size
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    stored_bytes = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return max(stored_bytes, 8 * metadata.num_rows * metadata.num_columns)  # repeated values are stored once


def get_unzipped_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist())


def _convert_frame(frame: "pd.DataFrame") -> Table:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"Data must be a path or a DataFrame, not {type(frame).__name__}. Put it in a DataFrame.")
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    cells = np.full(frame.shape, "", dtype=object)
    for column_index, (_, column) in enumerate(frame.items()):
        is_filled = column.notna().to_numpy()
        cells[is_filled, column_index] = list(map(format_cell, column.array[is_filled]))
    names = ["" if pd.isna(name) is True else format_cell(name) for name in frame.columns]
    return Table(names, np.arange(1, len(frame) + 1), cells)


def _locate_header(grid: list[list[str]], column_keys: set[str], path: Path) -> int:
    """Return the header's row index. The rows above it are a title."""
    header = find_header(grid, column_keys)
    if header is None:
        raise DataError(f"{path} is empty. Give a table with a header and one row per record.")
    for index, row in enumerate(grid[:MAX_SCANNED_ROWS]):
        if count_names(row, column_keys) > header.name_count:
            raise DataError(
                f"{path} has two possible headers: row {header.row_index + 1} and row {index + 1}. "
                "Delete the rows above the header."
            )
    return header.row_index


def _convert_grid(grid: list[list[str]], column_keys: set[str], path: Path) -> Table:
    header_index = _locate_header(grid, column_keys, path)
    width = count_used_cells(grid[header_index])
    header = grid[header_index][:width]
    rows = {
        number: row + [""] * (width - len(row))
        for number, row in enumerate(grid[header_index + 1 :], header_index + 2)
        # In a table of one column, "" distinguishes an empty value from an empty line.
        if (any(row) or len(row) == width == 1) and row[:width] != header
    }
    if overlong_rows := [number for number, row in rows.items() if any(row[width:])]:
        raise DataError(
            f"{path} has more cells than its header (row {header_index + 1}) has names, in "
            f"{format_row_numbers(overlong_rows)}. Name every column, and put text that contains the delimiter in "
            "double quotes."
        )
    short_rows = [number for number in rows if len(grid[number - 1]) < width]
    if short_rows and path.suffix.lower() not in WORKBOOK_SUFFIXES:
        logger.warning(
            f"{path} has fewer cells than its header in {format_row_numbers(short_rows, 5)}. "
            "The missing cells are read as empty."
        )
    cells = np.array([row[:width] for row in rows.values()], dtype=object).reshape(len(rows), width)
    return Table(header, np.array(list(rows), dtype=int), cells, header_row=header_index + 1)


def read_delimited(path: Path, column_keys: set[str]) -> list[list[str]]:
    """Read a delimited text file in UTF-8, in Windows-1252, or in UTF-16 with a byte order mark.

    Args:
        path: The file.
        column_keys: The expected column names. The row that contains one selects the delimiter.

    Returns:
        All rows, including empty ones and those above the header.
    """
    content = path.read_bytes()
    rows: list[list[str]] = []
    with _set_field_size_limit(len(content) + 1):  # an overlong note is an error in its row, not in the file
        text = _decode_text(content, column_keys, path)
        delimiter = _select_delimiter(text, column_keys, path)
        try:
            for row in _parse_rows(text, delimiter, strict=True):
                rows.append([normalize_text(unescape_formula(cell)) for cell in row])
        except csv.Error as error:
            raise DataError(
                f"{path} cannot be read from row {len(rows) + 1} ({error}). Look there for a quotation mark that is "
                "not closed or not doubled."
            ) from None
        _check_multiline_cells(rows, text, delimiter, path)
    return rows


@contextmanager
def _set_field_size_limit(character_count: int) -> Iterator[None]:
    previous_limit = csv.field_size_limit(min(character_count, 2**31 - 1))
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _parse_rows(text: str, delimiter: str, *, strict: bool = False, strip: bool = True) -> Iterator[list[str]]:
    lines = (line[0] for line in _LINE.finditer(text))  # StringIO would copy the text, at four bytes a character
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=strip, strict=strict)


def _select_delimiter(text: str, column_keys: set[str], path: Path) -> str:
    """Return the delimiter that gives the earliest header, then the most expected names, then the most cells."""
    headers = {key: match for key in DELIMITERS if (match := find_header(_parse_rows(text, key), column_keys))}
    if not headers:
        return DELIMITERS[0]

    def rank_delimiter(delimiter: str) -> tuple[bool, bool, int, int, int]:
        row_index, name_count, filled_count = headers[delimiter]
        return not name_count, not name_count and filled_count < 2, row_index, -name_count, -filled_count

    best = min(headers, key=rank_delimiter)
    header_index = headers[best].row_index
    if any(len(next(islice(_parse_rows(text, key), header_index, None), [])) > 1 for key in headers):
        return best
    # The header has one cell. It may be a title, such as "Notes", above the real header.
    for delimiter in DELIMITERS:
        for number, row in enumerate(islice(_parse_rows(text, delimiter), MAX_SCANNED_ROWS), 1):
            if count_names(row, column_keys) > 1:
                raise DataError(
                    f"{path} has two possible headers: row {header_index + 1} and row {number}. "
                    "Delete the rows above the header."
                )
    return NO_DELIMITER


def _decode_text(content: bytes, column_keys: set[str], path: Path) -> str:
    """Decode a file as UTF-16 if it has that byte order mark, else as UTF-8 if it is valid, else as Windows-1252.

    A file with both a multibyte UTF-8 character and an invalid byte is rejected. So in every accepted file, a row that
    is valid UTF-8 is decoded as UTF-8 and any other row as Windows-1252, whatever the other rows contain.
    """

    def get_row_number(match: re.Match[str]) -> int:
        delimiter = _select_delimiter(match.string, column_keys, path)
        return sum(1 for _ in _parse_rows(match.string[: match.end()], delimiter))

    def describe_byte(match: re.Match[str]) -> str:
        return f"row {get_row_number(match)} has the byte 0x{match[0].encode('cp1252', 'surrogateescape')[0]:02X}"

    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf_16 else "utf-8", "surrogateescape")
    if not (invalid := _INVALID_BYTE.search(text)):
        return text.removeprefix("\ufeff")
    remedy = 'Correct that row or, if the whole file has another encoding, save it as "CSV UTF-8" or as XLSX.'
    if invalid[0] != "\0" and not is_utf_16:
        if utf_8_character := _DECODED_NON_ASCII.search(text):
            raise DataError(
                f"{path} mixes encodings: row {get_row_number(utf_8_character)} has UTF-8 text, but "
                f"{describe_byte(invalid)}, which is not UTF-8. {remedy}"
            )
        import charset_normalizer

        text = content.decode("cp1252", "surrogateescape")
        if invalid_match := _NOT_WINDOWS_1252.search(text):
            invalid = invalid_match
        else:
            decoded = charset_normalizer.from_bytes(content, cp_isolation=["cp1252"], threshold=math.inf).best()
            if decoded is not None and decoded.chaos <= MAX_CHAOS:
                characters = " ".join(sorted(set(_DECODED_NON_ASCII.findall(text)))[:20])
                logger.warning(
                    f"{path} is read as Windows-1252, with the characters {characters}. "
                    'If those are wrong, save it as "CSV UTF-8".'
                )
                return text
    raise DataError(f"{path} is not UTF-8 or Windows-1252 text: {describe_byte(invalid)}. {remedy}")


def _check_multiline_cells(rows: list[list[str]], text: str, delimiter: str, path: Path) -> None:
    """Reject a cell that contains whole records, as two stray quotation marks in different rows produce.

    Its lines count as records if each has one field per column, and a field in another column repeats a value of that
    column, as labels do. A space after a delimiter marks prose, unless the file pads its own delimiters.
    """

    @cache
    def has_padded_delimiters() -> bool:
        raw_rows = _parse_rows(text, delimiter, strip=False)
        return any(any(row[1:]) and all(cell.startswith(" ") for cell in row[1:] if cell) for row in raw_rows)

    values: set[tuple[int, str]] = set()
    for number, row in enumerate(rows, 1):
        for index in (index for index, cell in enumerate(row) if "\n" in cell and len(row) > 1):
            lines = delimiter.join(row).split("\n")
            records = [[field.strip() for field in line.split(delimiter)] for line in lines if line]
            if any(len(fields) != len(row) for fields in records):
                continue
            if any(f"{delimiter} " in line for line in lines) and not has_padded_delimiters():
                continue
            values = values or {item for other in rows for item in enumerate(other) if item[1]}
            if any(item in values for fields in records[1:] for item in enumerate(fields) if item[0] != index):
                raise DataError(
                    f"{path} has a quoted cell in row {number} that contains other rows. Remove the unmatched "
                    "quotation mark at its start or, if the cell is correct, save the table as XLSX."
                )


def write_table(frame: "pd.DataFrame", path: PathLike) -> None:
    """Write a UTF-8 CSV atomically, without the index. Text that a spreadsheet would evaluate gets a leading `'`."""
    import pandas as pd

    escaped = frame.copy()
    for column_index, (_, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            escaped.isetitem(column_index, pd.array([_escape_formula(value) for value in column], dtype=object))
    with write_atomically(Path(path)) as temporary_path:
        # With both characters in the line ending, a cell that holds either of them is quoted.
        escaped.rename(columns=_escape_formula).to_csv(
            temporary_path, index=False, encoding="utf-8", lineterminator="\r\n"
        )


def unescape_formula(cell: str) -> str:
    """Remove the leading `'` that `write_table` adds."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escape_formula(value: object) -> object:
    text = str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else value
