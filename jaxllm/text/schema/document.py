"""Reading a JSON Schema, and finding its parts."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

from jaxllm.errors import InputError

MAX_NESTING = 64
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
ANNOTATIONS = ("title", "description", "default", "examples", "$comment", "deprecated")

Schema = dict[str, Any]

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_LISTS_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_SINGLE_SCHEMAS = (
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties"),
)


def load(source: str) -> Schema:
    try:
        root = json.loads(source, parse_constant=lambda name: fail(f"{name} is not JSON"))
    except InputError:
        raise
    except ValueError as error:
        fail(f"it is not JSON: {error}")
    except RecursionError:
        fail(f"it is nested more than {MAX_NESTING} deep")
    if any(depth > MAX_NESTING for _, depth in values(root)):
        fail(f"it is nested more than {MAX_NESTING} deep")
    if root is True:
        return {}
    return root if isinstance(root, dict) else fail("it must be a JSON object")


def values(root: Any) -> Iterator[tuple[Any, int]]:
    pending = [(root, 0)]
    while pending:
        value, depth = pending.pop()
        yield value, depth
        if isinstance(value, dict | list):
            inner = value.values() if isinstance(value, dict) else value
            pending += ((item, depth + 1) for item in inner)


def subschemas(root: Schema, *, unused: bool = False) -> list[Schema]:
    """`root` and all that it holds or refers to; with `unused`, every definition too."""
    maps = (*_MAPS_OF_SCHEMAS, *(("$defs", "definitions") if unused else ()))
    found: dict[int, Schema] = {}
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending.append(_target(root, get(schema, "$ref", str)))
            pending += (schema.get(key) for key in _SINGLE_SCHEMAS)
            pending += (inner for key in _LISTS_OF_SCHEMAS for inner in get(schema, key, list))
            pending += (inner for key in maps for inner in get(schema, key, dict).values())
    return list(found.values())


def resolved(root: Schema, schema: Any) -> Schema:
    """A schema together with what it refers to. Keywords that both have keep the `$ref`."""
    schema = schema if isinstance(schema, dict) else {} if schema else {"enum": []}
    for _ in range(MAX_NESTING):
        own = {key: x for key, x in schema.items() if key not in ("$ref", *ANNOTATIONS)}
        other = _target(root, schema["$ref"]) if get(schema, "$ref", str) else None
        if not isinstance(other, dict) or own.keys() & other.keys():
            break
        schema = own | other
    return {key: x for key, x in schema.items() if key not in ANNOTATIONS}


def types(schema: Schema) -> set[str]:
    """The kinds of value that `type` allows."""
    named = get(schema, "type", list) or [get(schema, "type", str)]
    return {x for x in named if isinstance(x, str) and x} or set(TYPES)


def _target(root: Schema, reference: str) -> Any:
    """What a JSON pointer names, which need not be under `$defs`."""
    target: Any = root
    for step in unquote(reference).split("/")[1:] if reference.startswith("#/") else ():
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def required_keys(schema: Schema) -> set[str]:
    return {name for name in get(schema, "required", list) if isinstance(name, str)}


def get(schema: Schema, key: str, kind: Any) -> Any:
    """A keyword's value, or an empty one. llguidance reports values of the wrong type."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind() if isinstance(kind, type) else 0


def fail(cause: str) -> NoReturn:
    raise InputError(f"bad JSON schema: {cause}") from None
