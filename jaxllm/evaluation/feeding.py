"""Streams of any length through the engine, with its slots full and its queue short."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxllm.api import LLM
from jaxllm.engine.generation import Generation
from jaxllm.engine.results import Completion

if TYPE_CHECKING:
    from jaxllm import Score

Pair = tuple[Sequence[int], Sequence[int]]

BLOCK_TOKENS = 1 << 18  # of pairs that wait at once
AHEAD = 2048  # completions that may start while the oldest is unfinished


def scores(llm: LLM, pairs: Iterable[Pair]) -> Generator["Score", None, None]:
    """The score of each pair of prompt and continuation, in order."""
    for block in _blocks(pairs):
        yield from llm._score_all(block, 0)


def completions(
    llm: LLM, requests: Iterable[tuple[Sequence[int], Mapping[str, Any]]]
) -> Generator[Completion, None, None]:
    """The completion of each prompt under its options, in order."""
    engine, queue = llm._engine, deque[Generation]()

    def oldest() -> Completion:
        while not queue[0].finished:
            engine.advance(queue[0])
        if queue[0].error:
            raise queue[0].error
        return queue.popleft().completion()

    try:
        for prompt, options in requests:
            generations = llm._prepare(prompt, options)
            queue += generations
            engine.submit(generations)
            while len(queue) > AHEAD:
                yield oldest()
        while queue:
            yield oldest()
    finally:
        engine.cancel(queue)


def _blocks(pairs: Iterable[Pair]) -> Iterator[dict[str, Pair]]:
    block, size = {}, 0
    for index, pair in enumerate(pairs, 1):
        block[f"pair {index}"] = pair
        size += len(pair[0]) + len(pair[1])
        if size >= BLOCK_TOKENS:
            yield block
            block, size = {}, 0
    if block:
        yield block
