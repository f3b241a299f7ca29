"""Numbers as models and spreadsheets write them, read exactly."""

import re
import unicodedata
from fractions import Fraction

MAX_DIGITS = 300

_DECIMAL = r"(?:[0-9]+(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
NUMBER = re.compile(
    rf"""(?<![0-9])(?P<sign>-?)[$€£¥₹]?  # the dash of 16-3 is no sign
    (?:(?P<whole>[0-9]+)\ (?=[0-9]+/[0-9]))?  # of 1 1/2
    (?P<digits>{_DECIMAL})
    (?:\ ?/\ ?(?P<divisor>-?{_DECIMAL})
      |[eE](?P<exponent>[-+]?[0-9]+)
      |\ ?(?:[x\u00d7*·]|\\times|\\cdot)\ ?10\^\{{?(?P<tens>[-+]?[0-9]+)}}?
      |\^\{{?(?P<power>[-+]?[0-9]+)}}?)?
    (?:\ (?P<scale>thousand|million|billion|trillion)\b)?""",
    re.VERBOSE,
)
_SCALES = {None: 0, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_PART = r"\s*(?:\{\s*(-?[0-9.,]+)\s*}|([0-9]))"
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[\u2212\u2013]", "-"),
        (r"^- (?=[0-9.]+$)", "-"),
        (r"\\!|\\(?=[$%])", ""),
        (r"(?<=[0-9])(?:\{,}|\\[, ]| (?=000)|[\u00a0\u2009\u202f])(?=[0-9]{3}(?![0-9]))", ","),
        (r"(?<=[0-9]) ?(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
        (rf"\\[dt]?frac{_PART}{_PART}", r"\1\2/\3\4"),
        (r"[¼-¾⅐-⅞]", lambda x: unicodedata.normalize("NFKC", x[0]).replace("\u2044", "/")),
    ]
]
_UNIT_POWER = re.compile(r"(?<=[a-zA-Z}])\^\{?-?[0-9]}?")  # of cm^2
_BEFORE_IRRATIONAL = re.compile(r" ?(?:\\?(?:pi\b|sqrt)|[π√])")
_OPERATOR = r"\ ?(?:[-+*/\u00d7÷]|\\times|\\cdot|\\div)\ ?"
_FUNCTION = r"\\(?:[dt]?(?:frac|binom)|overline|ln|log|sin|cos|tan|exp|lfloor|lceil|sqrt)"
_BEFORE_OPERAND = re.compile(
    rf"(?:[0-9)]!?{_OPERATOR}\$?|{_FUNCTION}[ _{{(\[]{{0,2}}|[\]}}]\{{|[0-9]_\{{?)\Z"
)
_AFTER_OPERAND = re.compile(
    rf"""!?(?:{_OPERATOR}|\ x\ )(?:\$?[0-9(√π]|\\(?!text))
    |\.\\overline|[inxy]\b|\^\{{?[a-z]\b
    |_[{{0-9]  # a base
    |!+(?:\$|\\[)\]])  # a factorial: outside a formula, it is an exclamation""",
    re.VERBOSE,
)
_SMALL = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
).split()
_NUMBER_WORD = re.compile(
    rf"\b(?:{'|'.join(_SMALL)}|(?:thir|for|fif|six|seven|eigh|nine)ty|minus|negative|half"
    r"|(?:hundred|thousand|\w+illion|dozen|third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th)s?)\b"
)


def respelled(text: str) -> str:
    """With LaTeX's and Unicode's ways to write a number turned into those that `NUMBER` reads."""
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return text


def numbers_in(text: str) -> list[re.Match[str]]:
    return list(NUMBER.finditer(_UNIT_POWER.sub("", respelled(text))))


def is_operand(number: re.Match[str]) -> bool:
    """Whether it is only a part of a formula, as both numbers of 9 * 2 are."""
    text, (start, end) = number.string, number.span()
    before = _BEFORE_OPERAND.search(text, max(start - 12, 0), start)
    return bool(before or _AFTER_OPERAND.match(text, end))


def number_in_words(text: str) -> int | None:
    """Up to twenty, if it is the only such word. "One", often no number, must stand alone."""
    words = _NUMBER_WORD.findall(text := text.lower())
    if (
        len(words) != 1
        or words[0] not in _SMALL
        or (words == ["one"] and text.strip("*.") != "one")
    ):
        return None
    return _SMALL.index(words[0])


def lone_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    number = NUMBER.fullmatch(respelled(text).removesuffix("."))
    return value_of(number) if number else None


def value_of(number: re.Match[str]) -> Fraction | None:
    """None for what has no rational value, as 1/0 or the 2 of 2π, or has too many digits."""
    text, (start, end) = number.string, number.span()
    if text.endswith(("sqrt{", "sqrt(", "√"), 0, start) or _BEFORE_IRRATIONAL.match(text, end):
        return None
    if len(number[0]) > MAX_DIGITS:
        return None
    tens = int(number["exponent"] or number["tens"] or 0) + _SCALES[number["scale"]]
    power = int(number["power"] or 1)
    if abs(tens) + len(number["digits"]) * abs(power) > MAX_DIGITS:
        return None
    digits, divisor = (Fraction((number[x] or "1").replace(",", "")) for x in ("digits", "divisor"))
    if not divisor or (not digits and power < 0):
        return None
    value = (int(number["whole"] or 0) + digits**power / divisor) * Fraction(10) ** tens
    return -value if number["sign"] else value


def spelled(value: Fraction) -> str:
    """One spelling for each value: a decimal if that ends, or else a fraction."""
    places = value.denominator.bit_length()
    if (scaled := abs(value) * 10**places).denominator > 1 or places > 4 * MAX_DIGITS:
        return str(value)
    whole, rest = divmod(int(scaled), 10**places)
    return f"{'-' * (value < 0)}{whole}.{rest:0{places}}".rstrip("0").rstrip(".")
