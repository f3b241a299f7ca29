"""Streams of any length through the engine, with its slots full and its queue short."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxllm.api import LLM
from jaxllm.engine.engine import Engine
from jaxllm.engine.generation import Generation
from jaxllm.engine.results import Completion, Score

Pair = tuple[Sequence[int], Sequence[int]]
Request = tuple[Sequence[int], Mapping[str, Any]]

# What may be handed in while the oldest request is unfinished.
MAX_REQUESTS, MAX_TOKENS = 2048, 1 << 21


def scores(llm: LLM, pairs: Iterable[Pair]) -> Iterator[Score]:
    """The score of each pair of prompt and continuation, in order."""
    prepared = (llm._prepare_pair(pair, 0) for pair in pairs)
    return (generation.score() for generation in _finished(llm._engine, prepared))


def completions(llm: LLM, requests: Iterable[Request]) -> Iterator[Completion]:
    """The completions of each prompt under its options, in order."""
    prepared = (each for request in requests for each in llm._prepare(*request))
    return (generation.completion() for generation in _finished(llm._engine, prepared))


def _finished(engine: Engine, generations: Iterator[Generation]) -> Iterator[Generation]:
    queue, tokens = deque[Generation](), 0
    try:
        while True:
            while len(queue) < MAX_REQUESTS and tokens < MAX_TOKENS:
                if (new := next(generations, None)) is None:
                    break
                queue.append(new)
                tokens += new.prompt_length
                engine.submit([new])
            if not queue:
                return
            oldest = queue[0]
            while not oldest.finished:
                engine.advance(oldest)
            if oldest.error:
                raise oldest.error
            tokens -= oldest.prompt_length
            yield queue.popleft()
    finally:
        engine.cancel(queue)
