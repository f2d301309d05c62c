"""Rules that compare two answers. A rule returns None to defer to the next, and math-verify comes last."""

import re
from collections.abc import Callable
from dataclasses import replace

from prmbook.data.answers.notation import ParsedAnswer

Verify = Callable[[str, str], bool]
_CLOCK_TIME = re.compile(r"0?(\d{1,2}:[0-5]\d)")


def _compare_spellings(gold: ParsedAnswer, answer: ParsedAnswer, _: Verify) -> bool | None:
    return True if gold.spelling == answer.spelling else None


def _compare_choices(gold: ParsedAnswer, answer: ParsedAnswer, _: Verify) -> bool | None:
    """Compare choice letters if both answers have one. Otherwise later rules compare the value beside the letter."""
    return gold.choice == answer.choice if gold.choice and answer.choice else None


def _compare_lists(gold: ParsedAnswer, answer: ParsedAnswer, verify: Verify) -> bool | None:
    """Compare lists in any order, with no part missing or added."""
    if not (gold.parts or answer.parts):
        return None
    values = gold.value + answer.value
    is_one_sided = not (gold.parts and answer.parts)
    if re.search(r"\\pm|\\mp", values) or (is_one_sided and re.search(r"[(\[]|\\\{", values)):  # ±, or a bracket
        return verify(gold.value, answer.value)  # a set, a pair or ± holds several values itself
    expected, unmatched = gold.parts or (gold,), list(answer.parts or (answer,))
    for part in expected:
        match = next((other for other in unmatched if is_equal(part, other, verify)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return all(any(is_equal(part, duplicate, verify) for part in expected) for duplicate in unmatched)


def _compare_units(gold: ParsedAnswer, answer: ParsedAnswer, _: Verify) -> bool | None:
    """Reject different units. An omitted unit is allowed."""
    gold_unit, unit = "%" * gold.percent or gold.unit, "%" * answer.percent or answer.unit
    return False if gold_unit and unit and gold_unit != unit else None


def _compare_unit_as_variable(gold: ParsedAnswer, answer: ParsedAnswer, verify: Verify) -> bool | None:
    """Treat the m of "2 m" as a variable, not a unit, if the other answer is a formula in m."""
    for one, other in ((gold, answer), (answer, gold)):
        # The pattern matches the unit's letter as a variable, and not as a LaTeX command.
        if one.product and one.unit and re.search(rf"(?<!\\){one.product.rpartition(' ')[2][0]}\b", other.value):
            return verify(gold.product or gold.value, answer.product or answer.value) or None
    return None


def _compare_bases(gold: ParsedAnswer, answer: ParsedAnswer, _: Verify) -> bool | None:
    """Allow `answer` to omit the base, which the question states. A gold answer without a base is decimal."""
    if not (gold.bases or answer.bases) or (not gold.bases and set(answer.bases) == {"10"}):
        return None
    if answer.bases and answer.bases != gold.bases:
        return False
    return gold.value.rpartition("=")[2].replace(" ", "") == answer.value.rpartition("=")[2].replace(" ", "")


def _divide_by_100(answer: ParsedAnswer) -> ParsedAnswer:
    number = None if answer.number is None else answer.number / 100
    return ParsedAnswer("", rf"\frac{{{answer.value.rpartition('=')[2]}}}{{100}}", number)


def _compare_percentages(gold: ParsedAnswer, answer: ParsedAnswer, verify: Verify) -> bool | None:
    """Accept 0.1 and 10 for 10%. A gold answer below 1 is a proportion, so 0.5 does not equal 0.5%."""
    if gold.percent == answer.percent:
        return None
    is_proportion = not gold.percent and gold.number is not None and 0 < abs(gold.number) < 1
    if not is_proportion and is_equal(replace(gold, percent=False), replace(answer, percent=False), verify):
        return True
    if gold.percent:
        return is_equal(_divide_by_100(gold), answer, verify)
    return is_equal(gold, _divide_by_100(answer), verify)


def _compare_words(gold: ParsedAnswer, answer: ParsedAnswer, _: Verify) -> bool | None:
    """Compare words as text, because math-verify parses a word as a commutative product of its letters."""
    if gold.words and answer.words:
        return gold.words == answer.words
    if (gold.words and answer.number is not None) or (answer.words and gold.number is not None):
        return False
    return None


def _compare_ignored_tokens(gold: ParsedAnswer, answer: ParsedAnswer, _: Verify) -> bool | None:
    """Reject a difference that math-verify misses: it equates 5'3" with 53, and x = seat with x = east."""
    if gold.words or answer.words or gold.ignored_tokens == answer.ignored_tokens:
        return None
    return False


def _compare_clock_times(gold: ParsedAnswer, answer: ParsedAnswer, _: Verify) -> bool | None:
    """Compare clock times as text, because math-verify parses 4:30 as a ratio, equal to 2:15."""
    expected, actual = _CLOCK_TIME.fullmatch(gold.value), _CLOCK_TIME.fullmatch(answer.value)
    return expected[1] == actual[1] if expected and actual else None


def _compare_numbers(gold: ParsedAnswer, answer: ParsedAnswer, _: Verify) -> bool | None:
    if gold.number is None or answer.number is None:
        return None
    if gold.number == answer.number:
        return True
    has_fraction = re.search("/|frac", gold.value + answer.value)
    may_be_rounded = has_fraction and ("." in gold.value) != ("." in answer.value)
    if may_be_rounded and abs(gold.number - answer.number) * 10_000 < abs(gold.number):
        return None
    return False


RULES = (
    _compare_spellings,
    _compare_choices,
    _compare_lists,
    _compare_units,
    _compare_unit_as_variable,
    _compare_bases,
    _compare_percentages,
    _compare_words,
    _compare_ignored_tokens,
    _compare_clock_times,
    _compare_numbers,
)


def is_equal(gold: ParsedAnswer, answer: ParsedAnswer, verify: Verify) -> bool:
    for rule in RULES:
        verdict = rule(gold, answer, verify)
        if verdict is not None:
            return verdict
    return gold.value == answer.value or verify(gold.value, answer.value)


def is_same_vote(first: ParsedAnswer, second: ParsedAnswer, verify: Verify) -> bool:
    """Return whether two answers vote together. `is_equal` is asymmetric, so it must hold in both orders."""
    if bool(first.choice) != bool(second.choice):  # otherwise "(C) 48" would join C and 48 in one group
        return False
    if bool(first.bases) != bool(second.bases):
        first, second = replace(first, bases=()), replace(second, bases=())
    return is_equal(first, second, verify) and is_equal(second, first, verify)
