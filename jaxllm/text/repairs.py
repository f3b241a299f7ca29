"""For templates that take less than the chat APIs let a client send."""

import itertools
from collections.abc import Iterator

from jaxllm.text.calls.prompts import Turn
from jaxllm.text.tools import Tool, without_nulls

_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_BLANK_REPLY = {"role": "assistant", "content": " "}


def repairs(turns: list[Turn], tools: list[Tool]) -> Iterator[tuple[list[Turn], list[Tool]]]:
    """Versions of a conversation that a template has refused, the least changed first."""
    whole = [x | {"function": _BLANK_FUNCTION | x["function"]} for x in without_nulls(tools)]
    others = [whole] if whole != tools else []
    yield from ((turns, x) for x in others)
    for mend in with_one_system, _with_users_joined, _with_replies:
        if (mended := list(mend(turns))) != turns:
            turns = mended
            yield from ((turns, x) for x in (tools, *others))


def with_one_system(turns: list[Turn]) -> Iterator[Turn]:
    """Later ones become the user's. They stay in place, so that the cache before them is kept."""
    leading = list(itertools.takewhile(lambda x: x["role"] == "system", turns))
    if leading:
        yield _joined(leading)
    for turn in turns[len(leading) :]:
        yield turn | {"role": "user"} if turn["role"] == "system" else turn


def _with_users_joined(turns: list[Turn]) -> Iterator[Turn]:
    for role, run in itertools.groupby(turns, lambda x: x["role"]):
        alike = list(run)
        yield from [_joined(alike)] if role == "user" else alike


def _joined(turns: list[Turn]) -> Turn:
    return turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns)}


def _with_replies(turns: list[Turn]) -> Iterator[Turn]:
    """Mistral's want text between two turns of the user's, which a reply that was cut may lack."""
    in_calls = False
    for turn in turns:
        if in_calls and turn["role"] == "user":
            yield _BLANK_REPLY
        in_calls = "tool_calls" in turn or turn["role"] == "tool"
        is_empty = turn["role"] == "assistant" and not turn["content"] and not in_calls
        yield turn | _BLANK_REPLY if is_empty else turn
