"""Messages as clients send them, checked and put in the one form that prompts are made from."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.errors import InputError, located
from jaxllm.text.template import Message, plain_data

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_BEFORE_KEY, _COLON = re.compile(r'\s*[{,]\s*(?=")'), re.compile(r"\s*:\s*")


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A copy in which content is text, a thought is `reasoning_content`, and arguments parsed."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message")
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f'message {number} must be an object whose "role" is text')
        with located(f"message {number}"):
            checked.append(plain_data(_message(message)))
    return checked


def _message(given: Message) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    thoughts = [message.pop(key, "") for key in REASONING_KEYS]
    content = message.get("content", "" if message["role"] == "assistant" else None)
    if isinstance(content, list):
        thoughts.append("".join(_texts(content, "thinking")))
        content = "\n".join(_texts(content, "text"))
    if not isinstance(content, str):
        raise InputError('it needs a "content" that is text or a list of parts')
    if not all(isinstance(thought, str) for thought in thoughts):
        raise InputError("its reasoning must be text")
    if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
        raise InputError('its "tool_calls" must be a list')
    rest = {"reasoning_content": max(thoughts, key=bool), "tool_calls": list(map(_call, calls))}
    return message | {"content": content} | {key: x for key, x in rest.items() if x}


def _texts(parts: list[Any], kind: str) -> list[str]:
    for part in parts:
        known = isinstance(part, Mapping) and part.get("type") in ("text", "thinking")
        if not known or not isinstance(part.get(part["type"]), str):
            raise InputError(f"a part of its content must be text, not {part!r:.60}")
    return [part[kind] for part in parts if part["type"] == kind]


def _call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            arguments = function.get("arguments") or {}
        case _:
            raise InputError(f"a tool call needs a function's name, not {call!r:.60}")
    if isinstance(arguments, str):
        try:
            arguments = _parsed(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            raise InputError(f"the arguments of the call to {name!r:.70} are not JSON") from None
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id") or "", "type": "function", "function": function}


def _parsed(arguments: str) -> Any:
    """Of a call that `max_tokens` cut off, the arguments that were complete."""
    if not arguments.startswith("{"):
        return json.loads(arguments)
    decode, complete, end = json.JSONDecoder().raw_decode, {}, 0
    with contextlib.suppress(ValueError, RecursionError):
        while before_key := _BEFORE_KEY.match(arguments, end):
            key, end = decode(arguments, before_key.end())
            if colon := _COLON.match(arguments, end):
                complete[key], end = decode(arguments, colon.end())
    return complete
