"""Tools and the choice among them, as OpenAI's chat API gives them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxllm.errors import InputError
from jaxllm.text import schema

MAX_TOOLS = 128
NAME = r"[A-Za-z0-9_.-]{1,64}"

Tool = dict[str, Any]


class Choice(NamedTuple):
    allowed: list[Tool]
    required: bool
    single: bool = False


def checked_tools(tools: Sequence[Any]) -> list[Tool]:
    """A copy in plain JSON, key for key. A tool may also be given as its function alone."""
    if len(tools) > MAX_TOOLS:
        raise InputError(f"tools holds more than {MAX_TOOLS} tools")
    try:
        tools = json.loads(json.dumps(tools, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"tools must be JSON: {error}") from None
    checked: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        if not isinstance(tool, dict) or tool.get("type", "function") != "function":
            raise InputError(f'{where} must be an object whose type is "function"')
        function = tool.get("function", {key: x for key, x in tool.items() if key != "type"})
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not re.fullmatch(NAME, name) or name in checked:
            raise InputError(f"{where} needs a unique name of 1 to 64 letters, digits, _, . or -")
        given = {key: x for key, x in function.items() if x is not None}
        for key, kind in ("description", str), ("strict", bool), ("parameters", dict):
            if not isinstance(given.get(key, kind()), kind):
                raise InputError(f"the {key} of {where} cannot be {function[key]!r:.40}")
        if given.get("parameters", {}).get("type", "object") != "object":
            raise InputError(f'the parameters of {where} must have the type "object"')
        is_whole = "type" in tool and "function" in tool
        checked[name] = tool if is_whole else {"type": "function", "function": function}
    return list(checked.values())


def without_nulls(tools: list[Tool]) -> list[Tool]:
    return [
        tool | {"function": {key: x for key, x in tool["function"].items() if x is not None}}
        for tool in tools
    ]


def enforced_schema(tool: Tool) -> dict[str, Any]:
    """What the grammar holds a tool's arguments to. One that lists none takes none."""
    function = tool["function"]
    given = function.get("parameters") or {"properties": {}}
    closed = {"additionalProperties": False} if given.get("properties") == {} else {}
    whole = closed | given | {"type": "object"}
    return schema.prepared(whole, tool=function["name"], strict=bool(function.get("strict")))


def choose(tools: Sequence[Tool], choice: str | Mapping[str, Any] | None) -> Choice:
    """What a `tool_choice` leaves of the tools."""
    match choice:
        case "none":
            return Choice([], required=False)
        case "required" if not tools:
            raise InputError("tool_choice requires a call, but there are no tools")
        case None | "auto" | "required":
            return Choice(list(tools), choice == "required")
        case {"type": "function"}:
            return Choice([_named(tools, choice)], required=True, single=True)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
            named = [_named(tools, entry) for entry in listed]
            return choose([tool for tool in tools if tool in named], mode)
    raise InputError(
        'tool_choice must be "none", "auto", "required", a function or allowed_tools, '
        f"not {choice!r:.60}"
    )


def _named(tools: Sequence[Tool], entry: Any) -> Tool:
    match entry:
        case {"function": {"name": name}} | {"name": name}:
            for tool in tools:
                if tool["function"]["name"] == name:
                    return tool
            raise InputError(f"tool_choice names {name!r:.70}, which is not among the tools")
    raise InputError(f"tool_choice needs a function's name, not {entry!r:.60}")
