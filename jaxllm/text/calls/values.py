"""The grammar of arguments that are not one JSON object: pairs of a key and a value."""

import functools
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

from jaxllm.errors import InputError
from jaxllm.text import schema as schemas
from jaxllm.text.calls.branches import branches
from jaxllm.text.calls.lark import ANY, Lark, string
from jaxllm.text.calls.syntax import Pairs
from jaxllm.text.schema.document import Schema, get, required_keys

log = logging.getLogger("jaxllm")

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

MAX_VALUES = 4096  # that differ, in one tool; nested unions multiply them
_DEEPEST = 16  # What lies deeper is written as JSON.
_FREE_KEY = r"/[\p{L}\p{N}_][\p{L}\p{N}_.-]{0,63}/"
_STRING_LIMITS = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf"}
# These relate several values, which a grammar that is built value by value cannot do.
_JOINT = {
    *("$ref", "allOf", "not", "if", "enum", "const", "contains", "uniqueItems", "prefixItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_HARMLESS = {"propertyNames": {"type": "string"}, "uniqueItems": False, "minProperties": 0}


class PairGrammar:
    """For one tool. A value that its notation cannot hold to the schema is written as JSON."""

    def __init__(self, lark: Lark, pairs: Pairs, root: Schema, tool: str, strict: bool) -> None:
        self._lark, self._pairs, self._root = lark, pairs, root
        self._tool, self._strict = tool, strict
        self._values: dict[str, str] = {}
        self._depth = 0

    def arguments(self, middle: str) -> str:
        """All from the tool's name on."""
        fixed, pairs, alternatives = self._lark.fixed, self._pairs, []
        for part in branches(self._root, self._root):
            for keyword in sorted(self._joint(part)):
                _cannot_enforce(self._tool, keyword, self._strict)
            if members := self._members(part, self._pair, fixed(pairs.comma)):
                alternatives.append(f"{fixed(middle)} {members}")
            if not required_keys(part):
                alternatives.append(fixed(pairs.empty))
        return self._lark.rule(*alternatives)

    def _members(self, part: Schema, member: Callable[[str, Any], str], comma: str) -> str | None:
        """One member or more: in the schema's order, with the required ones first, or sorted."""
        lark, required = self._lark, required_keys(part)
        extra = part.get("additionalProperties", not get(part, "properties", dict))
        properties = get(part, "properties", dict)
        properties = properties | dict.fromkeys(sorted(required - {*properties}), extra or True)
        # Beside a free key, a known one is a terminal too, or the lexer would never end it.
        spelled = lark.fixed if extra is False else string
        rules = {key: member(spelled(key), x) for key, x in properties.items() if self._exists(x)}
        free = self._exists(extra) and member(self._free_key(properties), extra)
        orders = (
            [*rules],
            sorted(rules, key=lambda x: x not in required),
            sorted(rules, key=str.lower),
        )
        alternatives = []
        for order in orders:
            more = f"({comma} {free})*" if free else ""  # what may follow a member
            first = [f"{free} {more}"] if free else []
            for key in reversed(order):
                first = [f"{rules[key]} {more}", *([] if key in required else first)]
                more = lark.rule(f"({comma} {rules[key]}){'' if key in required else '?'} {more}")
            alternatives += first
        return lark.rule(*dict.fromkeys(alternatives)) if alternatives else None

    def _free_key(self, known: dict[str, Any]) -> str:
        return self._lark.terminal(" & ".join([_FREE_KEY, *(f"~{string(x)}" for x in known if x)]))

    def _pair(self, key: str, part: Any) -> str:
        lark, pairs = self._lark, self._pairs
        if pairs.quote:
            return lark.rule(f"{key} {self._assigned(self._value(part))}")
        alternatives = []
        for branch in branches(self._root, part):
            if branch["type"] != "string":
                alternatives.append(self._assigned(self._value(branch)))
                continue
            text = lark.ending_in(self._text(branch), pairs.close, bool(_STRING_LIMITS & {*branch}))
            alternatives.append(f"{lark.fixed(pairs.assign_string or pairs.assign)} {text}")
        return lark.rule(f"{key} {lark.rule(*alternatives)}")

    def _assigned(self, value: str) -> str:
        fixed = self._lark.fixed
        return f"{fixed(self._pairs.assign)} {value} {fixed(self._pairs.close)}"

    def _value(self, part: Any) -> str:
        """Its name is taken before it is defined, since a schema may refer to itself."""
        if (key := json.dumps(part)) not in self._values:
            if len(self._values) == MAX_VALUES:
                raise InputError(f"its arguments have more than {MAX_VALUES:,} kinds of value")
            self._values[key] = name = self._lark.reserve()
            self._depth += 1
            alternatives = [x for each in branches(self._root, part) for x in self._spellings(each)]
            self._depth -= 1
            self._lark.define(name, *alternatives)
        return self._values[key]

    def _spellings(self, part: Schema) -> Iterator[str]:
        kind = part["type"]
        as_json = self._pairs.notation == "json" or self._depth > _DEEPEST or self._joint(part)
        if kind == "string":
            yield from self._strings(part)
        elif kind in ("boolean", "null"):
            values = part.get("enum") or ([True, False] if kind == "boolean" else [None])
            yield from (string(write(x)) for x in values for write in (json.dumps, str))
        elif kind not in ("array", "object") or as_json:
            yield self._lark.rule(schemas.expression(self._root, part))
        elif kind == "array":
            items, least = part.get("items", True), int(part.get("minItems", 0))
            most = int(part["maxItems"]) - 1 if "maxItems" in part else ""
            if most != -1 and self._exists(items):
                item = self._value(items)
                yield f'"[" {item} ("," " "? {item}){{{max(least - 1, 0)},{most}}} "]"'
            if not least:
                yield '"[" "]"'
        else:
            if members := self._members(part, self._member, '"," " "?'):
                yield f'"{{" {members} "}}"'
            if not required_keys(part):
                yield '"{" "}"'

    def _member(self, key: str, part: Any) -> str:
        quotes = [""] if self._pairs.notation == "bare" else ['"\\""', '"\'"']
        return self._lark.rule(*(f'{x} {key} {x} ":" " "? {self._value(part)}' for x in quotes))

    def _strings(self, part: Schema) -> Iterator[str]:
        lark, text = self._lark, self._text(part)
        if self._pairs.notation == "bare":
            yield f"{lark.fixed(self._pairs.quote)} {lark.ending_in(text, self._pairs.quote)}"
            return
        for quote in "\"'":
            body = rf"({text} & /[^{quote}\\]*/)"
            if not _STRING_LIMITS & part.keys():  # Limits would apply to the escapes, not the text.
                body = rf"""/([^{quote}\\]|\\["'\\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*/"""
            yield lark.terminal(f"{string(quote)} {body} {string(quote)}")
        if _STRING_LIMITS & part.keys():
            yield lark.rule(schemas.expression(self._root, part))

    def _text(self, part: Schema) -> str:
        text = schemas.string_terminal(self._root, part)
        for keyword in sorted(part.keys() & ({"not", "if"} if text else _JOINT)):
            _cannot_enforce(self._tool, keyword, self._strict)
        return text or ANY

    def _exists(self, part: Any) -> bool:
        """Whether any value could satisfy it."""
        return any(branches(self._root, part))

    def _joint(self, part: Schema) -> set[str]:
        keys = {key for key in _JOINT & part.keys() if part[key] != _HARMLESS.get(key, ...)}
        return keys | {"items"} if get(part, "items", list) else keys  # a tuple, in older drafts


@functools.lru_cache(1024)  # An agent sends the same tools again and again, and needs one notice.
def _cannot_enforce(tool: str, keyword: str, strict: bool) -> None:
    complaint = f"cannot enforce {keyword} in this model's syntax for calls"
    if strict:
        raise InputError(complaint)
    log.warning(f"tool {tool}: {complaint}; going on without, as the tool is not strict")
