"""Reading the parts of a conversation that the protocols share, into the library's shapes."""

import re
from collections.abc import Iterable, Iterator

from jaxllm.server.fields import REQUIRED, Fields
from jaxllm.server.replies import Json
from jaxllm.text.tools import NAME

ROLES = ("system", "developer", "user", "assistant")


def turns(body: Fields, key: str) -> Iterator[Fields]:
    if not body.get(key, list, REQUIRED):
        body.refuse(key, "is empty")
    return body.each(key)


def text(fields: Fields, key: str, *types: str, default: str = REQUIRED) -> str:
    """Text that is given whole, or in parts of these types."""
    if isinstance(whole := fields.get(key, (str, list), default), str):
        return whole
    return "\n".join(_part(part, types) for part in fields.each(key))


def _part(part: Fields, types: tuple[str, ...]) -> str:
    part.one_of("type", types)
    part.get("logprobs", object)  # our own, sent back
    return part.get("text", str, REQUIRED)


def call(id: str, name: str, arguments: str | Json) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id: str, content: str) -> Json:
    return {"role": "tool", "content": content, "tool_call_id": id}


def named_tool(fields: Fields) -> Json:
    """The tool that `tool_choice` names, or one of those that it allows."""
    return {"type": "function", "function": {"name": fields.get("name", str, REQUIRED)}}


def tools_of_type(body: Fields, kind: str) -> Iterator[Fields]:
    """Skips the other types, such as web search, which a provider's own servers would run."""
    for tool in body.each("tools"):
        if (given := tool.get("type", str, kind)) == kind:
            yield tool
        else:
            tool.all()
            tool.pass_over(f"tools of the type {given!r:.80}")


def tools(functions: Iterable[Fields], schema_key: str = "parameters") -> list[Json]:
    """Checks each function, and lists it with its keys in the order that models learned."""
    by_name: dict[str, Json] = {}
    for function in functions:
        name = function.get("name", str, REQUIRED)
        if not re.fullmatch(NAME, name) or name in by_name:
            function.refuse("name", "must be unique, and 1 to 64 letters, digits, '_', '.' or '-'")
        details = {
            "name": name,
            "description": function.get("description", str),
            "parameters": function.get(schema_key, dict),
            "strict": function.get("strict", bool),
        }
        by_name[name] = {key: x for key, x in details.items() if x is not None}
    return [{"type": "function", "function": function} for function in by_name.values()]
