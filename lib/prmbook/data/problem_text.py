"""Assemble a problem's text, which a file may split into a context, a question and its choices."""

import re
from collections.abc import Iterable
from string import ascii_uppercase
from typing import Any

from prmbook.config.columns import AFTER_PROBLEM, BEFORE_PROBLEM, normalize_column
from prmbook.data import cells
from prmbook.data.image_cells import attach_images
from prmbook.data.row_reader import Record, clean_text
from prmbook.data.steps import MAX_TEXT_CHARACTERS

_CHOICE_LETTER = re.compile(r"\s*\(?[A-Za-z]\s?[).:]")
# \boxed, \frac, \right, \times and \text as JSON decodes them when their backslash is not escaped.
_LOST_BACKSLASH = re.compile(r"\x08[a-z]|\x0c[a-z]|\right|\t(?:imes|ext|heta)")


def note_lost_backslashes(record: Record, texts: Iterable[str]) -> None:
    if any(map(_LOST_BACKSLASH.search, texts)):
        record.count_note(
            "Some rows have a control character where LaTeX such as \\frac or \\times seems meant, as a backslash "
            "was not doubled. They are read as they are"
        )


def _format_choices(record: Record, choices: Any) -> list[str]:
    if isinstance(choices, dict) and choices.keys() == {"label", "text"}:  # as in ARC
        letters, texts = choices["label"], choices["text"]
        if not isinstance(letters, list) or not isinstance(texts, list) or len(letters) != len(texts):
            record.fail("the options' 'label' and 'text' must be lists of the same length.")
        choices = dict(zip(map(str, letters), texts, strict=True))
    if isinstance(choices, dict):
        return [f"{letter}. {choice}" for letter, choice in choices.items() if choice is not None]
    texts = [record.parse_name(choice, "options") for choice in choices]
    if all(map(_CHOICE_LETTER.match, texts)) or len(texts) > len(ascii_uppercase):
        return texts
    return [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False)]


def _format_column(record: Record, value: Any, is_choices: bool) -> str:
    """Return one column's part of the problem as text."""
    if isinstance(value, str) and (cells.is_list_of_texts(value) or value.startswith(("{'", '{"'))):
        value = record.parse_value(value, "options")
    if isinstance(value, list | dict) and is_choices:
        value = "\n".join(_format_choices(record, value))
    elif isinstance(value, list):
        value = "\n".join(record.parse_name(line, "problem") for line in value)
    return "" if value is None or value != value else record.parse_name(value, "problem")


def _read_main_text(record: Record, column: str) -> str:
    value = record.require(column)
    if isinstance(value, tuple):  # several columns, from a `columns` mapping
        return "\n\n".join(filter(None, [_format_column(record, item, is_choices=True) for item in value]))
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        user_turns = [message.get("content") for message in value if message.get("role") == "user"]
        if len(user_turns) == 1 and isinstance(user_turns[0], str):
            return record.call_with_location(clean_text, user_turns[0])
    return record.get_text(column)


def read_problem_text(record: Record, column: str) -> str:
    problem = _read_main_text(record, column)
    for extra in (*BEFORE_PROBLEM, *AFTER_PROBLEM):
        if not record.has(extra) or extra in map(normalize_column, record.options.mapped_sources):
            continue
        piece = _format_column(record, record.get(extra), is_choices=extra in AFTER_PROBLEM)
        if piece not in problem:
            problem = f"{piece}\n\n{problem}" if extra in BEFORE_PROBLEM else f"{problem}\n\n{piece}"
            setting = record.format_mapping(extra, "null")
            record.count_note(f"The column '{extra}' is joined to the problem; {setting} leaves it out")
    if not problem:
        record.fail("the problem is empty.")
    if len(problem) > MAX_TEXT_CHARACTERS:
        record.fail(f"the problem is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    return attach_images(record, problem)
