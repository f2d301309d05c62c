"""The words that may follow a number: modifiers that change its value, and units of measurement."""

import re

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
SCALES |= {"billion": 10**9, "bn": 10**9, "trillion": 10**12, "quadrillion": 10**15}

# Words that change the value of the preceding number, so they are never dropped like a counted noun ("eggs").
MODIFIERS = re.compile(
    r"\b(?:squared|cubed|factorial|half|halves|thirds|mil|grand|(?:four|fif|six|seven|eigh|nin|ten)ths|"
    r"(?:hundred|thousand|[mb]illion)ths?|repeating|recurring|plus|minus|or|not|than|mod|modulo|"
    rf"(?:{'|'.join(SCALES)})s?)\b",
    re.IGNORECASE,
)

CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}

# Each entry lists a unit's spellings. Plurals and SI prefixes are added below.
_METRIC = "m metre meter|g gram|s second sec|L l litre liter|J joule|W watt|N newton|Pa pascal|Hz hertz|V volt|"
_METRIC += "A amp ampere|mol mole|eV electronvolt|ohm|cal calorie|Wh|K kelvin"
_OTHER = "inch in inches|ft foot feet|yd yard|mi mile|lb pound|oz ounce|ton tonne|gal gallon|quart|pint|cup|acre|"
_OTHER += "ha hectare|min minute|h hr hour|day|week|month|yr year|degree deg|rad radian|Celsius C celsius|"
_OTHER += "Fahrenheit F fahrenheit|dollar USD|cent|euro EUR|yen|rupee|AM am|PM pm|BC BCE|AD CE|north|south|east|west"
_OTHER += "|decade|century centuries|atm|bar|psi|byte|kB KB kilobyte|MB megabyte|GB gigabyte|TB terabyte"
_PREFIXES = {"": "", "n": "nano", "μ": "micro", "m": "milli", "c": "centi", "d": "deci", "k": "kilo", "M": "mega"}
_PREFIXES |= {"G": "giga"}
_POWERS = {"square": "2", "sq": "2", "cubic": "3", "cu": "3"}


def _build_unit_table() -> dict[str, str]:
    names = {"per": "/", "/": "/", "mph": "mi / h", "kph": "km / h", "kmph": "km / h", "cc": "cm 3"}
    for entry in _METRIC.split("|"):
        spellings = entry.split()
        for symbol, prefix in _PREFIXES.items():
            for name in spellings:
                names[symbol + name] = names[prefix + name] = symbol + spellings[0]
    for entry in _OTHER.split("|"):
        spellings = entry.split()
        names |= dict.fromkeys(spellings, spellings[0])
    return names


_UNITS = _build_unit_table()


def _look_up_unit(word: str) -> str | None:
    if word in _UNITS or len(word) < 3:  # case-sensitive: mW is not MW
        return _UNITS.get(word) or (_UNITS.get(word.lower()) if len(word) == 2 else None)
    return _UNITS.get(word.lower().removesuffix("s"))


def is_unit(word: str) -> bool:
    """Return whether `word`, such as `cm`, `square` or `km/h`, is part of a unit of measurement."""
    first = re.split(r"[/^²³]", word)[0]  # up to a slash or an exponent
    return first in _POWERS or _look_up_unit(first) is not None


def find_leading_unit(text: str) -> str:
    """Return the scale, percent sign or unit at the start of `text`, which follows a number."""
    plain = re.sub(r"\\(?:text|mathrm|[()\],; ])|[{}$*]", "", text.partition("\n")[0])  # without markup
    words: list[str] = []
    for word in re.split(r"[.,;:]", plain)[0].split():  # up to the first punctuation mark
        is_scale = word in SCALES or word in {"%", r"\%", "percent"}
        is_exponent = words and re.fullmatch(r"\^-?\d", word)
        if word in {"in", "A", "am"} or not (is_scale or is_unit(word) or is_exponent):
            break
        words.append(word)
    return re.sub(r" ?\b(?:per|square|cubic)$", "", " ".join(words))  # drop an incomplete unit


def normalize_unit(text: str) -> str:
    """Return the canonical spelling of a unit (`cm 2` for `square centimetres`), or "" for a counted noun."""
    names: list[str] = []
    power = ""
    text = re.sub(r"\bin (?=[A-Za-z])", "", text)  # the "in" of "in total" is not an inch
    for word in re.findall(r"[^\W\d]+|-?\d|/", text):  # words, exponents and slashes
        if word in _POWERS:
            power = _POWERS[word]
        elif name := _look_up_unit(word):
            names += [name, power]
            power = ""
        elif names and word[-1].isdigit():
            names.append(word)
    unit = " ".join(filter(None, names))
    if unit.startswith("/"):  # eggs per day
        return ""
    unit = re.sub(r"^(dollar|euro|cent|yen|rupee) .*", r"\1", unit)  # drop a price's "per hour", often omitted
    unit = re.sub(r"(\w+) -(\d)", r"/ \1 \2", unit).removesuffix(" 1").removesuffix(" /")  # "s -1" becomes "/ s"
    return re.sub(r"^degree (?=[CFK])", "", unit)  # "degree Celsius" becomes "Celsius"
