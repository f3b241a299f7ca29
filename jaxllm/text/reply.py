"""The parts of a chat reply: a thought, content, and tool calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from jaxllm.text import markup
from jaxllm.text.calls.syntax import CallSyntax, Pairs
from jaxllm.text.reasoning import Thought
from jaxllm.text.tools import Tool

# At the start a thought may open. After it comes the answer, which is content or calls.
Place = Literal["start", "thought", "after", "content"]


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
    """What may follow a prompt. It gives both the reply's grammar and its reader."""

    thought: Thought | None
    place: Place  # where the prompt ends
    budget: int | None = None  # of tokens in the thought
    splits_thought: bool = True  # otherwise it counts as content, with its marks
    spellings: tuple[CallSyntax, ...] = ()  # of calls, if the prompt offers tools
    tools: Sequence[Tool] = ()  # those that may be called
    required: bool = False
    parallel: bool = False

    @property
    def controls(self) -> set[str]:
        """The control tokens that are part of the format."""
        marks = [*self.thought[:2], *self.thought.answers] if self.thought else []
        for syntax in self.spellings:
            marks += (x for x in (*syntax, *(syntax.pairs or ())) if isinstance(x, str))
        return {spelling for mark in marks for spelling in markup.split(mark)[1::2]}

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ReplyFormat":
        thought, spellings = fields["thought"], [CallSyntax(*x) for x in fields["spellings"]]
        parts: dict[str, Any] = {
            "thought": thought and Thought(thought[0], thought[1], tuple(thought[2])),
            "spellings": tuple(x._replace(pairs=x.pairs and Pairs(*x.pairs)) for x in spellings),
        }
        return cls(**fields | parts)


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
