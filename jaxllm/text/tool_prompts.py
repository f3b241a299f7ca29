"""Tools in a prompt: in the chat template's own words if it has any, else in ours."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from jaxllm.errors import InputError
from jaxllm.text.prefix import common_prefix
from jaxllm.text.template import ChatTemplate, Message
from jaxllm.text.tool_calls import NAME, CallSyntax

_OWN_SYNTAX = CallSyntax('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n")
_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write its name and its arguments like this:
{example}
You will then be told its result. If no tool is needed, answer in plain text."""


class ToolTemplate:
    """A chat template that takes tools, calls and their results, whether or not it knew them."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        native = _native_syntax(template)
        self.is_native = native is not None
        self.syntax = native or _OWN_SYNTAX
        self._instructor = "system" if _shows_system_prompt(template) else "user"

    @classmethod
    @functools.lru_cache(4)
    def of(cls, template: ChatTemplate) -> "ToolTemplate":
        return cls(template)

    def encode(
        self, messages: Sequence[Message], tools: Sequence[Any], /, **variables: Any
    ) -> list[int]:
        if self.is_native:
            return self._template.encode(messages, tools=list(tools) or None, **variables)
        turns = _in_plain_turns(messages, tools, self._instructor)
        return self._template.encode(turns, **variables)


def _in_plain_turns(
    messages: Sequence[Message], tools: Sequence[Any], instructor: str
) -> list[Message]:
    """Tools are explained in a first turn, whose role is `instructor`."""
    turns: list[tuple[Message, list[str]]] = []
    after_result = False
    for message in messages:
        texts = [message["content"]]
        for call in message.get("tool_calls", ()):
            texts.append(_OWN_SYNTAX.write(call["function"]["name"], call["function"]["arguments"]))
        if is_result := message["role"] == "tool":
            texts = [f"The tool's result: {message['content']}"]
            message = {"role": "user"}
        if after_result and message["role"] == "user":  # some templates insist on taking turns
            turns[-1][1].extend(texts)
        else:
            turns.append((message, texts))
        after_result = is_result
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = _OWN_SYNTAX.write("NAME", {"ARGUMENT": "VALUE"})
        if turns[0][0]["role"] != instructor:
            turns.insert(0, ({"role": instructor}, []))
        turns[0][1].append(_INSTRUCTIONS.format(tools=listed, example=example))
    return [
        {name: x for name, x in message.items() if name != "tool_calls"}
        | {"content": "\n".join(filter(None, texts))}
        for message, texts in turns
    ]


def _shows_system_prompt(template: ChatTemplate) -> bool:
    messages = [{"role": "system", "content": "probe_text"}, {"role": "user", "content": "?"}]
    try:
        return "probe_text" in template.render(messages)
    except InputError:
        return False


def _native_syntax(template: ChatTemplate) -> CallSyntax | None:
    """Learns how a template spells calls, by comparing a turn that makes some with one of text."""
    name, arguments = "probe_tool", {"probe_key": "probe_value"}
    properties = {"probe_key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["probe_key"]}
    function = {"name": name, "description": "A probe.", "parameters": parameters}
    call = {
        "id": "probe0000",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    user = {"role": "user", "content": "?"}

    def render(**reply: Any) -> str:
        messages = [user, {"role": "assistant", **reply}, user]
        return template.render(messages, tools=[{"type": "function", "function": function}])

    def spelling(count: int) -> str:
        try:
            plain, calling = render(content="\u00a7"), render(content="", tool_calls=[call] * count)
        except InputError:
            return ""
        if name not in plain:  # it does not list the tools
            return ""
        start = common_prefix(plain, calling)
        end = common_prefix(plain[start:][::-1], calling[start:][::-1])
        text = calling[start : len(calling) - end]
        # A grammar allows no control token, so it could not follow a spelling that needs one.
        return "" if any(x in text for x in template.tokenizer.special_ids) else text.strip()

    one = spelling(1)
    parts = re.fullmatch(f"(?s)(.+?){name}(.+?){re.escape(json.dumps(arguments))}(.*)", one)
    if not parts or re.match(NAME, parts[2]):
        return None
    two = re.fullmatch(rf"{re.escape(one)}(\s*){re.escape(one)}", spelling(2))
    return CallSyntax(parts[1], parts[2], parts[3], two[1] if two else None)
