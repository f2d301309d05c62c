"""The base class of all configuration sections, and the value types that they share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.records import Row

# A name must be a valid directory name on every operating system.
Name = Annotated[str, Field(pattern=r"^\w([\w .+-]{0,62}\w)?$")]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0)]
Resamples = Annotated[int, Field(ge=100, le=100_000)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def suggest_key(cls, key: str) -> str:
        return suggest_alternative(key, cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {cls.suggest_key(key)}")
        return {} if values is None else values


def _format_error(error: Any) -> str:
    location = ".".join(str(part) for part in error["loc"] if part not in ("[key]", "number", "tuned"))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "literal_error":
        choices = re.findall(r"'(.*?)'", error["ctx"]["expected"])
        message = f"'{error['input']!s:.40}' is not allowed. {suggest_alternative(str(error['input']), choices)}"
    elif error["type"] == "string_pattern_mismatch" and not location.endswith("device"):
        message = "a name has up to 64 letters, digits, spaces and . + - _, and starts and ends with a letter or digit."
    return f"{location}: {message}" if location else message


def validate_section[SectionT: Section](section: type[SectionT], settings: Row, origin: object) -> SectionT:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise PrmbookError(f"{origin}: " + " ".join(map(_format_error, error.errors()[:5]))) from None
