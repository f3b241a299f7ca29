"""What a schema asks of a string, as patterns that llguidance can match."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from jaxllm.text import parsers
from jaxllm.text.schema import formats
from jaxllm.text.schema.document import Schema, get

MAX_PATTERN = 8_192

_ANYTHING = "(?s:.*)"
_TOKEN = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]|.")
# Parts of zod's patterns. Each look-ahead forbids only what the format beside it does too.
_IMPLIED = {
    "email": {r"^(?!\.)(?!.*\.\.)": "^"},
    "duration": {r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)": r"^P(?:(\d+W)|", r"?(T(?=\d)": "?(T"},
}
_SECONDS = r":[0-5]\d(?:\.\d"  # zod gives some times no format, and their fractions no end


class Unenforceable(Exception):
    """A keyword asks for more than a grammar can check. The message, if any, says why."""


def of_pattern(schema: Schema) -> list[str]:
    """Patterns without look-around, of which a string must contain each."""
    pattern = schema["pattern"].replace(_SECONDS + "+", _SECONDS + "{1,9}")
    for part, plain in _IMPLIED.get(get(schema, "format", str), {}).items():
        pattern = pattern.replace(part, plain)
    patterns = []
    while pattern.startswith("^(?=") and len(_branches(pattern)) == 1:
        end = next((at for at, token, depth in _scan(pattern) if token == ")" and not depth), 0)
        if not end or pattern[end + 1 : end + 2] in tuple("?*{"):
            break
        patterns += ["|".join("^" + x.removeprefix("^") for x in _branches(pattern[4:end]))]
        pattern = "^" + pattern[end + 1 :]
    return [checked(x) for x in (*patterns, pattern)]


def of_format(schema: Schema) -> list[str]:
    """The same for `format`."""
    name = schema["format"]
    if name in formats.PATTERNS:
        return [f"^(?:{formats.PATTERNS[name]})$"]
    # zod names each of its checks as a format, and gives the check itself as a pattern.
    beside = (schema, *(x for x in get(schema, "allOf", list) if isinstance(x, dict)))
    if name in formats.FREE or any("pattern" in x for x in beside):
        return []
    raise Unenforceable(f"{name!r:.40} is not a known format")


def of_string(schema: Schema) -> list[str]:
    """The same for `pattern`, `format` and the lengths together."""
    patterns = of_pattern(schema) if get(schema, "pattern", str) else []
    patterns += of_format(schema) if get(schema, "format", str) else []
    if {"minLength", "maxLength"} & schema.keys():
        low, high = schema.get("minLength", 0), schema.get("maxLength", "")
        patterns.append(checked(f"^(?s:.){{{low},{high}}}$"))
    return patterns


def strictest(patterns: list[str]) -> str:
    """The one that implies all the others."""
    for pattern in patterns:
        others = terminal([x for x in patterns if x != pattern])
        lark = f'start: EXCESS "."\nEXCESS: {terminal([pattern])} & ~({others})'
        if len(patterns) == 1 or parsers.fault(lark) == parsers.NO_MATCH:
            return pattern
    raise Unenforceable("keys can be held to only one of a pattern, a format and a length")


def terminal(patterns: list[str]) -> str:
    """Lark for the texts that contain every pattern."""
    import llguidance

    def whole(branch: str) -> str:
        tokens = _TOKEN.findall(branch)
        head = "" if tokens[:1] == ["^"] else _ANYTHING
        tail = "" if tokens[-1:] == ["$"] else _ANYTHING
        return head + "".join(tokens[not head : len(tokens) - (not tail)]) + tail or "(?:)"

    regexes = ("|".join(map(whole, _branches(x))) for x in patterns or [""])
    return " & ".join(f"/{llguidance.regex_to_lark(x, 'dw')}/" for x in regexes)


@lru_cache(1024)
def checked(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN:
        raise Unenforceable(f"it is longer than {MAX_PATTERN:,} characters")
    if cause := parsers.fault(f"start: %json {json.dumps({'pattern': pattern})}"):
        raise Unenforceable(cause)
    return pattern


def _scan(pattern: str) -> Iterator[tuple[int, str, int]]:
    """Each token's place and text, and the number of groups that are open after it."""
    depth = 0
    for match in _TOKEN.finditer(pattern):
        depth += (match[0] == "(") - (match[0] == ")")
        yield match.start(), match[0], depth


def _branches(pattern: str) -> list[str]:
    bars = [at for at, token, depth in _scan(pattern) if token == "|" and not depth]
    return [pattern[a + 1 : b] for a, b in zip([-1, *bars], [*bars, None], strict=True)]
