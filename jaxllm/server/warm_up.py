"""Compiling, before the first request, the shapes that requests will meet."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jaxllm.engine.engine import Engine
from jaxllm.options import Options


def warm_up(engine: Engine, stopping: Callable[[], bool]) -> None:
    """Runs made-up requests through the engine, and leaves its cache empty."""
    inputs, stats = engine.inputs, engine.stats()
    tokens = itertools.cycle(range(inputs.config.vocab_size))

    def run(
        prompts: list[list[int]], score_from: int = 0, reuse: bool = False, **settings: Any
    ) -> None:
        options = Options.parse({"seed": 0, "ignore_eos": True, **settings})
        requests = [inputs.request(prompt[: inputs.context], options) for prompt in prompts]
        if not reuse:  # or a recurrent model would cut the prompts, for snapshots
            requests = [replace(x, reusable=0) for x in requests]
        if score_from:
            requests = [x.scoring(score_from, x.tokens[score_from:]) for x in requests]
        if not stopping():
            with engine.submitted(requests) as outputs:  # `run` would use other replicas too
                for output in outputs:
                    engine.wait(output)

    def unlike(*lengths: int) -> list[list[int]]:
        return [[next(tokens)] * length for length in lengths]

    for size in _bucket_starts(stats.batch_size):  # with one output, and with several
        run(unlike(size), max_tokens=1, top_logprobs=1)
        run(unlike(size), score_from=max(size - 1, 1), max_tokens=1, top_logprobs=1)
    for size in _bucket_starts(stats.slots):  # several decodes in one dispatch
        run(unlike(*[1] * size), max_tokens=4)
        run(unlike(*[1] * size), max_tokens=4, top_logprobs=1)
    for lora in list(inputs.adapters)[:1]:  # All share their programs, which are not the model's.
        for size in _bucket_starts(stats.batch_size):
            run(unlike(size), max_tokens=1, lora=lora)
        for size in _bucket_starts(stats.slots):
            run(unlike(*[1] * size), max_tokens=4, lora=lora)
    run(unlike(2), score_from=1, max_tokens=0)
    run(unlike(4) * 2, reuse=True, max_tokens=3)  # the second shares the first one's cells
    if inputs.tokenizer.end_tokens:
        run(unlike(1), max_tokens=1, regex="a+")
    inputs.size_bound.fewest("", 0)  # Its table takes a moment to build.
    engine.evict()


def _bucket_starts(most: int) -> Iterator[int]:
    """1, 2, 5, 17 ...: the least size that is padded to each power of four."""
    starts = itertools.chain([1], (4**power + 1 for power in itertools.count()))
    return itertools.takewhile(lambda size: size <= most, starts)
