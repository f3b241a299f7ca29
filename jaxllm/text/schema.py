"""JSON Schema, prepared for llguidance.

Every change narrows the schema, so whatever is generated satisfies the one that the user gave.
"""

import json
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

from jaxllm.errors import InputError

MAX_NESTING = 64
MAX_SUBSCHEMAS = 5_000
MAX_ITEMS = 10_000
MAX_PATTERN = 8_192
MAX_NUMBER = 2**53 - 1  # llguidance holds numbers as float64.

Schema = dict[str, Any]

_WHITESPACE = r" |\n{1,2}[ \t]{0,20}"
_SHORT_ESCAPES = 'bfnrt\\"'
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LISTS_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_SINGLE_SCHEMAS = ("items", "additionalItems", "additionalProperties")
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref", "enum", "const"}
_SHAPES = {
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties"),
    *("prefixItems", "items", "minItems", "maxItems"),
}


def to_lark(source: str, *, close: bool = True) -> str:
    """A Lark grammar for a schema given as JSON text.

    With `close`, objects and tuples hold only what they list, unless the schema says otherwise.
    """
    root = _load(source)
    schemas = list(_subschemas(root))
    if len(schemas) > MAX_SUBSCHEMAS:
        _fail(f"it has more than {MAX_SUBSCHEMAS:,} subschemas")
    # Closing one part of an intersection would shut out what the other parts require.
    close = close and not any(map(_intersects, schemas))
    for schema in schemas:
        _prepare(schema)
        if close:
            _close(schema)
    unicode_escapes = not any(map(_has_extra_keys, schemas))
    root["x-guidance"] = {
        "whitespace_pattern": _WHITESPACE,
        "json_allowed_escapes": _SHORT_ESCAPES + ("u" if unicode_escapes else ""),
        "json_allow_general_unicode_escapes": unicode_escapes,
    }
    return f"start: %json {json.dumps(root)}"


def _load(source: str) -> Schema:
    try:
        root = json.loads(source, parse_constant=lambda name: _fail(f"{name} is not JSON"))
    except InputError:
        raise
    except ValueError as error:
        _fail(f"it is not JSON: {error}")
    except RecursionError:
        _fail(f"it is nested more than {MAX_NESTING} deep")
    if any(depth > MAX_NESTING for _, depth in _values(root)):
        _fail(f"it is nested more than {MAX_NESTING} deep")
    if root is True:
        return {}
    return root if isinstance(root, dict) else _fail("it must be a JSON object")


def _values(root: Any) -> Iterator[tuple[Any, int]]:
    pending = [(root, 0)]
    while pending:
        value, depth = pending.pop()
        yield value, depth
        if isinstance(value, dict | list):
            inner = value.values() if isinstance(value, dict) else value
            pending += ((item, depth + 1) for item in inner)


def _subschemas(root: Schema) -> Iterator[Schema]:
    seen: set[int] = set()
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        pending.append(_target(root, _get(schema, "$ref", str)))
        pending += (schema.get(key) for key in _SINGLE_SCHEMAS)
        pending += (inner for key in _LISTS_OF_SCHEMAS for inner in _get(schema, key, list))
        pending += (inner for key in _MAPS_OF_SCHEMAS for inner in _get(schema, key, dict).values())


def _target(root: Schema, reference: str) -> Any:
    """What a JSON pointer names, which need not be under `$defs`."""
    target: Any = root
    for step in unquote(reference).split("/")[1:] if reference.startswith("#/") else ():
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _prepare(schema: Schema) -> None:
    """Refuse or repair what llguidance would take without enforcing it."""
    schema.pop("$schema", None)  # Under an older draft it skips the newer keywords.
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    patterns = [_get(schema, "pattern", str), *_get(schema, "patternProperties", dict)]
    if max(map(len, patterns)) > MAX_PATTERN:
        _fail(f"a pattern is longer than {MAX_PATTERN:,} characters")
    for key in ("minItems", "maxItems"):
        if _get(schema, key, int | float) > MAX_ITEMS:
            _fail(f"{key} is above {MAX_ITEMS:,}")
    for sign, keys in ((1, ("maximum", "exclusiveMaximum")), (-1, ("minimum", "exclusiveMinimum"))):
        for key in keys:
            if sign * _get(schema, key, int | float) > MAX_NUMBER:
                schema[key] = sign * MAX_NUMBER
    for key in ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        for value, _ in _values(schema.get(key)):
            if isinstance(value, int | float) and abs(value) > MAX_NUMBER:
                _fail(f"{key} holds a number beyond 2^53, which cannot be enforced exactly")

    required = _required(schema)
    closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if _get(schema, "minProperties", int | float) > max(1, len(required)) and not closed:
        _fail("minProperties above 1 cannot be enforced on free keys, which may repeat")
    if properties := _get(schema, "properties", dict):
        schema["properties"] = dict(sorted(properties.items(), key=lambda p: p[0] not in required))


def _intersects(schema: Schema) -> bool:
    combiners = len(_COMBINERS & schema.keys())
    shaped = bool(_SHAPES & schema.keys())
    return combiners + shaped > 1 or len(_get(schema, "allOf", list)) > 1


def _close(schema: Schema) -> None:
    properties = _get(schema, "properties", dict)
    wants_more = "patternProperties" in schema or not _required(schema) <= properties.keys()
    if properties and not wants_more:
        schema.setdefault("additionalProperties", False)
    length = len(_get(schema, "prefixItems", list))
    if length and not {"items", "minItems", "maxItems"} & schema.keys():
        schema.update(items=False, minItems=length)


def _has_extra_keys(schema: Schema) -> bool:
    r"""Whether `"\u0061"` could pass for another key than `"a"`, and evade its schema."""
    named = bool(_get(schema, "properties", dict))
    return "patternProperties" in schema or (
        named and schema.get("additionalProperties") is not False
    )


def _required(schema: Schema) -> set[str]:
    return {name for name in _get(schema, "required", list) if isinstance(name, str)}


def _get(schema: Schema, key: str, kind: Any) -> Any:
    """A keyword's value, or an empty one. llguidance reports values of the wrong type."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind() if isinstance(kind, type) else 0


def _fail(cause: str) -> NoReturn:
    raise InputError(f"bad JSON schema: {cause}") from None
