"""The exceptions whose messages are meant for users."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# Command-line terms in messages, and their replacements in a notebook. Each pattern requires the surrounding text, so
# that a path with the same characters is not rewritten.
NOTEBOOK_REPLACEMENTS = {
    r"(?<!\S)`?--set ([\w.+-]+=[^\s`]*[^\s`.,])`?": r'`overrides = ["\1"]`',
    r"^--set(?=[ :])": "`overrides`",
    r"(?<!\S)`?--out`?(?=[.,;](\s|$))": "`out`",
    r"(?<=[Uu]se another )output directory\b": "`out`",
    r"(?<=[Rr]un )the same command\b": "the cell again",
}


class PrmbookError(Exception):
    """Bad input or an unusable set-up. Commands print the message alone, without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback, with options replaced by notebook parameters."""
        message = str(self)
        for pattern, replacement in NOTEBOOK_REPLACEMENTS.items():
            message = re.sub(pattern, replacement, message)
        return [" ".join(message.splitlines())]


class RowError(PrmbookError):
    """An error in one row. The rest of the file can still be read."""


class IncompleteRunError(PrmbookError):
    """An arm has not scored all of its solutions."""


class RequestRejectedError(PrmbookError):
    """The server rejected the request, so retrying it unchanged would fail."""


class ContextLengthError(RequestRejectedError):
    """The prompt does not fit the server's context."""


def suggest_alternative(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known` to `word`, or lists them all if none is close."""
    choices = list(known)
    matches = get_close_matches(word, choices, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(choices)}."
