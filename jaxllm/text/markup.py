"""Marked text: text in which a control token differs from the characters that spell it.

The marks are lone surrogates, which no checked input and no decoded output can hold.
"""

import re

_BEFORE, _AFTER = "\udc00", "\udc01"
# Where the spelling of a tool call has the call's id, and its number.
ID, INDEX = "\udc02", "\udc03"

CONTROL = f"{_BEFORE}[^{_AFTER}]*{_AFTER}"
TAG = rf"{CONTROL}|<[^<>]*>|\[/?[A-Z_]+\]"


def control(spelling: str) -> str:
    return f"{_BEFORE}{spelling}{_AFTER}"


def plain(marked: str) -> str:
    return marked.replace(_BEFORE, "").replace(_AFTER, "")


def split(marked: str) -> list[str]:
    """Texts, and between them the spellings of the control tokens."""
    return re.split(f"{_BEFORE}([^{_AFTER}]*){_AFTER}", marked)


def edges(text: str) -> tuple[str, str, str]:
    """The white space before, the rest, and the white space after."""
    return text.partition(core) if (core := text.strip()) else (text, "", "")


def shared_start(a: str, b: str) -> str:
    """The longest start of both that cuts no tag in two."""
    return "".join(_shared(_atoms(a), _atoms(b)))


def shared_end(a: str, b: str) -> str:
    return "".join(_shared(_atoms(a)[::-1], _atoms(b)[::-1])[::-1])


def _atoms(marked: str) -> list[str]:
    return re.findall(f"(?s){TAG}|.", marked)


def _shared(a: list[str], b: list[str]) -> list[str]:
    pairs = enumerate(zip(a, b, strict=False))
    return a[: next((index for index, (x, y) in pairs if x != y), len(b))]
