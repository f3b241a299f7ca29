"""The engines of compare.py. Each is called with a work, and gives its tokens a second."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxllm
from jaxllm.diagnostics.machine import sustained_read_bandwidth
from jaxllm.options import LLAMA_CPP_DEFAULTS
from scripts.bench import other_engines, peers


class Work(NamedTuple):
    depth: int  # tokens that each sequence has already
    tokens: int  # that it then takes
    prefill: bool = False
    sequences: int = 1


# Entering a work brings an engine to its depth, and gives the function that times one round.
Round = Callable[[], float]
_RNG = np.random.default_rng(0)
_WARM_UP = 4  # tokens that bring a peer's weights in


def _new_text(length: int) -> list[int]:
    """Tokens that no cache holds, and that any vocabulary has."""
    return _RNG.integers(100, 1000, length).tolist()


class Jaxllm:
    """Through `LLM.generate` with the sampler and settings of `jaxllm generate`."""

    def __init__(self, llm: jaxllm.LLM) -> None:
        self.llm, self.nbytes = llm, llm.model.nbytes

    def enter(self, work: Work) -> Round:
        options = {**LLAMA_CPP_DEFAULTS, "ignore_eos": True, "n": work.sequences}
        text = _new_text(work.depth)

        def prefill(tokens: int = work.tokens) -> float:
            [out] = self.llm.generate([_new_text(tokens)], max_tokens=1, **options)
            return out.timings["prompt_per_second"]

        def decode(tokens: int = work.tokens) -> float:
            outs = self.llm.generate([text], max_tokens=tokens + 1, **options)
            return work.sequences * min(out.timings["predicted_per_second"] for out in outs)

        run = prefill if work.prefill else decode
        run(min(work.tokens, 512 if work.prefill else _WARM_UP))  # compiles
        return run


class Peer(NamedTuple):
    """An engine that evaluates the tokens that it is given."""

    open: Callable[[int, int], peers.Evaluate]  # with that many cells for each of some sequences
    nbytes: int
    recurrent: bool

    def enter(self, work: Work) -> Round:
        evaluate = self.open(work.depth + work.tokens, work.sequences)
        text = _new_text(work.depth + work.tokens)
        evaluate(text[: work.depth or _WARM_UP], 0, work.sequences)

        def run() -> float:
            if self.recurrent and work.depth:  # its state cannot go back to the depth
                evaluate(text[: work.depth], 0, work.sequences)
            step, started = work.tokens if work.prefill else 1, time.perf_counter()
            for start in range(work.depth, len(text), step):
                evaluate(text[start : start + step], start, work.sequences)
            return work.sequences * work.tokens / (time.perf_counter() - started)

        return run


class OtherEngine(other_engines.Engine):
    def enter(self, work: Work) -> Round:
        text = _new_text(work.depth or min(work.tokens, 512))  # OpenVINO compiles for each shape
        self.generate(text, work.sequences, _WARM_UP)
        if work.prefill:
            return lambda: work.tokens / self.generate(_new_text(work.tokens), 1, 0)[0]
        made = work.sequences * work.tokens
        return lambda: made / self.generate(text, work.sequences, work.tokens)[1]


class Memory(NamedTuple):
    """An engine that only reads as many bytes as a step reads of the weights."""

    nbytes: int
    threads: int

    def enter(self, work: Work) -> Round:
        return lambda: sustained_read_bandwidth(self.threads) / self.nbytes


Contestant = Jaxllm | Peer | OtherEngine | Memory
