"""The keys of `data` and `pool`: a source, and how its files are read."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, field_validator

from prmbook.config.base import Count, Section
from prmbook.config.columns import DATA_COLUMNS
from prmbook.config.read_options import Backslashes, ScoreScale
from prmbook.errors import suggest_alternative
from prmbook.records import Row


def _check_separator(separator: str) -> str:
    if "\\n" in separator:
        raise ValueError(f"'{separator}' holds a backslash and an n. For a newline, use double quotes: \"\\n\".")
    return separator


Separator = Annotated[str, Field(min_length=1), AfterValidator(_check_separator)]


class FileSettings(Section):
    """The settings for reading a source's files. See `ReadOptions`."""

    allowed_columns: ClassVar[tuple[str, ...]] = ()  # if empty, `columns` accepts any key

    columns: dict[str, str | list[str] | None] = {}
    encoding: str | None = None
    sheet: str | None = None
    backslashes: Backslashes | None = None

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, columns: Row) -> Row:
        for name, source in columns.items():
            if source is not None and cls.allowed_columns and name not in cls.allowed_columns:
                raise ValueError(f"unknown column '{name}'. {suggest_alternative(name, cls.allowed_columns)}")
            if isinstance(source, list) and (name != "problem" or not source):
                raise ValueError(f"'{name}' takes one column's name. Only `problem` can join several.")
        return columns

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError, ValueError:
            raise ValueError(f"unknown encoding '{encoding}'. Use a name such as cp1252, cp1251 or gbk.") from None
        return encoding

    @property
    def read_option_keys(self) -> Row:
        """The arguments of `ReadOptions` that differ from their defaults."""
        return self.model_dump(include=set(RowSettings.model_fields), exclude_defaults=True)


class RowSettings(FileSettings):
    step_separator: Separator | None = None
    labels_from: int = Field(default=0, ge=0, le=1)
    score_scale: ScoreScale = "probabilities"


class DataSettings(RowSettings):
    allowed_columns = DATA_COLUMNS

    source: str = "generated"
    per_subset: Count | None = None
    split: str | None = None
    subsets: list[str] | None = None  # the subsets to use, from easiest to hardest


class PoolSettings(FileSettings):
    source: str
    size: Count = 50_000
    split: str | None = None
