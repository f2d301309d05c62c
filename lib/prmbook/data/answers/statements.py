"""Extract the value from the text after a marker such as "Answer:", whether bare or inside a sentence."""

import re
from dataclasses import dataclass
from functools import lru_cache

from prmbook.data.answers.units import MODIFIERS, SCALES, is_unit

_MATH_SPACE = "\0"  # replaces a space inside math, so that a formula splits as one word

# Layout
_MATH_SPAN = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(\\begin\{\w+\*?\}.+\\end\{\w+\*?\})|"
    r"(?<![\\\d])\$(?!\d[^$]*\s\$)((?:\\.|[^$\\\n])+)\$(?!\d)",  # "$5 and $6" is not inline math
    re.DOTALL,
)
_MATH_LAYOUT = re.compile(r"\\(?:begin|end)\{(?:equation|align|aligned|gather|displaymath)\*?\}|&(?==)")
_BOLD = re.compile(r"(?<![\w)])\*\*(.+?)\*\*")
_EMPHASIS = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|`|__|(?<!\S)[*_\"“](?=\S)|[*_\"”](?=[.,]?(?: [a-z]{2}|$))")
_BULLET = re.compile(r"[-*•] +")
_CHOICE_LETTER = re.compile(r"(?:(?i:option|choice) +)?(?:\(?([A-Ja-j])\)|([A-J])[.:])(?: +|$)")
_CHOICE_AFTER_VALUE = re.compile(r"([^\s()]+) \((?:option |choice )?([A-E])\)\.?")

# The end of the clause that holds the answer, and text to remove from that clause
_SENTENCE_END = re.compile(r"(?<![ap]\.m|Mrs)(?<!\b(?:sq|Mr|Ms|Dr|Rs))\.(?:\s|$)|(?<=[A-Za-z])!|<\||</")
_RELATIVE_CLAUSE = re.compile(r", (?:given|which|where|when)\b[^,]*,(?= (?:is|are) )")
_ASIDE = re.compile(r" (?:because|since|i\.e|[–—] [A-Za-z]{2,})\b|(?<!for) which |, (?:where|given|as|not|but not) ")
_PARENTHETICAL = re.compile(r"(?<=[\w%\0])(?<!\\cup|\\cap) \(([^()]*)\)")
_FILLER = re.compile(
    r"\b(?:approximately|approx|about|either|roughly|exactly|simply|just|indeed|therefore|thus|equal to|option|"
    r"choice)\b,? *|[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]",  # and emoji
    re.IGNORECASE,
)

# Patterns of a clause that states no answer, or none that can be parsed safely
_INDEFINITE_ANSWER = re.compile(
    r"\?$|\b(?:is|are):?$|\bis (?:wrong|incorrect)|% (?:correct|right|sure)|\bat (?:most|least)$|"
    r"\band an? (?:half|third|quarter)\b|\bbelow zero|(?:^|\b(?:is|are) )(?:over|above|below) "
)
_COMPOUND_CONNECTOR = re.compile(r"over|in|root|to|point|by|to the|.*\bor")  # between two numbers, as in "5 over 7"
_DERIVATION = re.compile(r"(?:step|first|let|to (?:find|solve|determine|calculate)|we (?:need|start|begin))\b", re.I)
_NON_ANSWER_WORD = re.compile(
    r"\b(?:I|we|you|your|my|it|this|that|not|cannot|unable|unknown|unclear|unsure|sorry|idea|answer|here|above|below|"
    r"follows|following|(?:in)?correct|wrong|(?:in)?valid|unique|verified|confirmed|consistent|reasonable|obvious|"
    r"clear|complete|done|found|given|needed|required|missing|same|still|also|probably|hard|see|explanation|"
    r"N/A|TBD)\b|n't|^(?:the|a|an|is|in|to|as)$",
    re.IGNORECASE,
)
_NEGATION = re.compile(r"\b(?:no|not|cannot|never|neither|unable)\b|n't", re.IGNORECASE)

# The roles of words around a value
_MATH_WORDS = {"sin", "cos", "tan", "cot", "sec", "csc", "log", "ln", "exp", "sqrt", "pi", "negative", "minus", "base"}
_OPERATORS = {"+", "-", "=", "*", "/", "<", ">", "×", "·", "−"}
_VERBS = {"is", "are", "was", "were", "be", "equals", "cost", "costs", "totals"}
_ADVERBIAL_WORDS = {"after", "before", "in", "for", "over", "per", "from", "with", "on", "at", "during", "within"}
_ADVERBIAL_WORDS |= {"the", "all", "each", "every", "when", "if", "by", "among", "into", "day", "week", "year"}
_COORDINATED_CLAUSE = re.compile(r"(?:\w+ )?(?:and|or)\b")  # as in "Tom is 5 and Ann is 7"
_VARIABLE_OR_ORDINAL = re.compile(r"\\?[A-Za-z]+|\d+(?:st|nd|rd|th)|\d+-[a-z-]{3,}")
_VALUE_CHAR = re.compile(r"[\w∞∅]")
_REFERENCE_WORDS = {"step", "case", "equation", "figure", "part", "section"}
_MODIFIER_BEFORE_VALUE = re.compile(
    r"\b(?:than|at least|at most|under|between|up to|twice|times|plus|out of|divided by|divisible by|"
    r"(?:root|power|half|third|quarter|multiple|factor|square|cube) of)$"
)


@dataclass
class ValueMatch:
    text: str
    before: str  # the prose since the previous value

    @property
    def last_word(self) -> str:
        return self.before.rpartition(" ")[2].lower().rstrip(":")


def _protect_spaces(match: re.Match[str]) -> str:
    formula = _MATH_LAYOUT.sub("", match[match.lastindex or 0]).strip().rstrip(".")
    return _MATH_SPACE + _MATH_SPACE.join(formula.split()) + _MATH_SPACE


def _restore_spaces(text: str) -> str:
    return " ".join(text.replace(_MATH_SPACE, " ").split()).strip(" ,;:")


def _read_first_line(text: str) -> str:
    """Return the first line with its continuation: a bullet list, or the line after a trailing "is" or colon."""
    text = _MATH_SPAN.sub(_protect_spaces, text)
    text = re.sub(r"\{[^{}\n]*\}", lambda group: group[0].replace(" ", _MATH_SPACE), text)  # spaces inside braces
    line, *next_lines = map(str.strip, text.split("\n"))
    next_lines = [other for other in next_lines if other.strip("*-=") and not other.startswith("```")]
    line = line.lstrip("*: ")
    if re.fullmatch(r"\} ?(?:\$\$|\\\])?", line):  # the end of \textbf{Answer:}
        line = ""
    if next_lines and re.match(r"or \W?\d", next_lines[0]):  # an alternative value
        return f"{line} {next_lines[0]}"
    if line and not re.search(r"(?::|\bis|\bare)\**$", line):  # no trailing colon, "is" or "are"
        return text.partition("\n")[0].strip()
    if not next_lines or re.match(r"#|\**\d+[.)] ", next_lines[0]):  # a heading or a numbered step
        return line
    bullets = []
    while next_lines and _BULLET.match(next_lines[0]):
        bullets.append(next_lines.pop(0)[2:].strip())
    return f"{line} {', '.join(bullets) or next_lines[0]}".strip()


def _strip_unmatched_delimiters(line: str) -> str:
    """Remove the closing delimiters of math that encloses the marker, as in `\\[ \\text{Answer: } 6 \\]`."""
    line = re.sub(r"^([^{}]*)\}", r"\1 ", line)  # an unmatched closing brace
    return re.split(r"(?<!\\)\\[)\]]|\$\$", line)[0].strip()  # up to a closing math delimiter


def _rewrite_parenthetical(match: re.Match[str]) -> str:
    words = match[1].split() or [""]
    if words[0] in {"or", "base", *SCALES} or (len(words) == 1 and len(words[0]) > 1 and is_unit(words[0])):
        return " " + match[1]
    if re.search(r"(?<![\\A-Za-z])[A-Za-z]{3}", match[1]) or not re.search(r"[a-z,]", match[1]):
        return ""  # it has a word, or has neither a variable nor a comma
    return match[0]  # a factor or a pair


def _read_first_clause(line: str) -> str:
    sentence = _SENTENCE_END.split(re.sub(r"(?<=[ap]\.m)\. .*", "", line))[0]  # cut after "a.m." or "p.m."
    sentence = _PARENTHETICAL.sub(_rewrite_parenthetical, _RELATIVE_CLAUSE.sub("", sentence))
    return _FILLER.sub("", _ASIDE.split(sentence)[0]).strip(" ,;")


def _is_math(word: str, previous: str, following: str) -> bool:
    token = word.strip(",;:.")
    if token in {"a", "A", "I"} and re.match(r"[A-Za-z]{2}|\$?\d", following):  # before a word or a number
        return following in {"is", "or", "and"}
    if len(token) < 2 or not re.fullmatch(r"[A-Za-z][A-Za-z'’.-]*[A-Za-z]", token) or re.fullmatch(r".-.", token):
        return True  # not an English word, or a difference such as a-b
    beside_operator = previous in _OPERATORS or following in _OPERATORS
    return token in _MATH_WORDS or (len(token) < 4 and beside_operator and token not in _VERBS)


def _qualifies_number(word: str, following: str) -> bool:
    token = word.strip(",;:").replace(".", "")
    if token == "per":
        return is_unit(following) or following == "cent"
    if token == "in":
        return following in {"", "base"}
    if token == "or":
        return following in {"more", "less", "fewer", "greater"}
    return bool(MODIFIERS.fullmatch(token)) or token in {"percent", "more", "less", "fewer"} or is_unit(token)


def _find_values(clause: str) -> list[ValueMatch]:
    """Return the math spans of `clause`, each with its unit. Spans joined by "and" or "or" form one list."""
    values: list[ValueMatch] = []
    prose: list[str] = []
    words = clause.split()
    for previous, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
        in_value = bool(values) and not prose
        if not (_is_math(word, previous, following) or (in_value and _qualifies_number(word, following))):
            prose.append(word)
        elif in_value:
            values[-1].text += " " + word
        elif values and prose in (["and"], ["or"], ["or", "maybe"], ["or", "possibly"]):
            values[-1].text = values[-1].text.rstrip("," + _MATH_SPACE) + ", " + word
            prose = []
        else:
            values.append(ValueMatch(word, " ".join(prose)))
            prose = []
    for value in values:
        value.text = re.sub(r"(?<!\bor) (?:more|less|fewer)$", "", _restore_spaces(value.text))  # "3 more apples"
    return [value for value in values if _VALUE_CHAR.search(value.text) and value.last_word not in _REFERENCE_WORDS]


def _select_sentence_value(values: list[ValueMatch]) -> str | None:
    """Return the answer among a sentence's `values`. The first filter that leaves exactly one value decides."""
    after_verb = [value for value in values if value.last_word in _VERBS]
    if len(after_verb) > 1 and all(_COORDINATED_CLAUSE.match(value.before) for value in after_verb[1:]):
        return ", ".join(value.text for value in after_verb)
    numbers = [value for value in values if not _VARIABLE_OR_ORDINAL.fullmatch(value.text)]
    after_last_verb = [value for value in values[1:] if value.before in _VERBS][-1:]  # "The sum when T is 3 is 6"
    outside_adverbials = [value for value in numbers if value.last_word not in _ADVERBIAL_WORDS]
    for selected in (after_verb, numbers, after_last_verb, outside_adverbials):
        if len(selected) == 1:
            return selected[0].text
    return None


def _read_word_answer(clause: str, in_sentence: bool) -> str | None:
    if in_sentence:
        clause = re.split(r"\b(?:is|are) ", clause)[-1]  # the text after the last "is" or "are"
    is_short_phrase = re.fullmatch(r"[A-Za-z-]+(?:,? [A-Za-z-]+){0,3}", clause)
    return clause if is_short_phrase and not _NON_ANSWER_WORD.search(clause) else None


def _read_clause_answer(clause: str, in_sentence: bool) -> str | None:
    values = _find_values(clause)
    if yes_or_no := re.match(r"(?i)(yes|no)(?:[,:]|$)", clause):
        return yes_or_no[1]
    if _INDEFINITE_ANSWER.search(clause) or (values and _DERIVATION.match(clause)):
        return None
    if not values:
        return _read_word_answer(clause, in_sentence)
    if any(_MODIFIER_BEFORE_VALUE.search(value.before) or " than" in value.text for value in values):
        return None
    if len(values) > 1 and not values[0].before and _COMPOUND_CONNECTOR.fullmatch(values[1].before):
        return None
    if not values[0].before and (len(values) == 1 or not in_sentence):
        return values[0].text
    if not (in_sentence or clause.startswith("that ")) or _NEGATION.search(clause):
        return None
    return _select_sentence_value(values)


def _format_choice(letter: str, following: str) -> str:
    value = _ASIDE.split(_SENTENCE_END.split(following)[0])[0]
    if value[:1].isupper() and value.count(" ") > 3:  # the next sentence
        value = ""
    return _restore_spaces(f"({letter}) {value}")


@lru_cache(maxsize=4096)
def find_stated_value(text: str, in_sentence: bool) -> str | None:
    """Return the answer at the start of `text`, or with `in_sentence` anywhere in its first sentence."""
    line = _strip_unmatched_delimiters(_read_first_line(text.replace(_MATH_SPACE, "")))
    plain = _EMPHASIS.sub("", line).strip(" :")
    if choice := _CHOICE_LETTER.match(plain):
        letter = choice[1] or choice[2]
        if letter == "A" and re.search(r"(?:\n\W*|\d,? \(?)B[.):] \S", text):  # B follows: a list of the choices
            return None
        return _format_choice(letter, plain[choice.end() :])
    if choice := _CHOICE_AFTER_VALUE.fullmatch(plain):
        return _format_choice(choice[2], choice[1])
    sentence = _SENTENCE_END.split(line)[0]
    bold = _BOLD.findall(sentence)
    answer = _read_clause_answer(_read_first_clause(plain), in_sentence)
    if in_sentence and len(bold) == 1 and not _NEGATION.search(sentence):
        bold_answer = _read_clause_answer(_read_first_clause(bold[0]), in_sentence)
        # A bold value with a digit selects among a sentence's values, but must not drop "million" or "or 6".
        if bold_answer and not (answer and (bold_answer in answer or not re.search(r"\d", bold_answer))):
            return bold_answer
    return answer
