"""math-verify, patched to compare numbers by relative precision. Only the worker process imports this module."""

import logging
import re
from dataclasses import replace
from decimal import MAX_PREC, Context, Decimal
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify

MIN_ROUNDED_DIGITS = 6  # significant digits that a decimal needs to match a non-terminating number

# math-verify's unit removal would parse 2m as 2, and 5\text{ million} as 5.
_NORMALIZATION = replace(LatexExtractionConfig().normalization_config, units=False)
_LATEX_CONFIG = LatexExtractionConfig(normalization_config=_NORMALIZATION)
_original_symbolic_eq = grader.sympy_symbolic_eq
_original_compare_symbols = grader.sympy_compare_symbols
_original_solve_and_compare = grader.sympy_solve_and_compare


@lru_cache(maxsize=4096)
def _parse_latex(latex: str) -> Any:
    # Without the box, 2\sqrt{2} would be parsed as 2.
    return parse(f"\\boxed{{{latex}}}", [_LATEX_CONFIG], extraction_mode="first_match", parsing_timeout=None)


@lru_cache(maxsize=4096)
def _to_exact(expression: Any) -> Any:
    replacements = {decimal: sympy.Rational(str(decimal)) for decimal in expression.atoms(sympy.Float)}
    replacements |= {symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"}
    return expression.xreplace(replacements).doit()


def _is_nonzero(number: Any) -> bool | None:
    """Return whether `number` is stable as precision rises, unlike rounding error, or None if it is not finite."""
    if number.is_Rational:
        return number != 0
    coarse, fine = number.evalf(20, maxn=200), number.evalf(40, maxn=400)
    if not (fine.is_number and fine.is_finite and abs(fine).is_Number):
        return None
    return bool(abs(coarse - fine) * 10**10 < abs(fine))


def _is_rounding(decimal: Any, other: Any) -> bool:
    decimals = decimal.atoms(sympy.Float)
    if len(decimals) != 1 or other.has(sympy.Float) or not _to_exact(decimal).is_Rational:
        return False
    target = _to_exact(other)
    if not target.is_real or (target.is_Rational and pow(10, target.q.bit_length(), target.q) == 0):
        return False  # a terminating decimal must be written in full
    literal = decimals.pop()
    _, digits, exponent = Decimal(str(literal)).normalize(Context(prec=MAX_PREC)).as_tuple()
    if len(digits) < MIN_ROUNDED_DIGITS or int(exponent) >= 0:
        return False
    centre = sympy.Rational(str(literal))
    margin = max(sympy.Integer(10) ** exponent / 2, abs(centre) / 2**52)  # a float's last digit may be inexact
    low, high = sorted(decimal.xreplace({literal: centre + sign * margin}).doit() for sign in (-1, 1))
    return bool(low <= target <= high)


def _is_same_number(gold: Any, answer: Any, *_: int) -> bool:
    if isinstance(gold, sympy.MatrixBase | sympy.MatrixExpr) or isinstance(answer, sympy.MatrixBase | sympy.MatrixExpr):
        gold, answer = gold.doit(), answer.doit()
        if not (gold.is_Matrix and answer.is_Matrix and gold.shape == answer.shape):
            return False
        return all(_is_same_number(*pair) or _is_same_formula(*pair) for pair in zip(gold, answer, strict=True))
    if not (isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr)):
        return False
    if _to_exact(gold).free_symbols or _to_exact(answer).free_symbols:
        return False
    if _is_nonzero(_to_exact(gold) - _to_exact(answer)) is False:
        return True
    return _is_rounding(gold, answer) or _is_rounding(answer, gold)


def _differ_at_sample_points(gold: Any, answer: Any) -> bool:
    """Compare at a few points, much faster than simplifying. Negative points separate |x| from x if both are real."""
    symbols = sorted(gold.free_symbols | answer.free_symbols, key=str)
    positive = {symbol: sympy.Rational(17 + 6 * index, 7) for index, symbol in enumerate(symbols)}
    if _is_nonzero((gold - answer).subs(positive)):
        return True
    for symbol in symbols:
        point = positive | {symbol: -positive[symbol]}
        left, right = gold.subs(point), answer.subs(point)
        if _is_nonzero(left - right) and left.evalf().is_real and right.evalf().is_real:
            return True
    return False


def _is_same_formula(gold: Any, answer: Any) -> bool:
    if not (isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr)) or gold.is_Matrix or answer.is_Matrix:
        return False
    gold, answer = _to_exact(gold), _to_exact(answer)
    if _differ_at_sample_points(gold, answer):
        return False
    positive = {symbol: sympy.Dummy(positive=True) for symbol in gold.free_symbols | answer.free_symbols}
    return _original_symbolic_eq(gold, answer) or _original_symbolic_eq(gold.subs(positive), answer.subs(positive))


def _is_same_symbol(gold: Any, answer: Any) -> bool:
    return _original_compare_symbols(gold, answer) or _is_same_formula(gold, answer)


def _has_same_solutions(gold: Any, answer: Any, *precision: int) -> bool:
    """Return whether two equations have the same non-empty solution set."""
    if gold.free_symbols != answer.free_symbols or not _original_solve_and_compare(gold, answer, *precision):
        return False
    return bool(sympy.solve(gold, gold.free_symbols))


def patch_math_verify() -> None:
    """Replace math-verify's innermost comparisons, which it also applies in sets, pairs, matrices and equations.

    Its precision settings count decimal places, so under any setting some distinct small numbers compare equal.
    """
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeout is disabled
    grader.sympy_numeric_eq = _is_same_number
    grader.sympy_symbolic_eq = _is_same_formula
    grader.sympy_compare_symbols = _is_same_symbol
    grader.sympy_solve_and_compare = _has_same_solutions
    is_equivalent("(x+1)^2", "x^2+2x+1")  # warm up, so that lazy imports do not count toward a timeout


def _preserve_case(gold: str, answer: str) -> tuple[str, str]:
    """Add a subscript to a capital whose lowercase form also occurs: math-verify folds case, so R - r would be 0."""
    clashing = set()
    for latex in (gold, answer):
        letters = set(re.sub(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+", "", latex))  # without LaTeX commands
        clashing |= {letter for letter in letters if letter.isupper() and letter.lower() in letters}
    for letter in clashing:
        variable = re.compile(rf"(?<!\\){letter}(?!_)")
        gold, answer = variable.sub(f"{letter}_{{99}}", gold), variable.sub(f"{letter}_{{99}}", answer)
    return gold, answer


def is_equivalent(gold: str, answer: str) -> bool:
    gold, answer = _preserve_case(gold, answer)
    return bool(verify(_parse_latex(gold), _parse_latex(answer), allow_set_relation_comp=True, timeout_seconds=None))
