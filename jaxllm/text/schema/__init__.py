"""JSON Schema, prepared for llguidance.

Every change narrows the schema, so whatever is generated satisfies the one that the user gave.
Only `prepared` widens one, for a tool that is not strict, and it says so.
"""

import json
import logging
from functools import lru_cache
from itertools import accumulate
from typing import Any

from jaxllm.errors import InputError, located
from jaxllm.text import parsers
from jaxllm.text.schema import keywords, strings
from jaxllm.text.schema.document import (
    Schema,
    constants,
    fail,
    get,
    load,
    required_keys,
    resolved,
    subschemas,
    values,
)
from jaxllm.text.schema.strings import MAX_PATTERN as MAX_PATTERN

MAX_SUBSCHEMAS = 5_000
MAX_WRITTEN_OUT = 1 << 22  # characters, roughly; rules that repeat a subschema multiply when nested

log = logging.getLogger("jaxllm")

_WHITESPACE = r" |\n{1,2}[ \t]{0,20}"
_SHORT_ESCAPES = 'bfnrt\\"'
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref", "enum", "const"}
_SHAPES = {
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties"),
    *("prefixItems", "items", "minItems", "maxItems"),
}
_OVERLAYS = {"contains", "dependentSchemas", "dependencies"}


def to_lark(source: str, *, close: bool = True) -> str:
    """A Lark grammar for a schema given as JSON text.

    With `close`, objects and tuples hold only what they list, unless the schema says otherwise.
    """
    root = load(source)
    schemas = subschemas(root, unused=True)
    if len(schemas) > MAX_SUBSCHEMAS:
        fail(f"it has more than {MAX_SUBSCHEMAS:,} subschemas")
    # Closing one part of an intersection would shut out what the other parts require.
    close = close and not any(map(_intersects, schemas))
    for _, keyword, why in _rewrite(root):
        fail(_cannot(keyword, why))
    if any(size > MAX_WRITTEN_OUT for size in accumulate(_size(x) for x, _ in values(root))):
        fail("it is too large once keywords such as minContains are written out")
    for schema in schemas:
        _put_required_first(schema)
        if close:
            _close(schema)
    unicode_escapes = not any(map(_has_extra_keys, subschemas(root, unused=True)))
    root["x-guidance"] = {
        "whitespace_pattern": _WHITESPACE,
        "json_allowed_escapes": _SHORT_ESCAPES + ("u" if unicode_escapes else ""),
        "json_allow_general_unicode_escapes": unicode_escapes,
    }
    return f"start: %json {json.dumps(root)}"


def prepared(schema: Any, *, tool: str, strict: bool) -> Schema:
    """A tool's schema, checked. Unless it is strict, what cannot be enforced is left out."""
    with located(f"tool {tool}"):
        return load(_prepared(source_of(schema), tool, strict))


def expression(schema: Schema, part: Any = None, *, close: bool = True) -> str:
    """The right side of a Lark rule for a schema, or for the `part` of it that is one parameter."""
    source = json.dumps(schema if part is None else _with_definitions(part, schema))
    return to_lark(source, close=close).removeprefix("start: ")


def string_terminal(schema: Schema, part: Any) -> str | None:
    """A Lark terminal for a parameter written without quotes, if it is simply a string."""
    part = resolved(schema, part)
    if (listed := constants(part, schema)) is not None:
        texts = [json.dumps(x, ensure_ascii=False) for x in listed if isinstance(x, str)]
        return f"({' | '.join(texts)})" if 0 < len(texts) == len(listed) else None
    branches = [resolved(schema, x) for x in get(part, "allOf", list)]
    if part.get("type") != "string" or any(_COMBINERS & x.keys() for x in branches):
        return None
    if (_COMBINERS - {"allOf"}) & part.keys():
        return None
    try:
        patterns = [x for each in (part, *branches) for x in strings.of_string(each)]
    except strings.Unenforceable:  # It can still be written as JSON.
        return None
    return f"({strings.terminal(patterns)})"


def source_of(schema: Any) -> str:
    try:
        return json.dumps(schema)
    except (TypeError, ValueError, RecursionError) as error:
        fail(str(error))


def _with_definitions(part: Any, whole: Schema) -> Schema:
    """A part of a schema as a schema of its own, in which each `$ref` still has its target."""
    part = part if isinstance(part, dict) else {"allOf": [part]}
    if '"$ref"' not in json.dumps(part):
        return part
    inner = {key: x for key, x in whole.items() if key != "$id"}
    own: Schema = json.loads(json.dumps(part | {"$defs": {"whole": inner}}))
    for each, _ in values(own):
        if isinstance(each, dict) and get(each, "$ref", str).startswith("#"):
            each["$ref"] = "#/$defs/whole" + each["$ref"][1:]
    return own


@lru_cache(1024)  # An agent sends the same tools with every request, and needs each notice once.
def _prepared(source: str, tool: str, strict: bool) -> str:
    root, notices = load(source), set()
    if not strict:
        originals = subschemas(root)
        for index, keyword, why in _rewrite(load(source)):
            del originals[index][keyword]
            if keyword == "patternProperties":  # The keys that it described are extra ones now.
                originals[index]["additionalProperties"] = True
            notices.add(_cannot(keyword, why))
    cause = _fault(root)
    if cause and cause.startswith("oneOf") and not strict:
        for each in subschemas(root):
            if "oneOf" in each:
                other = {"anyOf": each.pop("oneOf")}
                each |= {"allOf": [*get(each, "allOf", list), other]} if "anyOf" in each else other
        notices.add(_cannot("oneOf", "its branches may overlap"))
        cause = _fault(root)
    if cause and strict:
        fail(cause)
    if cause:
        root, notices = {"type": "object"}, {_cannot("its schema", cause)}
    for notice in sorted(notices):
        log.warning("tool %s: %s; going on without, as the tool is not strict", tool, notice)
    return json.dumps(root)


def _fault(root: Schema) -> str | None:
    source = json.dumps(root)
    # Closing objects can make branches that overlap look exclusive.
    ways = (False, True) if "oneOf" in source else (True,)
    try:
        return next(filter(None, (parsers.fault(to_lark(source, close=x)) for x in ways)), None)
    except InputError as error:
        return str(error).removeprefix("bad JSON schema: ")


def _rewrite(root: Schema) -> list[tuple[int, str, str]]:
    """Each keyword that was left out, with the number of its subschema, and the reason."""
    schemas = subschemas(root)
    # Every rule reads the schema as it was written, so none is applied before all have run.
    changes = [keywords.translate(schema, root) for schema in schemas]
    for schema, change in zip(schemas, changes, strict=True):
        for keyword in change.replaced:
            del schema[keyword]
        # Added, not merged in, since a `$ref` may point to any part of this schema. They come
        # last, since the first to name a property decides its place.
        if change.implied:
            implied = [*get(schema, "allOf", list), *change.implied]
            schema.pop("allOf", None)
            schema["allOf"] = implied
    return [(index, *x) for index, change in enumerate(changes) for x in change.lost.items()]


def _size(value: Any) -> int:
    """About the characters of a value in JSON, without those of the values in it."""
    texts = value if isinstance(value, dict) else [value] if isinstance(value, str) else []
    return 16 + sum(map(len, texts))


def _cannot(keyword: str, why: str) -> str:
    return f"cannot enforce {keyword}" + (f" ({why})" if why else "")


def _intersects(schema: Schema) -> bool:
    combiners = len(_COMBINERS & schema.keys())
    shaped = bool(_SHAPES & schema.keys())
    several = len(get(schema, "allOf", list)) > 1
    return combiners + shaped > 1 or several or bool(_OVERLAYS & schema.keys())


def _put_required_first(schema: Schema) -> None:
    required = required_keys(schema)
    if properties := get(schema, "properties", dict):
        schema["properties"] = dict(sorted(properties.items(), key=lambda p: p[0] not in required))


def _close(schema: Schema) -> None:
    properties = get(schema, "properties", dict)
    wants_more = "patternProperties" in schema or not required_keys(schema) <= properties.keys()
    if properties and not wants_more:
        schema.setdefault("additionalProperties", False)
    length = len(get(schema, "prefixItems", list))
    if length and not {"items", "minItems", "maxItems"} & schema.keys():
        schema.update(items=False, minItems=length)


def _has_extra_keys(schema: Schema) -> bool:
    r"""Whether `"\u0061"` could pass for another key than `"a"`, and evade its schema."""
    named = bool(get(schema, "properties", dict))
    return "patternProperties" in schema or (
        named and schema.get("additionalProperties") is not False
    )
