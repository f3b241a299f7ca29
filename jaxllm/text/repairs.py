"""For templates that insist on what the chat APIs let a client leave out."""

from collections.abc import Iterator

from jaxllm.text.calls.prompts import Turn
from jaxllm.text.tools import Tool

_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_BLANK_REPLY = {"role": "assistant", "content": " "}


def repairs(turns: list[Turn], tools: list[Tool]) -> Iterator[tuple[list[Turn], list[Tool]]]:
    """Versions of a conversation that a template has refused, the least changed first."""
    whole = [tool | {"function": _BLANK_FUNCTION | tool["function"]} for tool in tools]
    if whole != tools:
        yield turns, whole
    if (answered := list(_with_replies(turns))) != turns:
        yield answered, whole


def _with_replies(turns: list[Turn]) -> Iterator[Turn]:
    """Mistral's want text between two turns of the user's, which a reply that was cut may lack."""
    in_calls = False
    for turn in turns:
        if in_calls and turn["role"] == "user":
            yield _BLANK_REPLY
        in_calls = "tool_calls" in turn or turn["role"] == "tool"
        is_empty = turn["role"] == "assistant" and not turn["content"] and not in_calls
        yield turn | _BLANK_REPLY if is_empty else turn
