"""Split a text into steps, and enforce the limits on their size."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from prmbook.config.read_options import ReadOptions
from prmbook.data import cells
from prmbook.data.row_reader import clean_text
from prmbook.errors import PrmbookError

MAX_STEPS = 2_000
MAX_TEXT_CHARACTERS = 100_000  # a problem or one step
MAX_SOLUTION_CHARACTERS = 1_000_000

BLANK_LINES = re.compile(r"\n(?:[ \t]*+\n)++")
STEP_LINE = re.compile(r"^[ \t#*]*+step[ \t]*+(\d{1,4})\b", re.IGNORECASE | re.MULTILINE)
_NUMBERED_LINE = re.compile(r"^(\d{1,4})[.)][ \t]", re.MULTILINE)
_FENCE = re.compile(r"^[ \t]*+(?:```|~~~)[`~]*+(?P<language>[^`\n]*+)$|```[ \t]*+$", re.MULTILINE)
_ENVIRONMENT = r"(?:(?:fl)?align|equation|gather|multline|eqnarray|split|d?cases|array|tabular|\w?matrix)\w*\*?"
_MATH_DELIMITER = re.compile(
    rf"""\\[\\$] | \$[^$\s][^$\n]*+(?<!\s)\$  # a line break, an escaped dollar and inline math delimit no block
    | (?P<dollars>\$\$)
    | (?P<opens>\\\[ | \\begin\{{{_ENVIRONMENT}\}})
    | (?P<closes>\\\] | \\end\{{{_ENVIRONMENT}\}})""",
    re.VERBOSE,
)

Span = tuple[int, int]


def _pair_delimiters(offsets: list[int], breaks: Sequence[int]) -> list[Span]:
    """Pair symmetric delimiters. Of an odd number, drop the one that leaves the fewest `breaks` inside blocks."""
    if len(offsets) % 2:
        counts = [bisect_left(breaks, offset) for offset in offsets]  # of breaks before each delimiter
        unclosed = merged = min_merged = 0
        for index in range(2, len(offsets), 2):
            merged += (counts[index - 1] - counts[index - 2]) - (counts[index] - counts[index - 1])
            if merged <= min_merged:
                unclosed, min_merged = index, merged
        offsets = offsets[:unclosed] + offsets[unclosed + 1 :]
    return list(zip(offsets[::2], offsets[1::2], strict=True))


def _find_code_blocks(text: str, breaks: Sequence[int]) -> list[Span]:
    """Return the spans of code blocks. A fence with a language only opens, so earlier fences pair among themselves."""
    blocks: list[Span] = []
    fences: list[int] = []
    for fence in _FENCE.finditer(text):
        if (fence["language"] or "").strip():
            blocks += _pair_delimiters(fences, breaks)
            fences = []
        fences.append(fence.start())
    return blocks + _pair_delimiters(fences, breaks)


def _drop_offsets_in_spans(offsets: Sequence[int], blocks: Sequence[Span]) -> list[int]:
    """Return the sorted `offsets` that are in none of `blocks`."""
    outside, pending, covered_to = [], sorted(blocks, reverse=True), 0
    for offset in offsets:
        while pending and pending[-1][0] < offset:
            covered_to = max(covered_to, pending.pop()[1])
        if offset >= covered_to:
            outside.append(offset)
    return outside


def _drop_breaks_in_blocks(text: str, breaks: Sequence[int]) -> list[int]:
    """Return the `breaks` that are outside code blocks and display math. An unclosed block is ignored."""
    blocks = _find_code_blocks(text, breaks)
    delimiters = {delimiter.start(): delimiter for delimiter in _MATH_DELIMITER.finditer(text) if delimiter.lastgroup}
    dollars, opened = [], defaultdict(list)
    for offset in _drop_offsets_in_spans(list(delimiters), blocks):
        delimiter = delimiters[offset]
        if delimiter["dollars"]:
            dollars.append(offset)
        elif delimiter["opens"]:
            opened[delimiter[0].replace("[", "]").replace("begin", "end")].append(offset)
        elif opened[delimiter[0]]:
            blocks.append((opened[delimiter[0]].pop(), offset))
    return _drop_offsets_in_spans(breaks, blocks + _pair_delimiters(dollars, breaks))


def _split_outside_blocks(text: str, separator: re.Pattern[str]) -> list[str]:
    ends = {match.start(): match.end() for match in separator.finditer(text)}
    pieces, start = [], 0
    for offset in _drop_breaks_in_blocks(text, list(ends)):
        pieces.append(text[start:offset])
        start = ends[offset]
    return [*pieces, text[start:]]


def _split_numbered_lines(text: str) -> list[str]:
    """Split at `Step 2:` and so on, or at `2.` if `text` starts with `1.`. A preamble joins the first step."""
    pattern = _NUMBERED_LINE if _NUMBERED_LINE.match(text) else STEP_LINE
    numbers = {match.start(): int(match[1]) for match in pattern.finditer(text)}
    starts = _drop_breaks_in_blocks(text, list(numbers)) if numbers else []
    if len(starts) < 2 or [numbers[start] - numbers[starts[0]] for start in starts] != list(range(len(starts))):
        return [text]
    return [text[start:end].strip() for start, end in zip([0, *starts[1:]], [*starts[1:], len(text)], strict=True)]


def split_text(text: str, separator: str | None = None) -> list[str]:
    """Split `text` at `separator`, or else at blank lines, except inside display math and code blocks."""
    text = clean_text(text).strip()
    if separator:
        pieces = _split_outside_blocks(text, re.compile(re.escape(separator)))
        return [piece.strip() for piece in pieces if piece.strip()]
    return _split_outside_blocks(text, BLANK_LINES)


def find_limit_error(steps: Sequence[str]) -> str | None:
    if len(steps) > MAX_STEPS:
        return f"{len(steps):,} steps is over the limit of {MAX_STEPS:,}."
    for index, step in enumerate(steps):
        if len(step) > MAX_TEXT_CHARACTERS:
            return f"step {index} is over the limit of {MAX_TEXT_CHARACTERS:,} characters."
    if sum(map(len, steps)) > MAX_SOLUTION_CHARACTERS:
        return f"the solution is over the limit of {MAX_SOLUTION_CHARACTERS:,} characters."
    return None


def split_steps(steps: object, parse_lists: bool = True, options: ReadOptions | None = None) -> tuple[str, ...]:
    """Return validated steps from a list or a text. A text with no blank line is split at numbered lines."""
    options = options or ReadOptions()
    if isinstance(steps, str):
        if parse_lists and not options.step_separator and cells.is_list_of_texts(steps):
            try:
                steps = cells.parse_cell(steps, options)
            except PrmbookError as error:
                raise PrmbookError(f"'steps' looks like a list, but is not a valid one: {error}.") from None
        else:
            pieces = split_text(steps, options.step_separator)
            steps = _split_numbered_lines(pieces[0]) if len(pieces) == 1 and not options.step_separator else pieces
    if not isinstance(steps, list | tuple) or not steps:
        raise PrmbookError(f"'steps' must be a text or a list of at least one step, not {steps!r:.40}.")
    for index, step in enumerate(steps):
        if not isinstance(step, str) or not step.strip():
            raise PrmbookError(f"step {index} is empty or is not text: {step!r:.40}.")
    if cause := find_limit_error(steps):
        raise PrmbookError(cause)
    return tuple(map(clean_text, steps))
