"""Streams of any length through the engine, in blocks that fill its slots and fit in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxllm.api import LLM
from jaxllm.engine.generation import Generation
from jaxllm.engine.results import Completion, Score

Pair = tuple[Sequence[int], Sequence[int]]
Request = tuple[Sequence[int], Mapping[str, Any]]

# Slots stand empty only at a block's end, so a block is many times the usual number of slots.
MAX_REQUESTS, MAX_TOKENS = 4096, 1 << 21


def scores(llm: LLM, pairs: Iterable[Pair]) -> Iterator[Score]:
    """The score of each pair of prompt and continuation, in order."""
    for block in _blocks(llm._prepare_pair(pair, 0) for pair in pairs):
        yield from llm._finish(block, Generation.score)


def completions(llm: LLM, requests: Iterable[Request]) -> Iterator[Completion]:
    """The completions of each prompt under its options, in order."""
    for block in _blocks(each for request in requests for each in llm._prepare(*request)):
        yield from llm._complete(block, "raise")


def _blocks(generations: Iterable[Generation]) -> Iterator[list[Generation]]:
    block, tokens = [], 0
    for generation in generations:
        block.append(generation)
        tokens += generation.prompt_length
        if len(block) >= MAX_REQUESTS or tokens >= MAX_TOKENS:
            yield block
            block, tokens = [], 0
    if block:
        yield block
