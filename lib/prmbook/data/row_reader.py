"""Read a user's table as records: rows with canonical column names, whose values are validated on access."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from prmbook.config.columns import normalize_column
from prmbook.config.read_options import ReadOptions
from prmbook.data import cells
from prmbook.data.formats import Cells, read_rows
from prmbook.data.workbooks import DATES
from prmbook.errors import PrmbookError, RowError

ABSENT = object()
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"[-+]?(\d{1,20}(\.\d{0,30}|,\d\d?)?|\.\d{1,30})(e[-+]?\d{1,3})?|-inf(inity)?", re.IGNORECASE)
_SPREADSHEET_ERRORS = ("#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#ERROR!")


def parse_number(value: Any) -> float | None:
    """Return `value` as a float, or None for anything else, including NaN, booleans and the ambiguous `1,000`."""
    if isinstance(value, float):
        return None if math.isnan(value) else value
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def clean_text(text: str) -> str:
    text.encode()  # a lone surrogate raises here, not in the tokenizer
    return text.replace("\r\n", "\n")


@dataclass
class Record:
    """A row with lowercase column names, and its location in its file."""

    path: Path
    location: str  # such as "line 3"
    values: dict[str, Any]
    part: str  # the file's name within its source, as in DataFile.part
    options: ReadOptions

    def fail(self, cause: str) -> NoReturn:
        raise RowError(f"{self.path}, {self.location}: {cause}")

    def count_note(self, note: str) -> None:
        self.options.count_note(note, f"{self.path.name}, {self.location}")

    def format_mapping(self, column: str, source: str) -> str:
        """Return the `columns` setting that maps `source` to `column`, for a message."""
        return self.options.format_setting("columns", f"{{{column}: {source}}}")

    def has(self, *columns: str) -> bool:
        return all(column in self.values for column in columns)

    def find_column(self, columns: Sequence[str]) -> str | None:
        """Return the one of `columns` that the user mapped, or else the first that is present."""
        present = [column for column in columns if column in self.values]
        mapped = [column for column in present if column in self.options.columns]
        return next(iter(mapped or present), None)

    def get(self, column: str) -> Any:
        """Return the value in `column`, or None if the column is absent or the cell is empty."""
        value = self.values.get(column)
        return None if value != value or (isinstance(value, str) and not value.strip()) else value

    def require(self, column: str) -> Any:
        if not self.has(column):
            mapping = self.format_mapping(column, "NAME")
            self.fail(f"there is no column '{column}'. The columns are: {self.column_list}. Name it with {mapping}.")
        value = self.get(column)
        if value is None:
            self.fail(f"'{column}' is empty.")
        if isinstance(value, DATES):
            self.fail(f"'{column}' holds the date {value}. If a spreadsheet converted it, format the column as text.")
        if isinstance(value, str) and value in _SPREADSHEET_ERRORS:
            self.fail(f"'{column}' holds the spreadsheet error {value}.")
        return value

    @property
    def column_list(self) -> str:
        return f"{', '.join(self.values):.400}"

    def get_text(self, column: str) -> str:
        value = self.require(column)
        if not isinstance(value, str):
            self.fail(f"'{column}' must be text, not {value!r:.40}.")
        return self.call_with_location(clean_text, value)

    def get_name(self, column: str) -> str:
        """Return an id or a group name as text, even if the file stores it as a number."""
        if isinstance(self.get(column), DATES):
            return str(self.values[column])
        return self.parse_name(self.require(column), column)

    def parse_name(self, value: Any, column: str) -> str:
        if isinstance(value, list | dict):
            self.fail(f"'{column}' must be a name or a number, not {value!r:.40}.")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return self.call_with_location(clean_text, str(value)).strip()

    def get_integer(self, column: str) -> int:
        value = self.require(column)
        number = parse_number(value)
        if number is None or not number.is_integer() or abs(number) >= 1e9:
            self.fail(f"'{column}' must be an integer, not {value!r:.40}.")
        return int(number)

    def parse_flag(self, value: Any, column: str, hint: str = "") -> bool:
        flag = _BOOLEANS.get(str(value).strip().lower())
        if flag is not None:
            return flag
        if parse_number(value) not in (0, 1):
            self.fail(f"'{column}' must be true or false, not {value!r:.40}.{hint}")
        return parse_number(value) == 1

    def parse_value(self, value: Any, column: str) -> Any:
        """Parse `value` as a list or mapping if it is text, and otherwise return it unchanged."""
        if not isinstance(value, str):
            return value
        try:
            return cells.parse_cell(value, self.options)
        except PrmbookError as error:
            self.fail(f"'{column}' cannot be read as a list: {error}.")

    def get_nested(self, column: str) -> Any:
        return self.parse_value(self.require(column), column)

    def get_list(self, column: str) -> list[Any]:
        value = self.get_nested(column)
        if not isinstance(value, list):
            self.fail(f"'{column}' must be a list, not {value!r:.40}.")
        return value

    def call_with_location(self, parse: Callable[..., Any], *arguments: Any) -> Any:
        """Return `parse(*arguments)`, adding this row's location to any error."""
        try:
            return parse(*arguments)
        except (PrmbookError, ValueError) as error:
            self.fail(str(error))

    def find_value(self, source: str) -> Any:
        """Return a column's value or a nested one, such as `doc.problem` or `answers.0`, or else ABSENT."""
        if self.has(normalize_column(source)):
            return self.values[normalize_column(source)]
        column, *keys = map(normalize_column, source.split("."))
        value = self.values.get(column, ABSENT)
        for key in keys:
            if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
                value = self.parse_value(value, column)
            if isinstance(value, list):
                value = dict(enumerate(value))
            if not isinstance(value, dict):
                return ABSENT
            value = {normalize_column(str(name)): inner for name, inner in value.items()}.get(key, ABSENT)
        return value


def _map_columns(record: Record, if_present: bool) -> None:
    mapped = {}
    for column in record.options.columns:
        sources = record.options.get_mapped_columns(column)
        values = [record.find_value(source) for source in sources]
        if ABSENT in values and not if_present:
            record.fail(f"there is no column '{sources[values.index(ABSENT)]}'. The columns are: {record.column_list}.")
        if values and ABSENT not in values:
            mapped[column] = values[0] if len(values) == 1 else tuple(values)  # no file format yields a tuple
    for column, source_column in record.options.columns.items():
        if source_column is None:
            record.values.pop(normalize_column(column), None)
    record.values |= mapped


def _fill_record(record: Record, row: Any) -> None:
    if isinstance(row, RowError):
        record.fail(str(row))
    if not isinstance(row, Cells | dict):
        record.fail(f"a row must be an object with named columns, not {row!r:.40}.")
    for column, value in row if isinstance(row, Cells) else row.items():
        if record.values.setdefault(normalize_column(column), value) is not value:
            record.fail(f"two columns are named '{normalize_column(column)}'.")


def read_records(
    path: Path,
    options: ReadOptions,
    part: str = "",
    on_row_error: Callable[[RowError], None] | None = None,
    map_if_present: bool = False,
) -> Iterator[Record]:
    """Yield the rows of `path`. With `map_if_present`, a mapped column may be absent, as in files of mixed kinds."""
    is_empty = True
    for location, row in read_rows(path, options):
        is_empty = False
        record = Record(path, location, {}, part, options)
        try:
            _fill_record(record, row)
            _map_columns(record, map_if_present)
        except RowError as error:
            if not on_row_error:
                raise
            on_row_error(error)
            continue
        yield record
    if is_empty:
        raise PrmbookError(f"{path} has no rows.")
