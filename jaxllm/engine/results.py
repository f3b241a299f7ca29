"""What generating and scoring return."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxllm.deferred import text_field
from jaxllm.display import brief
from jaxllm.text.reply import Delta, ToolCall


class _Token(NamedTuple):
    text: str
    token: int
    logprob: float  # under the raw logits
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, if `top_logprobs` asked
    mu: float | None = None  # mirostat's, after this token


class Chunk(_Token):
    """One token of a stream. Its text may be empty, or include text that was held back.

    `deltas` has that text sorted into reasoning, content and tool calls. It is no part of the
    tuple, which programs unpack.
    """

    deltas: tuple[Delta, ...] = ()


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]  # a final end token too, which `text` leaves out
    logprobs: list[float]
    finish_reason: str  # "stop", "length", "tool_calls"; "cancelled"; "error" beside `error`
    prompt_tokens: int
    cached_tokens: int
    seed: int
    sample: int
    sampler: dict[str, Any]
    fingerprint: str = text_field()
    timings: dict[str, float]
    top_logprobs: list[tuple[tuple[int, float], ...]] | None = None
    stop_string: str | None = None
    error: str | None = None
    prompt_ids: list[int] = field(default_factory=list)
    sampled_logprobs: list[float] | None = None  # under the logits that the samplers left
    transform: dict[str, Any] | None = None  # its name, a digest of what it computes, its leaves
    reasoning: str | None = None  # the thought before the answer
    content: str = ""  # `text` without the thought and the tool calls
    tool_calls: list[ToolCall] = field(default_factory=list)
    lora: str | None = None  # the name of its adapter
    steer: dict[str, Any] | None = None  # by point, the digest and the norm of each vector

    def __repr__(self) -> str:
        shown = "text", "finish_reason", "tokens", "seed", "sample", "error"
        calls = [call.name for call in self.tool_calls] or None
        return brief(self, **{name: getattr(self, name) for name in shown}, tool_calls=calls)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older release's pickle lacks the fields that have been added since."""
        vars(self).update(vars(Completion(**{"content": state["text"]} | state)))

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's turn, to be added to the messages."""
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in self.tool_calls
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {
            name: part for name, part in parts.items() if part
        }

    def to_json(self) -> dict[str, Any]:
        return _fields_given(self) | {"tool_calls": [call._asdict() for call in self.tool_calls]}


class Scored(NamedTuple):
    """One given token, as the model saw it."""

    token: int
    logprob: float
    greedy: bool
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Score:
    """How likely a continuation is after its prompt."""

    tokens: list[int]  # of the continuation
    logprobs: list[float]
    logprob: float  # their sum
    greedy: bool  # whether every token was the model's first choice
    prompt_tokens: int
    cached_tokens: int
    fingerprint: str = text_field()
    top_logprobs: list[tuple[tuple[int, float], ...]] | None = None
    lora: str | None = None
    steer: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return brief(self, logprob=self.logprob, greedy=self.greedy, tokens=self.tokens)

    def to_json(self) -> dict[str, Any]:
        return _fields_given(self)


def _fields_given(result: Completion | Score) -> dict[str, Any]:
    return {name: getattr(result, name) for name, x in vars(result).items() if x is not None}


def rates(name: str, count: int, seconds: float, steps: int) -> dict[str, float]:
    """llama.cpp's timing fields, for `count` tokens of which `steps` were made in `seconds`."""
    measured = steps > 0 and seconds > 0
    return {
        f"{name}_n": count,
        f"{name}_ms": round(1000 * seconds, 3),
        f"{name}_per_token_ms": round(1000 * seconds / steps, 3) if measured else 0.0,
        f"{name}_per_second": round(steps / seconds, 3) if measured else 0.0,
    }
