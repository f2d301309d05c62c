"""Read a file's rows in any supported format: JSON, JSON Lines, CSV (each also gzipped), Excel, Parquet and Arrow."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any

lazy import pyarrow.ipc
lazy import pyarrow.parquet
lazy from pyarrow import ArrowException

from prmbook.config.columns import is_table_header
from prmbook.config.constants import DATA_SUFFIXES, TEXT_FORMATS
from prmbook.config.read_options import ReadOptions
from prmbook.data import workbooks
from prmbook.errors import PrmbookError, RowError

FORMAT_NAMES = f"{', '.join(TEXT_FORMATS)}, each also .gz; .xlsx, .parquet or .arrow"
MAX_FILE_BYTES = 4 * 2**30
MAX_DOCUMENT_CHARACTERS = 2**28  # a .json file is parsed whole
MAX_ROW_CHARACTERS = 2**24

Rows = Iterator[tuple[str, Any]]  # (location such as "line 3", row)


class Cells(list[tuple[str, Any]]):
    """A table row as (column, cell) pairs. It is not a dict, because a header can repeat a name."""


def _read_lines(path: Path, file: IO[str]) -> Iterator[str]:
    total = 0
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise PrmbookError(f"{path}, line {line_number}: over the limit of {MAX_ROW_CHARACTERS:,} characters.")
        total += len(line)
        if total > MAX_FILE_BYTES:
            raise PrmbookError(f"{path}: over the limit of {MAX_FILE_BYTES:,} bytes per file when decompressed.")
        yield line


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise RowError(f"the key '{key}' is given twice, with different values.")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)
_NOT_SPACE = re.compile(r"\S")


def _parse_json(path: Path, text: str, first_line: int) -> Rows:
    """Yield each JSON value in `text`, because tools also write JSON Lines to `.json` files."""
    end, line = 0, first_line
    while start := _NOT_SPACE.search(text, end):
        line += text.count("\n", end, start.start())
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            context = text[error.pos : error.pos + 20].strip()
            cause = f"not valid JSON: {error.msg}, near {context!r}."
            if text.strip() in ("[", "{"):
                cause = "not valid JSON Lines, which has one row per line. If it is one document, name the file .json."
            line_in_text = text.count("\n", 0, min(error.pos, len(text.rstrip())))
            yield f"line {first_line + line_in_text}", RowError(cause)
            return
        except RowError as error:
            yield f"line {line}", error
            return
        except RecursionError, ValueError:
            raise PrmbookError(f"{path}, line {line}: nested too deeply, or a number is too long.") from None
        if isinstance(value, list):
            yield from ((f"row {row_number}", row) for row_number, row in enumerate(value, start=1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start.start(), end)


def _read_json_document(path: Path, file: IO[str]) -> Rows:
    text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise PrmbookError(f"{path}: over {MAX_DOCUMENT_CHARACTERS:,} characters. Use JSON Lines (.jsonl).")
    for location, row in _parse_json(path, text, 1):
        if isinstance(row, RowError):  # the parser cannot resume after it
            raise PrmbookError(f"{path}, {location}: {row}")
        yield location, row


def _is_blank(cells: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)


def _find_header_index(path: Path, first_rows: Sequence[Sequence[Any]], options: ReadOptions) -> int:
    """Return the index of the first row with known column names, or else of the first non-blank row."""
    non_blank = [index for index, cells in enumerate(first_rows) if not _is_blank(cells)]
    for index in non_blank:
        if is_table_header(first_rows[index], options):
            if index != non_blank[0]:
                options.add_note(f"{path.name}: the header is row {index + 1}, and what is above it is not read.")
            return index
    return non_blank[0] if non_blank else 0


def _read_table(path: Path, rows: Iterable[Sequence[Any]], header_number: int) -> Rows:
    """Yield the data rows of `rows`, which start at the header."""
    header: list[str] = []
    for row_number, cells in enumerate(rows, start=header_number):
        if _is_blank(cells):
            continue
        if not header:
            header = [str(cell) for cell in cells]
            continue
        first_cell = str(cells[0]).strip()
        is_short = len(cells) < len(header) and path.suffix.lower() != ".xlsx"  # .xlsx omits empty cells
        if first_cell.lower().rstrip(":") in ("total", "totals", "grand total"):
            yield f"row {row_number}", RowError(f"'{first_cell}' starts a row of totals. Delete that row.")
        elif not _is_blank(cells[len(header) :]) or (is_short and not _is_blank(header[len(cells) :])):
            cause = f"{len(cells)} cells, but the header ({', '.join(header):.80}) has {len(header)}"
            yield f"row {row_number}", RowError(f"{cause}. The row starts with {first_cell!r:.30}.")
        else:
            pairs = zip_longest(header, cells, fillvalue="")
            yield f"row {row_number}", Cells(pair for pair in pairs if pair[0].strip())


def _detect_delimiter(line: str) -> str:
    return max(",;\t", key=line.count)


def _read_csv(path: Path, lines: Iterator[str], options: ReadOptions) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first_lines, first_rows = list(islice(lines, workbooks.MAX_HEADER_ROW)), []
    if not first_lines:
        return
    for line in first_lines:
        is_separator_hint = re.fullmatch(r"sep=.\s*", line)
        cells = next(csv.reader([line], delimiter=_detect_delimiter(line), skipinitialspace=True))
        first_rows.append([] if is_separator_hint else cells)
    start = _find_header_index(path, first_rows, options)
    delimiter = _detect_delimiter(first_lines[start])
    reader = csv.reader(chain(first_lines[start:], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        yield from _read_table(path, reader, start + 1)
    except csv.Error as error:
        raise PrmbookError(f"{path}, line {start + reader.line_num}: not valid CSV: {error}.") from None


def _read_excel(path: Path, options: ReadOptions) -> Rows:
    rows = workbooks.read_sheet_rows(path, options)
    first_rows = list(islice(rows, workbooks.MAX_HEADER_ROW))
    start = _find_header_index(path, first_rows, options)
    yield from _read_table(path, chain(first_rows[start:], rows), start + 1)


def _read_batches(path: Path) -> Iterator[Any]:
    if path.suffix.lower() == ".parquet":
        yield from pyarrow.parquet.ParquetFile(path).iter_batches(1024)
    else:  # the stream format, which `save_to_disk` writes
        with pyarrow.memory_map(str(path)) as file:
            yield from pyarrow.ipc.open_stream(file)


def _read_columnar(path: Path) -> Rows:
    try:
        rows = chain.from_iterable(batch.to_pylist() for batch in _read_batches(path))
        yield from ((f"row {row_number}", row) for row_number, row in enumerate(rows, start=1))
    except ArrowException as error:
        raise PrmbookError(f"{path}: not a readable {path.suffix[1:].title()} file: {error}") from None


def _read_text_file(path: Path, options: ReadOptions) -> Rows:
    name = path.name.lower()
    opener: Any = gzip.open if name.endswith(".gz") else open
    with opener(path, "rb") as file:
        # The first bytes identify UTF-16 and UTF-32. They do not identify a code page, which is never guessed.
        encoding: str = json.detect_encoding(file.read(4))
    if encoding == "utf-8":
        encoding = options.encoding or encoding
    with opener(path, "rt", encoding=encoding) as file:
        if name.removesuffix(".gz").endswith((".csv", ".tsv")):
            yield from _read_csv(path, _read_lines(path, file), options)
        elif name.removesuffix(".gz").endswith(".json"):
            yield from _read_json_document(path, file)
        else:
            for line_number, line in enumerate(_read_lines(path, file), start=1):
                yield from _parse_json(path, line, line_number)


def read_rows(path: Path, options: ReadOptions) -> Rows:
    """Yield (location, row) for `path`. An unparsable row is yielded as a RowError if reading can continue."""
    name = path.name.lower()
    if not name.endswith(DATA_SUFFIXES):
        raise PrmbookError(f"{path}: unknown format. Save it as one of {FORMAT_NAMES}.")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PrmbookError(f"{path}: over the limit of {MAX_FILE_BYTES:,} bytes. Split it into smaller files.")
        if name.endswith((".parquet", ".arrow")):
            yield from _read_columnar(path)
        elif name.endswith(".xlsx"):
            yield from _read_excel(path, options)
        else:
            yield from _read_text_file(path, options)
    except UnicodeError as error:
        context = ""
        if isinstance(error, UnicodeDecodeError):
            context = f", near {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
        raise PrmbookError(
            f"{path} is not {options.encoding or 'UTF-8'} text{context}. Save it as UTF-8, or set its encoding: "
            f"{options.format_setting('encoding', 'cp1252')} reads Excel's CSV from Western European Windows."
        ) from None
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise PrmbookError(f"{path} cannot be read: {error}") from None
