"""Parse an answer into a LaTeX value that math-verify reads correctly, and the parts that it would ignore."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

from prmbook.data.answers.units import CURRENCIES, MODIFIERS, SCALES, is_unit, normalize_unit

Rewrites = dict[str, tuple[str, str | Callable[[re.Match[str]], str]]]

_TEXT = "\1"  # marks the start of \text{}: "5\text{m}" has a unit, and "5m" a variable
_SYMBOLS = {"−": "-", "–": "-", "⁄": "/", "∕": "/", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div "}
_SYMBOLS |= {"±": r"\pm ", "π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx "}
_SYMBOLS |= {"∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "∅": r"\emptyset ", "ℝ": r"\mathbb{R}", "°": r"^\circ "}
_SYMBOLS |= {"º": r"^\circ ", "℃": r"^\circ C", "℉": r"^\circ F", "Ω": " ohm", "¢": " cent", "∗": "*"}
_SYMBOLS |= {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil "}
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
_SMALL_NUMBERS += "sixteen seventeen eighteen nineteen twenty"
_NUMBER_WORDS = {word: str(value) for value, word in enumerate(_SMALL_NUMBERS.split())}
_DECIMAL = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PARENTHESIZED = r"\((?:[^()]|\([^()]*\))*\)"  # with one level of nesting


def _normalize_unicode(characters: str) -> str:
    return unicodedata.normalize("NFKC", characters).replace("−", "-").replace("⁄", "/")


def _format_root(match: re.Match[str]) -> str:
    degree = {"∛": "[3]", "∜": "[4]"}.get(match[1], "")
    radicand = match[2]
    if radicand[0] in "({":
        radicand = radicand[1:-1]
    return rf"\sqrt{degree}{{{radicand}}}"


def _format_repeating_decimal(match: re.Match[str]) -> str:
    integer_part, fixed, cycle = match.groups()
    value = Fraction(f"{integer_part or 0}.{fixed}0") + Fraction(int(cycle), 10 ** len(fixed) * (10 ** len(cycle) - 1))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _remove_thousands_commas(match: re.Match[str]) -> str:
    prefix = match.string[: match.start()].replace(r"\{", "(").replace(r"\}", ")")
    if prefix.count("(") + prefix.count("[") > prefix.count(")") + prefix.count("]"):
        return match[0]  # the pair (1,200)
    return match[0].replace(",", "")


# Typographic normalizations, applied in order. Each key names what its pattern matches.
TYPOGRAPHY_REWRITES: Rewrites = {
    "superscript": (r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda match: f"^{{{_normalize_unicode(match[0])}}}"),
    "subscript": (r"[₀-₉]+", lambda match: f"_{{{_normalize_unicode(match[0])}}}"),
    "vulgar fraction": (r"[¼-¾⅐-⅞]", lambda match: r"\frac{" + _normalize_unicode(match[0]).replace("/", "}{") + "}"),
    "root": (rf"([√∛∜]|(?<![\\a-z])sqrt) ?({_PARENTHESIZED}|\{{[^{{}}]*\}}|{_DECIMAL}|\w)", _format_root),
    "symbol": (r"[^\0-\x7f]", lambda symbol: _SYMBOLS.get(symbol[0]) or _normalize_unicode(symbol[0])),
    "maths delimiters": (r"\$\$|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle)(?![A-Za-z])", ""),
    "dollar pair": (r"(?<![\\\d])\$((?:\\.|[^$\\])*)\$(?!\d)", r"\1"),
    "thousands in LaTeX": (r"(?<=\d)(?:\{,\}|,\\! ?|\\,|\\ )(?=\d{3}(?!\d))", ""),
    "spaces": (r"(?<!\\)\\(?:[,;:! ]|q?quad\b)|~|\s", " "),
    "text": (r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox) ?\{([^{}]*)\}", rf"{_TEXT}\1"),
    "size and colour": (r"\\(?:text)?color\{\w+\}(?:\{([^{}]*)\})?|\\(?:[Ll]arge|[Hh]uge|bf|rm)\b", r"\1"),
    "emphasis": (r"\\(?:underline|mathbf|mathit|boldsymbol|textbf|mathrm|text) ?\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    "fraction style": (r"\\[dtc]frac", r"\\frac"),
    "runs of spaces": (rf"[ {_TEXT}]{{2,}}", lambda match: " " + _TEXT * (_TEXT in match[0])),
    "Greek in units": (rf"(?<=\d)[ {_TEXT}]+\\Omega\b", " ohm"),
    "micro": (rf"\\mu ?{_TEXT}", f"{_TEXT}μ"),
    "sign in brackets": (r"(?<=\d) \((?:\\?\$|\\?(%))\)$", r"\1"),
    "letter after value": (rf"^([^()]*\d\}}?)[ {_TEXT}]+(\([A-E]\))$", r"\2 \1"),
    "lead-in": (r"(?i)^\W*(?:(?:the )?(?:final )?answer(?: is:?|:)|option|choice) ?|^ ?(?:\\approx|=)", ""),
    "time of day": (r"(?i)(?<![a-z])([ap])\.m\b\.?", lambda match: match[1].upper() + "M"),
    "full stop": (r"(?<!\.)\. ?$", ""),
}

# Rewrites of notation that math-verify would misread, applied in order.
NUMBER_REWRITES: Rewrites = {
    "thousands": (r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", _remove_thousands_commas),
    "spaced thousands": (r"^\W{0,2}\d{1,3}(?: \d{3})+(?!\d)", lambda number: number[0].replace(" ", "")),
    "spaced list": (r"^-?\d+(?: \d+)+$", lambda numbers: numbers[0].replace(" ", ", ")),
    "conjunction": (rf",?[ {_TEXT}]+(?:and|or)[ {_TEXT}]+(?!more|less|fewer|greater)|;", ", "),
    "sign in words": (r"(?i)(?:^|(?<=[,=] ))\W?(?:negative|minus) ", "-"),
    "function": (r"(?<![\\A-Za-z])(pi|sin|cos|tan|cot|csc|log|ln)(?![A-Za-z])", r"\\\1 "),
    "power": (r"\*\*", "^"),
    "bare exponent": (r"\^(-\d+|\d{2,})", r"^{\1}"),
    "times as x": (r"(?<=\d) ?[xX] ?(?=10\^)", r"\\times "),
    "e-notation": (rf"(?<![\w.^])({_DECIMAL}){_TEXT}?[eE](\{{)?\+?(-?\d+)(?(2)\}})(?![\d.])", r"{\1\\times 10^{\3}}"),
    "repeating decimal": (r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d+)\}", _format_repeating_decimal),
    "mixed number": (r"(?<![\w.^/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    "bracketed factor": (r"(?<![\w.^/{])(\d+|\(\d+\)) ?(?=\([\d./ ]+\))", r"\1\\cdot "),
    "scale": (
        rf"(?i)(?<=[\d}})])[ {_TEXT}]*(?:\((?!dozen))?({'|'.join(SCALES)})s?\b\)?",
        lambda scale: rf"\times {SCALES[scale[1].lower()]}",
    ),
    "base in words": (rf"(?<=[\dA-F])[ {_TEXT}]*\(?(?:in )?base[ -]?(\d+)\)?", r"_{\1}"),
    "percent": (rf"[ {_TEXT}]*(?:\\?%|per ?cent\b)", "%"),
    "approximate value": (r"^([A-Za-z]) ?\\approx", r"\1="),
    "angle of a function": (
        r"(\\(?:sin|cos|tan|cot|sec|csc)) *(\()?(\d+)\^(?:\\circ|\{\\circ\}) ?(?(2)\))",
        r"\1(\\frac{\3\\pi}{180})",
    ),
    "degrees": (rf"(?:\^ ?(?:\\circ|\{{\\circ ?\}})|\\degree)(?=[ {_TEXT}]*[A-Za-z]* ?(?:,|$))", " degree "),
}

_CHOICE_LETTER = re.compile(r"\(([A-Ja-j])\)[.:]?(?: |$|(?=\d))|([A-J])(?:[.):](?: |$|(?=\d))|$| (?=\d|\(\d))")
_ANOTHER_CHOICE = re.compile(r"(?<![\w(])\(?[A-J]\)|(?:\b(?:and|or)|,) [A-J]\b|^(?:and|or)\b|^[-+*/=^] ")
# Digits with a base subscript, as in 101_2 or (1A)_{16}.
_RADIX = re.compile(r"(?<![\w.\\])\(?(\d[\d.]*(?=\)?_)|[\dA-F]{2,}(?=\)?_\{?1[1-6]))\)?_(?:\{\(?(\d+)\)?\}|(\d+))")
_GAP_BEFORE_UNIT = re.compile(rf"(?<=[\d}})%])[ {_TEXT}]*(?=\(?[A-Za-zμ])|(?<=\\pi)[ {_TEXT}]+(?=[A-Za-z])")
_UNIT_WORDS = re.compile(rf"(?:[A-Za-zμ()/.' {_TEXT}-]|\\cdot|\^\{{?-?\d\}}?)++")
# Outside \text{}, "2 m/s" and "2 m long" have a unit, but "2 m g" and "2 m/n" are products.
_LETTER_UNIT = re.compile(r"\(?\w(?:\^\S+)?(?: ?/ ?(?:[shm]|\w{2,})(?:\^\S+)?| \w\^\{?-\d\}?)*\)?(?: [a-z]{2,})*")
_CURRENCY = re.compile(rf"\\?([{''.join(CURRENCIES)}]) ?")
_SCIENTIFIC = re.compile(rf"([-+]?)\{{?({_DECIMAL})(?:(?:\\times|\\cdot|\*)10\^(?:\{{([-+]?\d{{1,4}})\}}|(\d)))?\}}?")
_INTEGER_FRACTION = re.compile(r"(-?)(?:\\frac\{(-?\d+)\}\{(0*[1-9]\d*)\}|(\d+)/(0*[1-9]\d*))")


@dataclass(frozen=True)
class ParsedAnswer:
    spelling: str  # as written, with typography and spaces normalized
    value: str  # LaTeX, without the unit, percent sign, base or choice letter
    number: Fraction | None = None  # the value, if it is a plain number
    unit: str = ""
    percent: bool = False
    bases: tuple[str, ...] = ()
    choice: str = ""
    words: str = ""  # the value, if it consists of words
    product: str = ""  # the unsplit text, such as "2 m", if the unit may be a variable
    ignored_tokens: tuple[str, ...] = ()  # words and signs in a formula that math-verify drops or reorders
    parts: tuple[ParsedAnswer, ...] = ()  # the items, if it is a list


def _apply_rewrites(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites.values():
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _split_list(text: str) -> list[str]:
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _is_unit_or_noun(gap: str, words: str) -> bool:
    """Return whether `words`, after a number, are a unit or a counted noun, and not variables or "squared"."""
    if gap and re.fullmatch(r"\((?!or |not )[A-Za-z' -]{4,}\)", words):  # a parenthesized noun, as in "8 (pears)"
        return True
    if not _UNIT_WORDS.fullmatch(words) or MODIFIERS.search(words):
        return False
    first_word = re.split(rf"[ ./^)\\{_TEXT}]", words.lstrip("("))[0]  # up to a separator
    if is_unit(first_word):
        return len(first_word) > 1 or _TEXT in gap or bool(gap and _LETTER_UNIT.fullmatch(words))
    if first_word in {"st", "nd", "rd", "th"}:
        return True
    if _TEXT in gap:
        return len(first_word) > 1
    is_word = re.search(r"[aeiou]|[A-Z]s$", first_word)  # a vowel, or a plural acronym
    return bool(gap and is_word) and len(first_word) > 2 and not set(first_word) <= set("abcdxyz")


def _split_unit(text: str) -> tuple[str, str]:
    for gap in _GAP_BEFORE_UNIT.finditer(text):
        value, words = text[: gap.start()], text[gap.end() :]
        has_variable = re.search(r"(?<![\\A-Za-z])[A-Za-z]", value.rpartition("=")[2])
        if _is_unit_or_noun(gap[0], words) and (_TEXT in gap[0] or not has_variable):
            return value, words.replace(_TEXT, " ")
    return text, ""


def _parse_plain_number(value: str) -> Fraction | None:
    if re.search(r"\d \d", value) or len(value) > 2000:  # two numbers, or too near Python's integer digit limit
        return None
    value = value.replace(" ", "")
    if match := _SCIENTIFIC.fullmatch(value):
        return Fraction(f"{match[1]}{match[2]}e{match[3] or match[4] or 0}")
    if ratio := _INTEGER_FRACTION.fullmatch(value):
        return Fraction(int(ratio[2] or ratio[4]), int(ratio[3] or ratio[5])) * int(ratio[1] + "1")
    return None


def _normalize_words(text: str) -> str:
    """Return `text` as normalized words, or "" if it is a formula or a product of variables such as `abc`."""
    letters = text.replace(_TEXT, "").strip()
    if not re.fullmatch(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*|an? [a-z]{3,}", letters):  # words, or "a" and a noun
        return ""
    is_product = letters.islower() and (set(letters) <= set("abcd") or not re.search("[aeiou]", letters))
    if is_product and _TEXT not in text:
        return ""
    return re.sub(r"^(?:the|an?) |[ '-]", "", letters.casefold())  # drop the article and separators


def _find_ignored_tokens(value: str) -> tuple[str, ...]:
    signs = re.findall(r"(?<=\d)['\"_]|'(?=\()|\\ldots", value)  # feet, inches, a base, a derivative or an ellipsis
    long_words = map(_normalize_words, re.findall(r"(?<![\\A-Za-z{])[A-Za-z]{4,}", value))
    return tuple(sorted(signs + [word for word in long_words if word not in {"", "infinity"}]))


def _parse_part(text: str, spelling: str) -> ParsedAnswer:
    currency = _CURRENCY.search(text)
    text = _CURRENCY.sub("", text)
    bases = tuple(base[2] or base[3] for base in _RADIX.finditer(text))
    text = _RADIX.sub(r"\1", text)
    unit = product = ""
    if re.fullmatch(rf"[^{_TEXT}]+ [A-Za-z](?:\^\S+)?", text):  # ends in a single letter, as in "2 m" or "2 m^2"
        product = text
    if not bases:  # the digits of a base may be letters
        text, unit = _split_unit(text)
    if currency:
        unit = CURRENCIES[currency[1]]
    value = text.replace(_TEXT, " ").strip()
    value = _NUMBER_WORDS.get(value.lower(), value)
    percent = value.endswith("%") and value.count("%") == 1
    if percent:
        value = value.removesuffix("%")
    words = "" if value.isdigit() or value.lower() in {"inf", "infinity"} else _normalize_words(text)
    value = value.replace("%", r"\%")
    number, unit, tokens = _parse_plain_number(value), normalize_unit(unit), _find_ignored_tokens(value)
    return ParsedAnswer(
        spelling, value, number, unit, percent, bases, words=words, product=product, ignored_tokens=tokens
    )


@lru_cache(maxsize=16384)
def parse_answer(answer: str) -> ParsedAnswer:
    if answer.isascii() and answer.isdigit():  # the common case
        return ParsedAnswer(answer, answer, _parse_plain_number(answer))
    text = _apply_rewrites(answer, TYPOGRAPHY_REWRITES)
    untagged = " ".join(text.replace(_TEXT, " ").split())
    spelling = re.sub(r"(?<!\d) | (?!\d)", "", untagged)  # keep only the spaces between digits
    choice = _CHOICE_LETTER.match(untagged)
    if choice and not _ANOTHER_CHOICE.search(untagged[choice.end() :]):
        letter = choice[1] or choice[2]
        value = _apply_rewrites(untagged[choice.end() :], NUMBER_REWRITES) or letter
        return replace(_parse_part(value, spelling), choice=letter.upper())
    parts = _split_list(_apply_rewrites(text, NUMBER_REWRITES))
    if len(parts) < 2:
        return _parse_part("".join(parts), spelling)
    parsed_parts = tuple(_parse_part(part, part) for part in parts)
    values = ", ".join(part.value + r"\%" * part.percent for part in parsed_parts)
    return ParsedAnswer(spelling, values, parts=parsed_parts)
