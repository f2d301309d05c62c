"""Extract the final answer from a solution, without access to the gold answer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from prmbook.data.answers.statements import find_stated_value
from prmbook.data.answers.units import find_leading_unit

MAX_ANSWER_CHARACTERS = 1000
MAX_MARKERS = 64  # only the last markers are read, which bounds the time on a repetitive text

_THINK_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning)>", re.IGNORECASE)
_THINK_TAG_ALIASES = {"[THINK]": "<think>", "[/THINK]": "</think>"}
_THINK_TAG_ALIASES |= {"<|begin_of_thought|>": "<think>", "<|end_of_thought|>": "</think>"}
_ANSWER_TAG = re.compile(r"<(/?)(?:final_)?answer>", re.IGNORECASE)
_BOX_OPENING = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s{0,9}\{| (?=[-\d]))")
_BRACE = re.compile(r"\\.|[{}]")  # an escaped character, or a brace
_PLACEHOLDER = re.compile(
    r"(?:\\text|\\[lc]?dots|\\quad|\\phantom|your|final|answer|here|\\[,; ]|[\s{}<>\[\].?_~])*+", re.I
)
_CONJUNCTION = re.compile(r"\b(?:and|or)\b|[,;]")
_INFERENCE_OR_CORRECTION = re.compile(
    r"\b(?:so|thus|therefore|hence|then|rather|wait|no|not|actually|instead|but|sorry|mean|correction|final|finally|"
    r"answer|which|gives|giving|get|total|sum|product|simply|equivalently)\b",
    re.IGNORECASE,
)
_ANSWER_WORD = re.compile(r"nswer|NSWER")  # "answer" without its first letter: much faster than re.IGNORECASE
_UNASSERTED_PREFIX = re.compile(
    r"\b(?:(?:if|whether|suppose|assume|assuming|unless|perhaps|maybe)(?: \w+){0,3}|"
    r"wrong|incorrect|earlier|previous|initial|tempting|(?:check|verify|confirm)(?:ing)? \w+) $",
    re.IGNORECASE,
)
_CLOSING_PHRASE = re.compile(r"\b(?:result is|correct (?:option|choice) is:?)( \S+(?: \S+)?)$", re.IGNORECASE)
_NUMBER_LINE = re.compile(r"\s*(?:\w ?= ?)?-?[\d./]+\s*")  # "3" or "x = 3"
_CORRECTION = re.compile(r"\b(?:Actually|Wait|No|Sorry|Oops)\b[\w, ]{0,12}?\bit(?: is|'s| should be)(?= \W{0,3}\d)")
_FURTHER_DERIVATION = re.compile(r"\.\s.*(?:=|\b(?:[Ss]o|Then|Thus|Therefore|total)\b.{0,80}\d)", re.DOTALL)


class Marker(NamedTuple):
    """A use of the word "answer", as patterns for the text before it on its line and the text after it."""

    before: re.Pattern[str]
    after: re.Pattern[str]
    is_label: bool


def _compile_marker(before: str, after: str, is_label: bool) -> Marker:
    return Marker(re.compile(before, re.IGNORECASE), re.compile(after, re.IGNORECASE), is_label)


MARKERS = {
    "label": _compile_marker(r"(?:^\W*|[.!>] +\W*|\b(?:final|correct) )$", r"s?[* ]{0,4}(?:[:：=]|[-–—] (?=\S))", True),
    "heading": _compile_marker(r"^[#*\d. ]*(?:the )?(?:final )?$", r"s?[* ]{0,4}(?=\n)", True),
    "phrase": _compile_marker("", r"s?\**(?: to [\w ]{1,30}?)? (?:is|are|must be|should be|will be)\b:?", False),
    "JSON key": _compile_marker(r'"(?:final.)?$', r'" ?:', True),
    "colon": _compile_marker("", r"\** ?:", False),
}


class AnswerMatch(NamedTuple):
    end: int
    answer: str | None  # None for a truncated box


def _slice_answer_window(text: str, start: int = 0) -> str:
    """Return `text` from `start`, slightly over the answer length limit so that an overlong answer is detected."""
    return text[start : start + MAX_ANSWER_CHARACTERS + 9]


def _strip_thinking(text: str) -> str:
    """Remove thinking blocks. A chat template may have opened a block, and truncation may have left one open."""
    for alias, standard in _THINK_TAG_ALIASES.items():
        text = text.replace(alias, standard)
    pieces: list[str] = []
    position, is_thinking = 0, False
    for tag in _THINK_TAG.finditer(text):
        if tag[1] and not is_thinking:
            pieces = []
        elif not is_thinking:
            pieces.append(text[position : tag.start()])
        position, is_thinking = tag.end(), not tag[1]
    if not is_thinking:
        pieces.append(text[position:])
    elif answer_tag := _ANSWER_TAG.search(text, position):
        pieces.append(text[answer_tag.start() :])
    return "\n".join(pieces)


def _read_box(text: str, opening: re.Match[str]) -> AnswerMatch:
    start = opening.end()
    if opening[0].endswith(" "):  # \boxed 5
        content = re.split(r"[\s$]|\\[)\]]", text[start : start + MAX_ANSWER_CHARACTERS])[0]  # up to a delimiter
        return AnswerMatch(start + len(content), content.rstrip(".,"))
    depth = 1
    for brace in _BRACE.finditer(text, start, start + MAX_ANSWER_CHARACTERS + 1):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            answer = text[start : brace.start()].strip().strip("*")
            if re.fullmatch(r"-?[\d.,]+", answer):  # a plain number, as in \boxed{5} million
                answer = f"{answer} {find_leading_unit(text[brace.end() : brace.end() + 60])}".strip()
            return AnswerMatch(brace.end(), answer)
    return AnswerMatch(start, None)


def _is_list_separator(gap: str) -> bool:
    """Return whether `gap`, the text between two boxes, makes them parts of one answer and not a step and a result."""
    is_equals_sign = re.fullmatch(r"\s*(?:=|\\approx)\s*", gap)
    if len(gap) > 80 or is_equals_sign or _INFERENCE_OR_CORRECTION.search(gap):
        return False
    if re.search(r"\b(?:other|another|second|[Aa]lso)\b", gap):  # introduces one more part
        return True
    has_prose = re.search(r"(?<![\\A-Za-z])(?!and\b)[A-Za-z]{3}", gap)
    ends_sentence = re.search(r"\.\s|\n\n", gap)
    return not has_prose or bool(_CONJUNCTION.search(gap) and not ends_sentence)


def _find_last_boxes(text: str) -> AnswerMatch | None:
    """Return the last non-empty box, joined with the boxes that are listed before it."""
    answers: list[str] = []
    start = end = 0
    for opening in reversed(list(_BOX_OPENING.finditer(text))[-MAX_MARKERS:]):
        box = _read_box(text, opening)
        if box.answer is not None and _PLACEHOLDER.fullmatch(box.answer):
            continue
        if box.answer is None and not answers:
            return box
        if box.answer is None or answers and (box.end > start or not _is_list_separator(text[box.end : start])):
            break
        if box.answer not in answers:
            answers.insert(0, box.answer)
        start, end = opening.start(), max(end, box.end)
    return AnswerMatch(end, ", ".join(answers)) if answers else None


def _iter_statements(text: str, start: int) -> Iterator[tuple[str, bool]]:
    """Yield the text after each marker from `start` on, last first, and whether the marker is a label."""
    for match in reversed(list(_ANSWER_WORD.finditer(text, start))[-MAX_MARKERS:]):
        before = text[max(0, match.start() - 40) : match.start() - 1].rpartition("\n")[2]
        for marker in MARKERS.values():
            after = marker.after.match(text, match.end())
            if after and marker.before.search(before) and not _UNASSERTED_PREFIX.search(before):
                statement = _slice_answer_window(text, after.end())
                starts_derivation = match.start() < 9 and _FURTHER_DERIVATION.search(statement)
                yield _CORRECTION.split(statement)[-1], marker.is_label and not starts_derivation
                break


def _find_last_statement(text: str, start: int, after_box: bool) -> str | None:
    word_answer, negated = None, set()
    for statement, is_label in _iter_statements(text, start):
        if statement.startswith(" not "):
            negated.add(find_stated_value(statement.removeprefix(" not"), False))
            continue
        answer = find_stated_value(statement, is_label)
        if not answer or answer in negated:
            continue
        if after_box and not is_label and re.match(r" (?:approx|about|roughly)|.*=.*=", statement):
            continue  # an approximation or a chain of equations, which only restates the box
        if is_label or not re.fullmatch(r"[A-Za-z ,-]{2,}", answer):  # only words
            return answer
        word_answer = word_answer or answer  # "the answer is even" may only describe an earlier answer
    return None if after_box else word_answer


def _extract_tagged(text: str) -> str | None:
    """Return the answer in <answer>46</answer>. The closing tag is often the stop string, and then missing."""
    end = len(text)
    for tag in reversed(list(_ANSWER_TAG.finditer(text))[-MAX_MARKERS:]):
        content = text[tag.end() : end].strip()
        end = tag.start()
        if tag[1] or _PLACEHOLDER.fullmatch(content):
            continue
        lines = content[:MAX_ANSWER_CHARACTERS].splitlines()
        if len(lines) > 1 and all(map(_NUMBER_LINE.fullmatch, lines)):
            content = ", ".join(lines)
        if answer := _extract_boxed_or_stated(content) or find_stated_value(_slice_answer_window(content), True):
            return answer
    return None


def _find_a_colon_marker(text: str) -> AnswerMatch | None:
    """Find GSM8K's `A: 27`, unless it is the first of several choices or the start of a derivation."""
    start = text.rfind("\nA:") + 1
    if not text.startswith("A:", start):
        return None
    statement = _slice_answer_window(text, start + len("A:"))
    if "\nB:" in statement or re.search(r"(?s)(?:\. |\S *\n).*\d", statement):  # or a digit in a later sentence or line
        return None
    return AnswerMatch(start, find_stated_value(statement, True))


def _find_hash_marker(text: str) -> AnswerMatch | None:
    """Find GSM8K's `#### 27`, unless it is a Markdown heading."""
    start = text.rfind("####")
    if start < 0:
        return None
    line, _, remainder = _slice_answer_window(text, start + len("####")).strip().partition("\n")
    next_line = remainder.strip().partition("\n")[0]
    is_title = re.match(r"\W*[\d.]+(?:[.):]\**\s+\S|\**\s+\W*[A-Z][a-z])|\W*[A-Z][A-Za-z]", line)
    precedes_derivation = re.search(r"[A-Za-z]{2}|[.):]$", line) or re.match(r"(?!Q).*\d", next_line)
    if is_title or (next_line and precedes_derivation):
        return None
    return AnswerMatch(start, find_stated_value(line, False))


def _extract_boxed_or_stated(text: str) -> str | None:
    """Return the answer that comes last: in a box, after a GSM8K marker, or in a statement."""
    last = _find_last_boxes(text)
    for match in (_find_a_colon_marker(text), _find_hash_marker(text)):
        if match and match.answer and (last is None or match.end > last.end):
            last = match
    if last is None:
        return _find_last_statement(text, 0, after_box=False)
    return _find_last_statement(text, last.end, after_box=True) or last.answer


def _extract_closing_phrase(text: str) -> str | None:
    """Return the answer in a final "result is 5". Earlier in `text`, that phrase gives an intermediate result."""
    phrase = _CLOSING_PHRASE.search(text[-80:])
    if phrase and ". " not in phrase[1] and re.search(r"[\dA-J]", phrase[1]):  # a digit or a choice letter
        return find_stated_value(phrase[1], False)
    return None


def _extract_bare_answer(text: str) -> str | None:
    """Return the number or choice letter that is all of `text`."""
    number_or_letter = re.fullmatch(r"\s{0,9}(-?\d{1,30}(?:[./]\d{1,30})?|[A-H])\.?", text)
    return number_or_letter[1] if number_or_letter else None


def extract_answer(text: str) -> str | None:
    """Return the final answer as written, with its unit, or None. A number that merely comes last is no answer."""
    text = _strip_thinking(text.replace("\r\n", "\n")).rstrip()
    for rule in (_extract_tagged, _extract_boxed_or_stated, _extract_closing_phrase, _extract_bare_answer):
        if answer := rule(text):
            return answer if len(answer) <= MAX_ANSWER_CHARACTERS else None
    return None
