"""The parts of a chat reply: a thought, content, and tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Delta(NamedTuple):
    """More of one part. A "call" begins a tool call, and its `text` is the tool's name."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    call: int | None = None  # the index of the tool call that it belongs to
    id: str | None = None  # of the call that it begins


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON text, which is incomplete if the reply was cut off


@dataclass(frozen=True)
class ReplyFormat:
    pass


class ChatPrompt(NamedTuple):
    text: str
    tokens: list[int]
    reply: ReplyFormat | None  # None if the reply can only be plain text


def gather(deltas: Iterable[Delta]) -> tuple[str | None, str, list[ToolCall]]:
    """The reasoning, the content and the calls that these deltas add up to."""
    deltas = list(deltas)

    def joined(kind: str, call: int | None = None) -> str:
        return "".join(x.text for x in deltas if x.kind == kind and x.call == call)

    begun = (x for x in deltas if x.kind == "call")
    calls = [ToolCall(x.id or "", x.text, joined("arguments", x.call)) for x in begun]
    return joined("reasoning") or None, joined("content"), calls
