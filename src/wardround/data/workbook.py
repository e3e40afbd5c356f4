"""Read an XLSX worksheet into rows of text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.xml.constants import SHEET_MAIN_NS

from wardround.data.table import count_used_cells, find_header, format_cell
from wardround.data.values import normalize_text
from wardround.errors import DataError, format_list
from wardround.log import get_logger

logger = get_logger(__name__)

_ROW, _CELL, _FORMULA, _VALUE, _MERGE = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "c", "f", "v", "mergeCell"))


def read_workbook(path: Path, column_keys: set[str]) -> list[list[str]]:
    """Read the first visible sheet that has a header. A cell merged over several rows applies to each of them.

    Args:
        path: The workbook.
        column_keys: The expected column names.

    Returns:
        All rows, including empty ones and those above the header, without trailing empty cells.
    """

    def rank_sheet(sheet: Any) -> tuple[bool, bool]:
        header = find_header(_iter_rows(sheet), column_keys)
        return (header.name_count > 0, header.filled_count > 1) if header else (False, False)

    with path.open("rb") as file:
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        selected = max(sheets, key=rank_sheet)
        if other_titles := [sheet.title for sheet in sheets if sheet is not selected]:
            logger.warning(f"Reading sheet {selected.title!r} of {path}, and not {format_list(other_titles)}.")
        rows, merged_ranges = list(_iter_rows(selected)), _read_merged_ranges(selected, path)
    header = find_header(rows, column_keys)
    for column, first_row, _, last_row in merged_ranges:
        if header and header.row_index + 1 < first_row <= len(rows) and column <= len(rows[first_row - 1]):
            for row in filter(any, rows[first_row:last_row]):
                row.extend([""] * (column - len(row)))
                row[column - 1] = rows[first_row - 1][column - 1]
    return rows


def _iter_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some exporters record a smaller range than they fill
    for cells in sheet.iter_rows():
        row = list(map(_format_workbook_cell, cells))
        yield row[: count_used_cells(row)]


def _format_workbook_cell(cell: Any) -> str:
    if isinstance(cell.value, str):
        return normalize_text(cell.value.replace("_x000D_", "\r"))  # how Excel stores a carriage return
    text = format_cell(cell.value)
    # A format of zeros is how a spreadsheet shows the id 007.
    return text.zfill(len(cell.number_format)) if text.isdigit() and not cell.number_format.strip("0") else text


def _read_merged_ranges(sheet: Any, path: Path) -> list[tuple[int, int, int, int]]:
    """Return (first column, first row, last column, last row) from 1, and reject a formula without a stored value.

    openpyxl's streaming mode reports neither, and its other mode holds every cell as an object.
    """
    ranges = []
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == _MERGE:
                ranges.append(range_boundaries(element.attrib["ref"]))
            elif element.tag == _ROW:
                element.clear()
            elif element.tag == _CELL and element.find(_FORMULA) is not None:
                has_value = element.get("t") == "str" or element.findtext(_VALUE)  # a text result may be empty
                if not has_value:
                    raise DataError(
                        f"{path} has a formula without a stored value in cell {element.get('r')}. "
                        "Open the workbook in a spreadsheet program and save it, so that the value is computed."
                    )
    return ranges
