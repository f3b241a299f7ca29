"""A request while it is in the engine."""

from dataclasses import replace
from typing import TYPE_CHECKING

from jaxllm.deferred import Deferred
from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk
from jaxllm.engine.scheduler.reuse import Marks
from jaxllm.engine.scheduler.shifts import ContextShift
from jaxllm.text.reply import Delta
from jaxllm.text.reply_stream import ReplyStream

if TYPE_CHECKING:
    from jaxllm.engine.texts import Text


class Sequence:
    """Only the scheduler changes it, and it alone adds to its `output`."""

    def __init__(self, request: Request, text: "Text", fingerprint: str | Deferred) -> None:
        self.request = replace(request, snapshot=None)  # the output may outlive the cells by far
        self.output = Output(self.request, fingerprint, cached=request.evaluated)
        if request.on_demand:
            self.output.read = -1
        self.offered = 0  # chunks that its reader has had a whole step to take
        self.tokens = list(request.tokens)  # every token so far, those shifted out too
        self.evaluated = request.evaluated
        self.row = -1  # in the KV cache, while it runs
        self.snapshot = request.snapshot  # its cells, while it has no row
        self.marks = Marks()
        self.mu = request.mu
        self._text = text

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.evaluated

    @property
    def decodes(self) -> bool:
        """Whether all that is pending is the token that it drew last."""
        return bool(self.output.chunks) and self.pending == 1

    @property
    def unread(self) -> bool:
        """If so it sits steps out, and gives its row to any other that waits."""
        return self.output.read < self.offered

    @property
    def generated(self) -> int:
        """Those of the saved text that it continues count too."""
        return len(self.tokens) - self.request.prompt_length

    def next_tokens(self, length: int, count: int) -> list[int]:
        """For a row of that length. After a shift, it may have yet to take the head again."""
        policy = self.request.policy
        head = self.tokens[length : policy.keep][:count] if isinstance(policy, ContextShift) else []
        return head + self.tokens[self.evaluated + len(head) : self.evaluated + count]

    def due_targets(self, count: int) -> tuple[int, tuple[int, ...]]:
        """Of its next `count` tokens, the first whose logits score a target, and those targets."""
        done = len(self.output.scores)
        skipped = self.request.score_from - 1 + done - self.evaluated
        due = self.request.targets[done : done + max(count - skipped, 0)]
        return (skipped if due else count), due

    def append(self, chunk: Chunk) -> str | None:
        """Takes a drawn token and gives it its text. Returns the reason to finish, if any."""
        ended, last = chunk.token in self.request.end_tokens, self.output.remaining <= 1
        may_stop = self.generated >= self.request.options.numbers["min_tokens"]
        text = "" if ended else self._text.push(chunk.token, may_stop)
        if ended or (last and not self.request.hold_back):
            text += self._text.flush()
        self.tokens.append(chunk.token)
        self.mu = chunk.mu
        self.output.stop_string = self._text.stopped
        chunk = chunk._replace(text=text)
        sorts = isinstance(self._text, ReplyStream) and self._text
        chunk.deltas = sorts.take_deltas() if sorts else (Delta("content", text),) * bool(text)
        self.output.chunks.append(chunk)
        if ended and sorts and sorts.made_calls:
            return "tool_calls"
        return "stop" if ended or self._text.stopped is not None else "length" if last else None

    def continuation(self) -> Request:
        """The request that would go on from here, but for its cells."""
        ended = self.output.chunks and self.tokens[-1] in self.request.end_tokens
        return replace(
            self.request,
            tokens=tuple(self.tokens),
            evaluated=self.evaluated,
            grammar_start=len(self.tokens) if ended else self.request.grammar_start,
            reply=None if ended else self.request.reply,
            held=self._text.held,
            mu=self.mu,
        )
