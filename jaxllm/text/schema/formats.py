"""String formats as patterns.

Each allows only what both its standard and Pydantic read, and bounds its runs of digits, in which
a model could otherwise go on for ever.
"""

from collections.abc import Iterable


def _any(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _units(letters: str) -> str:
    """One or more neighbouring units of a duration."""
    rest = f"(?:[0-9]{{1,6}}{letters[-1]})"
    runs = [rest]
    for letter in letters[-2::-1]:
        runs.append(f"(?:[0-9]{{1,6}}{letter}{runs[-1]}?)")
    return _any(*runs)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(extra: str) -> str:
    """The bits that pad the last character are zero."""
    digit = f"[A-Za-z0-9{extra}]"
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _numbers(values: Iterable[int]) -> str:
    return _any(*map(str, values))


def _ipv4_network(bits: int) -> str:
    """Those after the prefix are zero."""
    kept = (min(max(bits - start, 0), 8) for start in range(0, 32, 8))
    bytes = (_BYTE if x == 8 else _numbers(range(0, 256, 256 >> x)) for x in kept)
    return r"\.".join(bytes) + f"/{bits}"


_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = _any(
    f"{_YEAR}-(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])",
    f"{_YEAR}-(?:0[13-9]|1[0-2])-(?:29|30)",
    f"{_YEAR}-(?:0[13578]|1[02])-31",
    f"(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29",
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:[zZ]|[+-]{_CLOCK})"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = _any(
    f"{_GROUP}(?::{_GROUP}){{7}}",
    f"::(?:{_GROUP}(?::{_GROUP}){{0,6}})?",
    *(f"(?:{_GROUP}:){{{n}}}(?::|(?::{_GROUP}){{1,{7 - n}}})" for n in range(1, 7)),
    f"(?:{_GROUP}:){{7}}:",
)
_IP = {
    "address": (_IPV4, _IPV6),
    "interface": (f"{_IPV4}/{_numbers(range(33))}", f"{_IPV6}/{_numbers(range(129))}"),
    "network": (
        _any(*map(_ipv4_network, range(33))),
        _any("::/0", *(f"(?:{_GROUP}:){{{n}}}:/{16 * n}" for n in range(1, 8)), f"{_IPV6}/128"),
    ),
}
_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]"
_DOMAIN = r"(?:[A-Za-z0-9](?:-?[A-Za-z0-9]){0,31}\.){1,4}[A-Za-z]{2,24}"
_EMAIL = rf"{_ATOM}(?:\.?{_ATOM}){{0,63}}@{_DOMAIN}"
_PATH = r"(?:[A-Za-z0-9._~!$&'()*+,;=@-]|%[0-9A-F]{2})"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,59}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,3}}"
_AFTER_HOST = rf"(?:/(?:{_PATH}|:)+)*/?(?:\?(?:{_PATH}|[/:?])*)?(?:#(?:{_PATH}|[/:?])*)?"
_URI = f"[a-z][a-z0-9+]*:(?://(?:{_HOST}(?::[0-9]{{1,5}})?)?|{_PATH}+){_AFTER_HOST}"
# The part of the syntax that Python, JavaScript and Rust share, with groups one deep.
_REPEAT = r"(?:[*+?]\??|\{[0-9],?\}|\{[01],[1-9][0-9]?\})?"
_ESCAPE = r"\\[dDsSwWnrt\\^$.|?*+()\[\]{}/-]"
_SET = rf"\[\^?(?:a-[fz]|A-[FZ]|[01]-9|[A-Za-z0-9_ .,:;@#%+/=!?*]|{_ESCAPE})+-?\]"
_TERM = rf"(?:(?:[^\\^$|?*+()\[\]{{}}\x00-\x1f]|{_ESCAPE}|{_SET}){_REPEAT}|[|^$]|\\b)"

PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": "P"
    + _any(f"{_units('YMD')}(?:T{_units('HMS')})?", f"T{_units('HMS')}", _units("W")),
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": f"(?:[A-Za-z]+ ){{1,4}}<{_EMAIL}>|{_EMAIL}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},
    "base64": _base64("+/"),
    "byte": _base64("+/"),
    "base64url": _base64("_-"),
    "jwt": r"eyJ[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]*",
    "fraction": "-?[0-9]{1,16}(?:/[1-9][0-9]{0,15})?",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    **{f"ipvany{kind}": _any(*both) for kind, both in _IP.items()},
    **{f"ipv4{kind}": _IP[kind][0] for kind in ("interface", "network")},
    **{f"ipv6{kind}": _IP[kind][1] for kind in ("interface", "network")},
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "regex": rf"(?:{_TERM}|\((?:\?:)?{_TERM}*\){_REPEAT})*",
    **dict.fromkeys(("hostname", "idn-hostname"), _HOST),
    **dict.fromkeys(("uri", "url", "iri", "multi-host-uri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), f"{_URI}|/?{_PATH}*{_AFTER_HOST}"),
}
# Where a schema is written for llguidance, it has these itself, and allows their rarer forms too.
BUILT_IN = ("uri", "hostname", "ipv6")
# These say what a string is for, or how a number is stored. Any text will do.
FREE = {
    *("path", "file-path", "directory-path", "binary", "password", "unknown", ""),
    *("int32", "int64", "float", "double"),
}
