"""Read the rows of an Excel workbook's table, with cell values as a CSV file would store them."""

import datetime
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

lazy import openpyxl
lazy from openpyxl.utils.escape import unescape

from prmbook.config.columns import is_table_header
from prmbook.config.read_options import ReadOptions
from prmbook.errors import PrmbookError, suggest_alternative

MAX_HEADER_ROW = 50  # rows from the top
MAX_UNPACKED_BYTES = 2**28
MAX_CELL_LENGTH = 32_767  # Excel silently truncates longer text
DATES = (datetime.date, datetime.time, datetime.timedelta)


def _read_rows(path: Path, sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some writers store wrong dimensions, which would truncate the table
    for row in sheet.iter_rows():
        cells = []
        for cell in row:
            value = "" if cell.value is None else cell.value
            if cell.data_type == "e":
                raise PrmbookError(f"{path}, cell {cell.coordinate}: it holds the error {value}.")
            if isinstance(value, str) and len(value) == MAX_CELL_LENGTH:
                raise PrmbookError(f"{path}, cell {cell.coordinate}: truncated at {MAX_CELL_LENGTH:,} characters.")
            # Dates keep their type, so that an answer of 3/4 that Excel converted to a date can be rejected.
            cells.append(value if isinstance(value, DATES) else unescape(str(value)))
        yield cells


def _select_sheet(path: Path, workbook: Any, options: ReadOptions) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if options.sheet is not None:
        if options.sheet not in sheets:
            raise PrmbookError(f"{path} has no sheet '{options.sheet}'. {suggest_alternative(options.sheet, sheets)}")
        return sheets[options.sheet]
    tables = []
    for name, sheet in sheets.items():
        sheet.reset_dimensions()
        if any(is_table_header(row, options) for row in islice(sheet.values, MAX_HEADER_ROW)):
            tables.append(name)
    if len(tables) > 1:
        example = options.format_setting("sheet", tables[0])
        raise PrmbookError(f"{path} has a table on each of {', '.join(tables)}. Choose one, as in {example}.")
    name = (tables or list(sheets))[0]
    if len(sheets) > 1:
        options.add_note(f"{path.name}: only the sheet '{name}' is read.")
    return sheets[name]


def read_sheet_rows(path: Path, options: ReadOptions) -> Iterator[list[Any]]:
    """Yield the rows of the selected sheet. A formula yields its saved value."""
    try:
        with ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise PrmbookError(f"{path}: over the limit of {MAX_UNPACKED_BYTES:,} decompressed bytes. Use CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            yield from _read_rows(path, _select_sheet(path, workbook, options))
    except (BadZipFile, LookupError, ValueError, TypeError, SyntaxError) as error:
        raise PrmbookError(f"{path}: not a readable Excel workbook ({error}).") from None
