"""Parse a list or mapping stored as text in a cell: printed by JSON, Python, NumPy or PyTorch, or typed by hand.

No library parses all of these: Python's parser concatenates NumPy's `['a' 'b']`, and turns `\\times` into a tab.
"""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from prmbook.config.read_options import ReadOptions
from prmbook.errors import PrmbookError

MAX_DEPTH = 32

_CALL = r"(?:(?:np|numpy|torch)\.\w+|array|tensor|list)\("
_TOKEN = re.compile(
    rf"""\s*+(?:
      (?P<text>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
    | (?P<number>[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|inf(?:inity)?|nan))(?![\w.+-])
    | (?P<word>(?:np\.)?(?:true|false)_?|none|null)\b
    | (?P<call>{_CALL})
    | (?P<keyword>,\s*+(?:dtype|device)=[\w.'<:]++)
    | (?P<punctuation>\.\.\.|\S)
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_STRING_LIST_START = re.compile(
    rf"""\s*(?:(?:{_CALL}|\[)\s*){{1,8}}(?:['"‘“]|\]\s*\Z)|\s*\(\s*['"].*['"],?\s*\)\s*\Z""", re.S
)
_LIST_START = re.compile(rf"\s*(?:{_CALL})?[\[(]")

# Classifies what follows a backslash. A LaTeX command that starts with b, f, n, r or t is also a valid escape.
_BACKSLASH = re.compile(
    r"""\\(?:
      (?P<doubled>\\(?=[a-zA-Z(]))
    | [\\'"/]
    | (?P<command>[abfrv][a-zA-Z] | t(?:ext|imes|heta|frac|binom|riangle|ilde|herefore)
        | (?:t(?:anh?|au|op?|ag)|n(?:eq?(?=[ ]?[-\d\\])|eq|eg|abla|ot|otin|mid|[lg]eq?|ewline|onumber))(?![a-zA-Z]))
    | (?P<ambiguous>(?<=[ $({=]\\)n[eu](?![a-zA-Z.)]))
    | (?P<escape>[bfnrt] | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8} | x[0-9a-fA-F]{2})
    | (?P<no_escape>.)
    )""",
    re.VERBOSE | re.DOTALL,
)

# LaTeX commands whose first letter forms an escape. Prose never has these letters after a control character.
_LATEX_COMMAND = re.compile(
    r"""\\(?:
      b(?:eta|egin|oxed|inom|mod|ullet|ecause|old|ackslash|ig|race|mat|ar(?![a-z])|(?:f|m|ot)[ {])
    | f(?:rac|orall|box|lat|rown)
    | r(?:ight|ho|angle|floor|ceil|[vV]ert|brace|m[ {])
    | t(?:ext|imes|heta|frac|binom|riangle|ilde|herefore|ag\{|(?:anh?|au|op?)(?![a-zA-Z]))
    )""",
    re.VERBOSE,
)
_PYTHON_ESCAPE = re.compile(r"""\\(?:[\\'"bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})""")
_INLINE_MATH = re.compile(r"""\$[^$\s"][^$"]*+(?<!\s)\$""")


def is_list(cell: str) -> bool:
    return _LIST_START.match(cell) is not None


def is_list_of_texts(cell: str) -> bool:
    """Return whether `cell` starts like a list of strings, even a malformed one. `[0, 1] is closed` does not."""
    return _STRING_LIST_START.match(cell) is not None


def _has_evident_latex(cell: str, has_escapes: bool) -> bool:
    """Return whether `cell`, whose backslashes are all valid escapes, nonetheless contains unescaped LaTeX.

    `\\neq` and the like count only after a space or inside `$`, where no line ends, and only without `has_escapes`.
    """
    if _LATEX_COMMAND.search(cell):
        return True
    if has_escapes:
        return False
    has_math = any("\\n" in match[0] for match in _INLINE_MATH.finditer(cell))
    return has_math or re.search(r"[ ({=]\\n", cell) is not None


def _has_literal_backslashes(cell: str, options: ReadOptions) -> bool:
    """Return whether the backslashes in `cell` are literal: serializers escape LaTeX, and typed text does not."""
    if options.backslashes:
        return options.backslashes == "literal"
    examples: dict[str | None, str] = {}
    for match in _BACKSLASH.finditer(cell):
        examples.setdefault(match.lastgroup, cell[match.start() : match.start() + 8])
    literal = examples.get("command") or examples.get("no_escape")
    escaped = examples.get("doubled") or examples.get("escape")
    if "no_escape" not in examples and ("doubled" in examples or not _has_evident_latex(cell, "escape" in examples)):
        return False
    if literal and escaped:
        cause = f"it has both LaTeX with one backslash ({literal}) and escapes ({escaped})"
    elif "ambiguous" in examples and not literal and not escaped:
        cause = f"{examples['ambiguous']} may start with a LaTeX command or with a newline escape"
    else:
        return bool(literal)
    raise PrmbookError(f"{cause}. Set {options.format_setting('backslashes', 'literal')} or `escapes`")


def _parse_string(quoted: str, is_literal: bool) -> str:
    quote, inner = quoted[0], quoted[1:-1]
    if is_literal or "\\" not in inner:
        return inner.replace(f"\\{quote}", quote)
    if quote == '"':
        try:
            return json.loads(quoted, strict=False)  # only JSON joins surrogate pairs
        except ValueError:
            pass  # Python's repr also uses double quotes, for a string with an apostrophe
    return _PYTHON_ESCAPE.sub(lambda match: ast.literal_eval(f"'{match[0]}'"), inner)


class _CellParser:
    def __init__(self, cell: str, options: ReadOptions) -> None:
        self.cell, self.is_literal = cell, _has_literal_backslashes(cell, options)
        self.tokens: Iterator[re.Match[str]] = _TOKEN.finditer(cell)
        self.advance()

    def advance(self) -> None:
        for match in self.tokens:
            self.kind = match.lastgroup or ""
            if self.kind != "keyword":
                self.token, self.start = match[self.kind], match.start(self.kind)
                return
        self.kind, self.token, self.start = "end", "", len(self.cell)

    def build_error(self) -> PrmbookError:
        if self.kind == "end":
            return PrmbookError("it is truncated")
        if self.token == "...":
            return PrmbookError("it was printed with '...' in place of some values. Save it again as JSON Lines")
        return PrmbookError(f"check its quotes and commas near {self.cell[max(self.start - 12, 0) :][:30]!r}")

    def expect(self, token: str) -> None:
        if self.token != token:
            raise self.build_error()
        self.advance()

    def parse_value(self, depth: int) -> Any:
        kind, token = self.kind, self.token
        if depth > MAX_DEPTH:
            raise PrmbookError(f"it is nested over {MAX_DEPTH} levels deep")
        if kind in ("end", "punctuation") and token not in _CLOSERS:
            raise self.build_error()
        self.advance()
        if kind == "text":
            return _parse_string(token, self.is_literal)
        if kind == "number":
            return int(token) if re.fullmatch(r"[-+]?\d{1,300}", token) else float(token)
        if kind == "word":
            return _CONSTANTS[token.lower().removeprefix("np.").rstrip("_")]
        if kind == "call":
            inner = self.parse_value(depth + 1)
            self.expect(")")
            return inner
        items = self.parse_items(_CLOSERS[token], depth + 1)
        return dict(items) if token == "{" else items

    def parse_items(self, closer: str, depth: int) -> list[Any]:
        """Parse items separated all by commas or all by spaces. A mix indicates a decimal comma or a stray quote."""
        items, has_commas = [], None
        while self.token != closer:
            item = self.parse_value(depth)
            if closer == "}":
                self.expect(":")
                item = (str(item), self.parse_value(depth))
            items.append(item)
            if self.token == closer:
                break
            is_comma = self.token == ","
            if has_commas not in (None, is_comma) or not (is_comma or self.cell[self.start - 1].isspace()):
                raise self.build_error()
            has_commas = is_comma
            if is_comma:
                self.advance()
        if closer == ")" and has_commas is None:
            raise PrmbookError("a single value in parentheses is not a list. If it is negative, write a minus sign")
        self.advance()
        return items


def parse_cell(cell: str, options: ReadOptions) -> Any:
    parser = _CellParser(cell.strip(), options)
    value = parser.parse_value(0)
    parser.expect("")
    return value
