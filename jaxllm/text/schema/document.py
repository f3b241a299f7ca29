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

_DEFINITIONS = ("$defs", "definitions")
_MAPS = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies")
# The keywords that hold schemas, by the type of value that they concern.
_INNER = {
    "object": (*_MAPS[2:], "additionalProperties", "unevaluatedProperties"),
    "array": ("prefixItems", "items", "additionalItems", "unevaluatedItems", "contains"),
}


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
    """`root` and all that it holds or refers to; with `unused`, also those that no value meets."""
    found: dict[int, Schema] = {}
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        pending.append(_target(root, get(schema, "$ref", str)))
        keys = ["allOf", "anyOf", "oneOf", *(_DEFINITIONS if unused else ())]
        keys += (key for kind in _INNER if unused or kind in types(schema) for key in _INNER[kind])
        for key in filter(schema.__contains__, keys):
            inner = [*get(schema, key, dict).values()] if key in _MAPS else schema[key]
            pending += inner if isinstance(inner, list) else [inner]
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
    named = get(schema, "type", list) or [schema.get("type")]
    return set(named) if all(x in TYPES for x in named) else set(TYPES)


def constants(schema: Schema, root: Schema) -> list[Any] | None:
    """The values to which a schema is confined, if it lists them."""
    if "const" in schema or isinstance(schema.get("enum"), list):
        return [schema["const"]] if "const" in schema else schema["enum"]
    if types(schema) <= {"boolean", "null"}:
        return [True, False, None]
    branches = get(schema, "anyOf", list) or get(schema, "oneOf", list)
    listed = [constants(resolved(root, x) | {"anyOf": 0, "oneOf": 0}, root) for x in branches]
    return [x for each in listed for x in each or ()] if listed and None not in listed else None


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
