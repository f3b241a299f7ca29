"""A schema as alternatives of one type each, for syntaxes where the type sets the spelling."""

import json
from collections.abc import Iterator
from typing import Any

from jaxllm.errors import InputError
from jaxllm.text.schema.document import Schema, get, required_keys, resolved

MAX_BRANCHES = 1024
TYPE_NAMES: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")


def branches(root: Schema, part: Any) -> Iterator[Schema]:
    """Of a `part` of the schema `root`, which `schema.prepared` has checked."""
    pending, seen = [resolved(root, part)], set()
    while pending:
        each = pending.pop(0)
        if (key := json.dumps(each)) in seen or each.get("not") in ({}, True):
            continue
        seen.add(key)
        if len(seen) > MAX_BRANCHES:
            raise InputError(f"a value has more than {MAX_BRANCHES:,} alternatives")
        if keyword := next((x for x in ("anyOf", "oneOf") if x in each), None):
            rest = {name: x for name, x in each.items() if name != keyword}
            pending += (_both(rest, resolved(root, x)) for x in get(each, keyword, list))
        elif "const" in each or "enum" in each:
            values = [each["const"]] if "const" in each else get(each, "enum", list)
            for kind in dict.fromkeys(map(type, values)):
                yield {"type": TYPE_NAMES[kind], "enum": [x for x in values if type(x) is kind]}
        else:
            given = each.get("type") or ("object" if "properties" in each else _ANY_TYPE)
            yield from (each | {"type": x} for x in ([given] if isinstance(given, str) else given))


def _both(a: Schema, b: Schema) -> Schema:
    """What the two say differently about one thing is kept apart, in `allOf`."""
    both, mine, theirs = a | b, get(a, "properties", dict), get(b, "properties", dict)
    if mine and theirs:
        shared = {x: {"allOf": [mine[x], theirs[x]]} for x in mine if x in theirs}
        both["properties"] = mine | theirs | shared
    if "required" in both:
        both["required"] = sorted(required_keys(a) | required_keys(b))
    merged = ("properties", "required")
    lost = {name: x for name, x in a.items() if name not in merged and x != both[name]}
    return both | {"allOf": [*get(both, "allOf", list), lost]} if lost else both
