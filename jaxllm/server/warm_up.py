"""Compiling, before the first request, the shapes that requests will meet."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from tqdm import tqdm

from jaxllm.engine.engine import Engine
from jaxllm.engine.request import Request
from jaxllm.options import Options


def warm_up(engine: Engine, stopping: Callable[[], bool]) -> None:
    """Runs made-up requests through the engine, and leaves its cache empty."""
    inputs, stats = engine.inputs, engine.stats()
    tokens = itertools.cycle(range(inputs.config.vocab_size))
    rounds: list[Callable[[], None]] = []

    def add(
        prompts: list[list[int]], score_from: int = 0, reuse: bool = False, **settings: Any
    ) -> None:
        options = Options.parse({"seed": 0, "ignore_eos": True, **settings})
        requests = [inputs.request(prompt[: inputs.context], options) for prompt in prompts]
        requests = [replace(x, interactive=True) for x in requests]  # as every client's is
        if not reuse:  # or a recurrent model would cut the prompts, for snapshots
            requests = [replace(x, reusable=0) for x in requests]
        if score_from:
            requests = [x.scoring(score_from, x.tokens[score_from:]) for x in requests]
        rounds.append(partial(_run, engine, requests))

    def unlike(*lengths: int) -> list[list[int]]:
        return [[next(tokens)] * length for length in lengths]

    # On a CPU long prompts take long, and their logits have no shape that shorter ones lack.
    with engine.paused() as core:
        longest = core.scheduler.max_outputs if jax.default_backend() == "cpu" else stats.batch_size
    short = [size for size in _bucket_starts(stats.batch_size) if size <= longest]
    long = [size for size in _bucket_starts(stats.batch_size) if size > longest]

    rounds += [partial(_prepare, engine, size, outputs) for size in long for outputs in (1, 2)]
    for size in short:  # with one output, and with several
        add(unlike(size), max_tokens=1, top_logprobs=1)
        add(unlike(size), score_from=max(size - 1, 1), max_tokens=1, top_logprobs=1)
    for size in _bucket_starts(stats.slots):  # several decodes in one dispatch
        add(unlike(*[1] * size), max_tokens=4)
        add(unlike(*[1] * size), max_tokens=4, top_logprobs=1)
    for lora in list(inputs.adapters)[:1]:  # All share their programs, which are not the model's.
        rounds += [partial(_prepare, engine, size, 1, lora) for size in long]
        for size in short:
            add(unlike(size), max_tokens=1, lora=lora)
        for size in _bucket_starts(stats.slots):
            add(unlike(*[1] * size), max_tokens=4, lora=lora)
    add(unlike(2), score_from=1, max_tokens=0)
    add(unlike(4) * 2, reuse=True, max_tokens=3)  # the second shares the first one's cells
    if inputs.tokenizer.end_tokens:
        add(unlike(1), max_tokens=1, regex="a+")
    for run_round in tqdm(rounds, unit="shape", leave=False, disable=None):
        if not stopping():
            run_round()
    inputs.size_bound.fewest("", 0)  # Its table takes a moment to build.
    engine.evict()


def _run(engine: Engine, requests: list[Request]) -> None:
    with engine.submitted(requests) as outputs:  # `Engine.run` would use other replicas too
        for output in outputs:
            engine.wait(output)


def _prepare(engine: Engine, tokens: int, outputs: int, lora: str | None = None) -> None:
    with engine.paused() as core:
        core.runner.prepare_step(tokens, outputs, lora)


def _bucket_starts(most: int) -> Iterator[int]:
    """1, 2, 5, 17 ...: the least size that is padded to each power of four."""
    starts = itertools.chain([1], (4**power + 1 for power in itertools.count()))
    return itertools.takewhile(lambda size: size <= most, starts)
