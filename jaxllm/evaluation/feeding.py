"""Streams of any length through the engine, in blocks that fill its slots and fit in memory."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from jaxllm.api import LLM
from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.engine.prompts import for_prompt
from jaxllm.engine.request import Request
from jaxllm.engine.results import Completion, Score
from jaxllm.options import merge

TokenPair = tuple[list[int], list[int]]  # a prompt and its continuation

# Slots stand empty only at a block's end, so a block is many times the usual number of slots.
MAX_REQUESTS, MAX_TOKENS = 4096, 1 << 21


def scores(llm: LLM, pairs: Iterable[TokenPair]) -> Iterator[Score]:
    requests = (llm.engine.inputs.score(*pair) for pair in pairs)
    return (output.score() for output in outputs(llm.engine, requests))


def completions(
    llm: LLM, prompts: Iterable[tuple[list[int], Mapping[str, Any]]]
) -> Iterator[Completion]:
    """The completions of each prompt under its options, in order."""
    requests = (each for prompt in prompts for each in samples(llm, *prompt))
    return (output.completion() for output in outputs(llm.engine, requests))


def samples(llm: LLM, prompt: list[int], options: Mapping[str, Any]) -> list[Request]:
    return for_prompt(llm.engine.inputs, prompt, merge(llm.defaults, options))


def outputs(engine: Engine, requests: Iterator[Request]) -> Generator[Output, None, None]:
    while block := _next_block(requests):
        with closing(engine.run(block)) as results:
            yield from map(Output.check, results)


def _next_block(requests: Iterator[Request]) -> list[Request]:
    block, tokens = [], 0
    for request in requests:
        block.append(request)
        tokens += len(request.tokens)
        if len(block) >= MAX_REQUESTS or tokens >= MAX_TOKENS:
            break
    return block
