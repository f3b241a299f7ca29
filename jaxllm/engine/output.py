"""What has come of a request so far."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk, Completion, Score, Scored, rates
from jaxllm.errors import JaxllmError
from jaxllm.text.reply import gather

ADMITTED, PREFILLED, FINISHED = range(3)


@dataclass(eq=False)
class Output:
    """The handle that `Engine.submit` gives. It only grows, so any thread may read it.

    `finish_reason` is set last of all.
    """

    request: Request
    fingerprint: Any  # a string, or one that is `Deferred`
    chunks: list[Chunk] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)  # one for each chunk, if asked for
    scores: list[Scored] = field(default_factory=list)
    pooled: list[float] = field(default_factory=list)  # the sum that an embedding is made of
    times: list[float] = field(default_factory=list)  # at which it reached each phase
    evaluated: int = 0  # tokens that have been through the model
    cached: int = 0  # those of them that were reused
    drafted: int | None = None  # None unless the engine drafts
    accepted: int = 0
    stop_string: str | None = None
    error: JaxllmError | None = None
    finish_reason: str | None = None
    read: float = math.inf  # chunks that its reader has taken; -1 until it asks for the first

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def remaining(self) -> float:
        return self.request.limit - len(self.chunks)

    def check(self) -> "Output":
        if self.error:
            raise self.error
        return self

    def reach(self, phase: int) -> None:
        self.times += [time.perf_counter()] * (phase + 1 - len(self.times))

    def end(self, reason: str, error: JaxllmError | None) -> None:
        self.reach(FINISHED)
        self.error, self.finish_reason = error, reason

    def score(self) -> Score:
        logprobs = [scored.logprob for scored in self.scores]
        tops = [scored.top for scored in self.scores]
        return Score(
            tokens=list(self.request.targets),
            logprobs=logprobs,
            logprob=math.fsum(logprobs),
            greedy=all(scored.greedy for scored in self.scores),
            prompt_tokens=self.request.score_from,
            cached_tokens=self.cached,
            fingerprint=self.fingerprint,
            top_logprobs=tops if self.request.options.top_logprobs else None,
            **self._variant(),
        )

    def embedding(self, normalize: bool) -> Float[np.ndarray, " hidden"]:
        assert self.request.pooling
        return self.request.pooling.mean(self.pooled, len(self.request.tokens), normalize)

    def _variant(self) -> dict[str, Any]:
        options = self.request.options
        return {"lora": options.lora, "steer": options.steer and options.steer.record()}

    def completion(self, count: int | None = None) -> Completion:
        """With `count`, as if it had been cancelled after so many tokens."""
        assert self.finish_reason is not None
        chunks, options = self.chunks[:count], self.request.options
        sampled = self.sampled_logprobs[: len(chunks)]
        admitted, prefilled, finished = self.times
        evaluated = len(self.request.tokens) - self.cached
        timings = {
            "cache_n": self.cached,
            **rates("prompt", evaluated, prefilled - admitted, evaluated),
            **rates("predicted", len(chunks), finished - prefilled, len(chunks) - 1),
        }
        if self.drafted is not None:
            timings |= {"draft_n": self.drafted, "draft_n_accepted": self.accepted}
        reasoning, content, tool_calls = gather(x for chunk in chunks for x in chunk.deltas)
        return Completion(
            text="".join(chunk.text for chunk in chunks),
            tokens=[chunk.token for chunk in chunks],
            logprobs=[chunk.logprob for chunk in chunks],
            finish_reason=self.finish_reason if len(chunks) == len(self.chunks) else "cancelled",
            prompt_tokens=len(self.request.tokens),
            cached_tokens=self.cached,
            seed=options.seed,
            sample=options.sample,
            sampler=options.sampler_settings(),
            fingerprint=self.fingerprint,
            timings=timings,
            top_logprobs=[chunk.top for chunk in chunks] if options.top_logprobs else None,
            stop_string=self.stop_string,
            error=str(self.error) if self.error else None,
            prompt_ids=list(self.request.tokens),
            sampled_logprobs=sampled if options.sampled_logprobs else None,
            transform=self.request.transform.record() if self.request.transform else None,
            reasoning=reasoning,
            content=content,
            tool_calls=tool_calls,
            **self._variant(),
        )
