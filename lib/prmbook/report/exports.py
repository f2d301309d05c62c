"""Export tables as CSV and LaTeX, and code as HTML. Text from data is escaped in all three."""

import re
import unicodedata
from collections.abc import Callable

import pandas as pd
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_MINUS_SIGN = re.compile(r"(?<![\w.])-(?=\d)")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after `\\`, LaTeX would parse these two as its options
    "*": "{*}",
    "→": r"$\to$",
    "−": "$-$",
    "†": r"\dag{}",
}
_SUPPORTED_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u0327"


def _map_text(table: pd.DataFrame, transform: Callable[[str], str]) -> pd.DataFrame:
    def map_cell(value: object) -> object:
        return transform(value) if isinstance(value, str) else value

    return table.map(map_cell).rename(columns=map_cell)


def _format_cell(value: object) -> str:
    if pd.isna(value):
        return "undefined"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3g}" if 1e-9 < abs(value) < 1 else f"{value:z.1f}"
    return str(value)


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    return table.map(_format_cell)


def to_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV. Text that a spreadsheet would evaluate as a formula gets a leading quote."""
    escaped = _map_text(table, lambda text: f"'{text}" if _FORMULA.match(text) else text)
    return escaped.to_csv(index=False, float_format="%.6g", lineterminator="\n")


def _escape_latex_character(character: str) -> str:
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    base, *marks = list(unicodedata.normalize("NFD", character))
    is_latin = ord(character) < 256 and base.isascii() and set(marks) <= set(_SUPPORTED_ACCENTS)
    if is_latin and character.isprintable():
        return character
    return " " if character.isspace() else f"(U+{ord(character):04X})"  # plain pdflatex would fail on it


def _escape_latex(text: str) -> str:
    return "".join(map(_escape_latex_character, _MINUS_SIGN.sub("−", text)))


def to_latex(table: pd.DataFrame, comment: str = "") -> str:
    """Return `table` as a `tabular` that needs only the booktabs package."""
    comments = "".join(f"% {line}\n" for line in comment.splitlines())
    return comments + _map_text(format_table(table), _escape_latex).to_latex(index=False)


def highlight_code(code: str) -> str:
    """Return `code` as HTML with inline colours, so that it needs no style sheet."""
    return highlight(code, PythonLexer(), HtmlFormatter(noclasses=True, style="friendly", prestyles="color: #1d2430"))
