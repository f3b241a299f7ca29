"""OpenAI's messages and tools, checked and put as chat templates expect them."""

import json
import re
from typing import Any, NamedTuple

from jaxllm.server.fields import REQUIRED, Fields
from jaxllm.server.settings import MAX_TOOLS
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tool_calls import NAME

_ROLES = ("system", "developer", "user", "assistant", "tool")
_NOT_VARIABLES = {"self", "messages", "tools", "add_generation_prompt", "range"}


class Tools(NamedTuple):
    offered: list[dict[str, Any]]  # what the prompt lists
    allowed: dict[str, dict[str, Any]]  # the schema of each that may be called
    required: bool
    parallel: bool | None  # None leaves it to the template


def read_messages(body: Fields) -> list[dict[str, Any]]:
    if not body.get("messages", list, REQUIRED):
        body.refuse("messages", "is empty")
    return [_message(message) for message in body.each("messages")]


def read_tools(body: Fields) -> Tools:
    if len(body.get("tools", list, [])) > MAX_TOOLS:
        body.refuse("tools", f"holds more than {MAX_TOOLS} tools")
    schemas: dict[str, dict[str, Any]] = {}
    for tool in body.each("tools"):
        tool.one_of("type", ("function",))
        function = tool.inner("function")
        name = function.get("name", str, REQUIRED)
        if not re.fullmatch(NAME, name) or name in schemas:
            function.refuse("name", "must be unique, and 1 to 64 letters, digits, '_', '.' or '-'")
        function.get("description", str)
        parameters = function.inner("parameters", {"properties": {}})
        parameters.one_of("type", ("object",), "object")
        schema = function.values.get("parameters") or {"properties": {}}
        closed = {"additionalProperties": False} if schema.get("properties") == {} else {}
        schemas[name] = closed | schema | {"type": "object"}

    parallel = body.get("parallel_tool_calls", bool)
    if isinstance(body.get("tool_choice", (str, dict)), dict):
        choice = body.inner("tool_choice")
        choice.one_of("type", ("function",))
        name = choice.inner("function").get("name", str, REQUIRED)
        if name not in schemas:
            body.refuse("tool_choice", f"names {name!r:.70}, which is not among the tools")
        return Tools(body.values["tools"], {name: schemas[name]}, required=True, parallel=False)
    mode = body.one_of("tool_choice", ("none", "auto", "required"), "auto")
    if mode == "required" and not schemas:
        body.refuse("tool_choice", "requires a call, but there are no tools")
    if mode == "none" or not schemas:
        return Tools([], {}, required=False, parallel=False)
    return Tools(body.values["tools"], schemas, mode == "required", parallel)


def template_variables(body: Fields, tokenizer: Tokenizer) -> dict[str, Any]:
    variables = body.inner("chat_template_kwargs", {})
    # A variable such as `bos_token` is trusted to hold a control token.
    for name in variables.values.keys() & {*_NOT_VARIABLES, *tokenizer.special_tokens}:
        variables.refuse(name, "cannot be set")
    return variables.all()


def _message(fields: Fields) -> dict[str, Any]:
    role = fields.one_of("role", _ROLES)
    message: dict[str, Any] = {"role": "system" if role == "developer" else role}
    content = fields.get("content", (str, list), "" if role == "assistant" else REQUIRED)
    if isinstance(content, list):
        content = "\n".join(map(_text_part, fields.each("content")))
    message["content"] = content
    for name in ("name", "tool_call_id", "reasoning_content"):
        if text := fields.get(name, str):
            message[name] = text
    if calls := [_call(call) for call in fields.each("tool_calls")]:
        message["tool_calls"] = calls
    return message


def _text_part(part: Fields) -> str:
    part.one_of("type", ("text",))
    return part.get("text", str, REQUIRED)


def _call(call: Fields) -> dict[str, Any]:
    function = call.inner("function")
    arguments = function.get("arguments", (str, dict), {})
    if isinstance(arguments, str):  # templates take them as an object
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            function.refuse("arguments", "is not JSON")
    return {
        "id": call.get("id", str, ""),
        "type": "function",
        "function": {"name": function.get("name", str, REQUIRED), "arguments": arguments},
    }
