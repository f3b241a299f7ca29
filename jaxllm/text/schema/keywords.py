"""The keywords that llguidance lacks, or would take without enforcing them.

A rule returns schemas that llguidance does enforce, and that together imply its keyword. That is
none at all if the keyword excludes nothing.
"""

import itertools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxllm.text.schema import formats, strings
from jaxllm.text.schema.document import (
    TYPES,
    Schema,
    constants,
    get,
    required_keys,
    resolved,
    subschemas,
    types,
    values,
)
from jaxllm.text.schema.strings import Unenforceable

MAX_ITEMS = 10_000
MAX_NUMBER = 2**53 - 1  # llguidance holds numbers as float64.
MAX_SETS = 256  # arrays that are listed one by one, to enforce `uniqueItems`

Rule = Callable[[Schema, Schema], list[Any] | None]  # of a schema and its root; None keeps it

_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}
_DECIMAL = "^(?!^[-+.]*$)"
_SIGNS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}


class Translation(NamedTuple):
    replaced: list[str]  # keywords to remove
    implied: list[Any]  # schemas to add in their place
    lost: dict[str, str]  # those of the keywords that are not enforced, each with the reason


def translate(schema: Schema, root: Schema) -> Translation:
    """How to put one subschema in llguidance's terms."""
    result = Translation([], [], {})
    for keyword, (kind, rule) in _RULES.items():
        if keyword in schema:
            try:
                simpler = rule(schema, root) if not kind or kind in types(schema) else []
            except Unenforceable as error:
                simpler, result.lost[keyword] = [], str(error)
            if simpler is not None:
                result.replaced.append(keyword)
                result.implied.extend(simpler)
    return result


def _type(schema: Schema, root: Schema) -> None:
    for name in schema["type"] if isinstance(schema["type"], list) else [schema["type"]]:
        if name not in TYPES:
            raise Unenforceable(f"{name!r:.40} is not a type")


def _pattern(schema: Schema, root: Schema) -> list[Any] | None:
    if not isinstance(schema["pattern"], str):
        raise Unenforceable("it is not text")
    if schema["pattern"].startswith(_DECIMAL) and _has_number_beside(schema, root):
        return [False]
    patterns = strings.of_pattern(schema)
    return None if patterns == [schema["pattern"]] else [{"pattern": x} for x in patterns]


def _has_number_beside(schema: Schema, root: Schema) -> bool:
    """Pydantic lets a `Decimal` be a number, or text under a look-ahead. The number will do."""
    unions = (get(x, "anyOf", list) for x in subschemas(root))
    own: list[Any] = next((union for union in unions if any(x is schema for x in union)), [])
    return any(isinstance(x, dict) and x.get("type") == "number" for x in own)


def _format(schema: Schema, root: Schema) -> list[Any] | None:
    if not isinstance(schema["format"], str):
        raise Unenforceable("it is not text")
    if schema["format"] in formats.BUILT_IN:
        return None
    return [{"pattern": x} for x in strings.of_format(schema)]


def _pattern_properties(schema: Schema, root: Schema) -> None:
    for pattern in get(schema, "patternProperties", dict):
        strings.checked(pattern)


def _property_names(schema: Schema, root: Schema) -> list[Any]:
    names = resolved(root, schema["propertyNames"])
    if "string" not in types(names):
        raise Unenforceable("a key is always a string")
    if (listed := constants(names, root)) is not None:
        branches = (resolved(root, x) for x in get(names, "anyOf", list))
        if any(x.keys() - {"type", "const", "enum", "anyOf"} for x in (names, *branches)):
            raise Unenforceable
        keys = {"properties": {x: True for x in listed if isinstance(x, str)}}
    elif names.keys() - {"type", "pattern", "format", "minLength", "maxLength"}:
        raise Unenforceable
    elif patterns := strings.of_string(names):
        keys = {"patternProperties": {strings.strictest(patterns): True}}
    else:
        return []
    return [keys | {"additionalProperties": False}]


def _min_properties(schema: Schema, root: Schema) -> None:
    closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if (
        get(schema, "minProperties", int | float) > max(1, len(required_keys(schema)))
        and not closed
    ):
        raise Unenforceable("it is above 1, and free keys may repeat")


def _dependencies(keyword: str) -> Rule:
    def rule(schema: Schema, root: Schema) -> list[Any]:
        needs = get(schema, keyword, dict).items()
        return [
            {"anyOf": [{"properties": {key: False}}, {"required": x} if isinstance(x, list) else x]}
            for key, x in needs
            if x not in ([], {}, True)
        ]

    return rule


def _unevaluated(keyword: str, rest: str, *named: str) -> Rule:
    def rule(schema: Schema, root: Schema) -> list[Any]:
        if not resolved(root, schema[keyword]) or isinstance(schema.get(rest), dict | bool):
            return []
        if {rest, *_COMBINERS} & schema.keys():
            raise Unenforceable
        return [{key: schema[key] for key in named if key in schema} | {rest: schema[keyword]}]

    return rule


def _unique_items(schema: Schema, root: Schema) -> list[Any]:
    most = schema["maxItems"] if type(schema.get("maxItems")) is int else math.inf
    if not schema["uniqueItems"] or most <= 1:
        return []
    listed = constants(resolved(root, schema.get("items", True)), root)
    if listed is not None and "prefixItems" not in schema:
        items = list({_identity(x): x for x in listed}.values())
        sizes = range(int(get(schema, "minItems", int | float)), int(min(most, len(items))) + 1)
        for choose in (itertools.permutations, itertools.combinations):
            sets = itertools.chain.from_iterable(choose(items, size) for size in sizes)
            if len(first := list(itertools.islice(sets, MAX_SETS + 1))) <= MAX_SETS:
                others = {"type": [x for x in TYPES if x != "array"]}
                return [{"anyOf": [{"enum": [list(x) for x in first]}, others]}]
    raise Unenforceable("its items have too many possible values")


def _identity(value: Any) -> str:
    """To a schema 1 and 1.0 are equal, and `true` is neither."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def _contains(schema: Schema, root: Schema) -> list[Any]:
    """The items that match come first."""
    count = get(schema, "minContains", int) if "minContains" in schema else 1
    if "maxContains" in schema or count > MAX_ITEMS:
        raise Unenforceable("it has a maxContains, or too large a minContains")
    return [{"prefixItems": [schema["contains"]] * count, "minItems": count}] if count > 0 else []


def _not(schema: Schema, root: Schema) -> list[Any]:
    excluded = resolved(root, schema["not"])
    listed = constants(excluded, root)
    if listed == []:
        return []
    if excluded.keys() <= {"type"}:
        numeric = {"integer", "number"} if types(excluded) & {"integer", "number"} else set()
        others = [x for x in TYPES if x not in types(excluded) | numeric]
        return [{"type": others} if others else False]
    if excluded.keys() == {"required"} and types(schema) == {"object"}:
        return [
            {
                "anyOf": [{"properties": {key: False}} for key in sorted(required_keys(excluded))]
                or [False]
            }
        ]
    if listed is not None and (own := constants(schema, root)) is not None:
        return [{"enum": [x for x in own if _identity(x) not in map(_identity, listed)]}]
    raise Unenforceable


def _if(schema: Schema, root: Schema) -> list[Any]:
    if any(resolved(root, schema.get(key, True)) for key in ("then", "else")):
        raise Unenforceable
    return []


def _item_count(keyword: str) -> Rule:
    def rule(schema: Schema, root: Schema) -> list[Any] | None:
        if get(schema, keyword, int | float) <= MAX_ITEMS:
            return None
        if keyword == "minItems":
            raise Unenforceable(f"it is above {MAX_ITEMS:,}")
        return [{keyword: MAX_ITEMS}]

    return rule


def _numbers(keyword: str) -> Rule:
    def rule(schema: Schema, root: Schema) -> list[Any] | None:
        sign = _SIGNS.get(keyword, 0)
        if sign * get(schema, keyword, int | float) > MAX_NUMBER:
            return [{keyword: sign * MAX_NUMBER}]
        numbers = (x for x, _ in values(schema[keyword]) if isinstance(x, int | float))
        if any(abs(x) > MAX_NUMBER for x in numbers):
            raise Unenforceable("it holds a number beyond 2^53")
        return None

    return rule


def _nothing(schema: Schema, root: Schema) -> list[Any]:
    return []


# Each with the one type of value that it concerns, if there is one.
_RULES: dict[str, tuple[str | None, Rule]] = {
    "$schema": (None, _nothing),  # Under an older draft llguidance skips the newer keywords.
    "type": (None, _type),
    "not": (None, _not),
    "if": (None, _if),
    **dict.fromkeys(("then", "else", "minContains", "maxContains"), (None, _nothing)),
    **{x: (None, _numbers(x)) for x in ("const", "enum", *_SIGNS)},
    "pattern": ("string", _pattern),
    "format": ("string", _format),
    "patternProperties": ("object", _pattern_properties),
    "propertyNames": ("object", _property_names),
    "minProperties": ("object", _min_properties),
    **{
        x: ("object", _dependencies(x))
        for x in ("dependentRequired", "dependentSchemas", "dependencies")
    },
    "unevaluatedProperties": (
        "object",
        _unevaluated(
            "unevaluatedProperties", "additionalProperties", "properties", "patternProperties"
        ),
    ),
    "unevaluatedItems": ("array", _unevaluated("unevaluatedItems", "items", "prefixItems")),
    "uniqueItems": ("array", _unique_items),
    "contains": ("array", _contains),
    **{x: ("array", _item_count(x)) for x in ("minItems", "maxItems")},
}
