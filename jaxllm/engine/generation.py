"""One request on its way through the engine: its text, its grammar and its end."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from jaxllm.engine.results import Chunk, Completion, Score, Scored, rates
from jaxllm.engine.scheduler import Sequence
from jaxllm.errors import JaxllmError
from jaxllm.files.prompt_cache import SavedState
from jaxllm.options import Options
from jaxllm.text.matcher import Matcher
from jaxllm.text.stream import TextStream


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    """Made by `Requests`. Any thread may read `chunks`, which only grows, and `finished`."""

    options: Options
    stream: TextStream
    end_tokens: frozenset[int]
    fingerprint: str
    limit: float  # of new tokens, by `max_tokens` and by the context
    prompt_length: int  # of the first prompt, if this continues a saved state
    grammar_start: int
    mu: float | None = None
    matcher: Matcher | None = None
    save_prompt: bool = False
    save_end: bool = False
    hold_back: bool = False
    watched: bool = True  # whether anyone reads its chunks before it has finished
    targets: tuple[int, ...] = ()  # tokens to score, which stand in the text from `score_from` on
    score_from: int = 0

    chunks: list[Chunk] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    saved: SavedState | None = None  # the latest that `save_prompt` or `save_end` asked for
    finish_reason: str | None = None
    error: JaxllmError | None = None
    speculation: Any = None  # the drafter's notes
    drafted: int = 0
    accepted: int = 0
    # When it was first planned, when its prompt was done, and when it ended.
    times: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def remaining(self) -> float:
        return self.limit - len(self.chunks)

    @property
    def reusable(self) -> int:
        return min(super().reusable, self.score_from - 1) if self.targets else super().reusable

    def due_targets(self, count: int) -> tuple[int, tuple[int, ...]]:
        """Of its next `count` tokens, the first whose logits score a target, and those targets."""
        done = len(self.scores)
        skipped = self.score_from - 1 + done - self.evaluated
        due = self.targets[done : done + max(count - skipped, 0)]
        return (skipped if due else count), due

    def mark(self, phase: int) -> None:
        self.times += [time.perf_counter()] * (phase + 1 - len(self.times))

    def commit(self, chunk: Chunk) -> str | None:
        """Takes a drawn token, and gives the reason to finish if there is one now."""
        ended = chunk.token in self.end_tokens
        if self.matcher and not ended:
            self.matcher.accept(chunk.token)
        self.tokens.append(chunk.token)
        self.mu = chunk.mu
        text = "" if ended else self.stream.push(chunk.token)
        reason = "length" if self.remaining <= 1 else None
        # A text that will be saved and continued leaves what it holds back for the continuation.
        if ended or (reason and not self.hold_back):
            text += self.stream.flush()
        if ended or self.stream.stopped is not None:
            reason = "stop"
        if ended:
            self.grammar_start = len(self.tokens)
        self.chunks.append(chunk._replace(text=text))
        return reason

    def score(self) -> Score:
        logprobs = [scored.logprob for scored in self.scores]
        tops = [scored.top for scored in self.scores]
        return Score(
            tokens=list(self.targets),
            logprobs=logprobs,
            logprob=math.fsum(logprobs),
            greedy=all(scored.greedy for scored in self.scores),
            prompt_tokens=self.score_from,
            cached_tokens=self.cached,
            fingerprint=self.fingerprint,
            top_logprobs=tops if self.options.top_logprobs else None,
        )

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        count, (started, prompted, ended) = len(self.chunks), self.times
        evaluated = self.prompt_tokens - self.cached
        timings = {
            "cache_n": self.cached,
            **rates("prompt", evaluated, prompted - started, evaluated),
            **rates("predicted", count, ended - prompted, count - 1),
        }
        if self.speculation is not None:
            timings |= {"draft_n": self.drafted, "draft_n_accepted": self.accepted}
        return Completion(
            text="".join(chunk.text for chunk in self.chunks),
            tokens=[chunk.token for chunk in self.chunks],
            logprobs=[chunk.logprob for chunk in self.chunks],
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached,
            seed=self.options.seed,
            sample=self.options.sample,
            sampler=self.options.sampler_settings(),
            fingerprint=self.fingerprint,
            timings=timings,
            top_logprobs=[chunk.top for chunk in self.chunks]
            if self.options.top_logprobs
            else None,
            stop_string=self.stream.stopped,
            error=str(self.error) if self.error else None,
        )
