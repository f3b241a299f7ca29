"""The exactness contract, checked line by line on the device at hand.

One request is sampled alone, on a cold cache. Each check makes it again with one circumstance
changed, and must find the same tokens and the same bits in their log-probabilities.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxllm.api import LLM
from jaxllm.diagnostics.verify_probe import SLOTS, Probe, Token, trace
from jaxllm.engine.drafts import Drafter
from jaxllm.engine.runner.samplers import Samplers
from jaxllm.engine.scheduler.plan import Scheduled
from jaxllm.engine.sequence import Sequence
from jaxllm.kernels.cpu import CpuKernels, library
from jaxllm.kernels.sharded import ShardedKernels
from jaxllm.kv.paged import PagedCache

# What was done and what came of it; then what should have, if that is not the probe's own result.
Attempt = tuple[str, list[Token]] | tuple[str, list[Token], list[Token]]


class Verdict(NamedTuple):
    check: str
    result: Literal["same", "differs", "skipped"]
    detail: str  # what was tried; on a difference, also the first token that shows it


class _Inapplicable(Exception):
    """A check that could not bring its circumstance about, and so must not pass."""


def verify(
    probe: Probe, *, threads: int | None = None, elsewhere: list[Token] | None = None
) -> Iterator[Verdict]:
    """`threads` is what the model was loaded with, and `elsewhere` a new process's result."""
    checks = _Checks(probe, trace(probe.run()), threads or library.default_threads(), elsewhere)
    for name, check in checks.by_name().items():
        yield _judge(probe, checks.expected, name, check())


def _judge(probe: Probe, expected: list[Token], name: str, trials: Iterator[Attempt]) -> Verdict:
    done = []
    try:
        for what, actual, *own in trials:
            if difference := probe.first_difference(own[0] if own else expected, actual):
                return Verdict(name, "differs", f"{what}: {difference}")
            done.append(what)
    except _Inapplicable as reason:
        return Verdict(name, "skipped", str(reason))
    return Verdict(name, "same", "; ".join(done))


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise _Inapplicable(otherwise)


@dataclass
class _Checks:
    probe: Probe
    expected: list[Token]
    threads: int
    elsewhere: list[Token] | None

    def by_name(self) -> dict[str, Callable[[], Iterator[Attempt]]]:
        return {
            "batch and neighbours": self.batch,
            "slot": self.slot,
            "prefill chunks": self.chunks,
            "prefill against decode": self.prefill,
            "cell layout": self.layout,
            "pool size, pre-emption": self.small_pool,
            "reused cache": self.reuse,
            "restored cache": self.restore,
            "speculation": self.speculation,
            **({"sliding window": self.window} if self.probe.llm.engine.inputs.window else {}),
            "streaming": self.streaming,
            "log-probabilities": self.alternatives,
            "scoring": self.scoring,
            "your flags": self.own_engine,
            "thread count": self.thread_counts,
            "instruction sets": self.instruction_sets,
            "new process": self.new_process,
        }

    def batch(self) -> Iterator[Attempt]:
        for count in (1, SLOTS - 1):
            yield f"beside {count}", self._among_strangers(self.probe.engine(), count)

    def slot(self) -> Iterator[Attempt]:
        llm = self.probe.engine()
        llm.generate([self.probe.stranger(number, 3) for number in range(5)], max_tokens=1)
        yield "after 5 other requests", trace(self.probe.run(llm))

    def chunks(self) -> Iterator[Attempt]:
        for size in sorted({3, len(self.probe.prompt) // 3 + 1}):
            yield f"{size} tokens a step", trace(self.probe.run(self.probe.engine(batch_size=size)))

    def prefill(self) -> Iterator[Attempt]:
        half = self.expected[: self.probe.new // 2]
        prompt = self.probe.prompt + [token.id for token in half]
        rest = replace(self.probe, prompt=prompt, new=self.probe.new - len(half)).run()
        yield f"{len(half)} generated tokens given as prompt", half + trace(rest)

    def layout(self) -> Iterator[Attempt]:
        llm = self.probe.engine(page_size=1)
        with llm.engine.paused() as core:
            for pool in core.scheduler.table.pools:
                cells = np.array(pool.take(pool.size, -1))
                pool.release(np.random.default_rng(0).permutation(cells[1:])[: pool.size // 2])
        yield "cells scattered at random", trace(self.probe.run(llm))

    def small_pool(self) -> Iterator[Attempt]:
        probe = self.probe
        cells = len(probe.prompt) + probe.new
        llm = probe.engine(cells=cells, page_size=2)
        results = llm.generate([probe.stranger(0, probe.new // 2), probe.prompt], **probe.options)
        yield f"{cells} cells for two, in pages of 2", trace(results[1])
        _require(llm.engine.stats().preemptions, "the request was not pre-empted")

    def reuse(self) -> Iterator[Attempt]:
        llm, prompt = self.probe.engine(), self.probe.prompt
        # It parts from the prompt at its last token, before which a snapshot is kept.
        llm.generate([prompt[: len(prompt) // 2 + 1] + self.probe.stranger(0, 1)], max_tokens=1)
        for _ in ("a part", "the whole"):
            result = self.probe.run(llm)
            _require(result.cached_tokens, "no token was reused")
            yield f"{result.cached_tokens} tokens reused", trace(result)

    def restore(self) -> Iterator[Attempt]:
        with tempfile.TemporaryDirectory() as folder:
            self.probe.run(prompt_cache=Path(folder, "cache"), max_tokens=1)
            result = self.probe.run(prompt_cache=Path(folder, "cache"))
        _require(result.cached_tokens, "no token was restored")
        yield f"{result.cached_tokens} tokens from a file", trace(result)

    def speculation(self) -> Iterator[Attempt]:
        guesses = [token.id for token in self.expected]
        guesses[3::4] = [int(not token) for token in guesses[3::4]]
        result = self.probe.run(self.probe.engine(drafter=_Scripted(guesses)))
        kept, drafted = (result.timings.get(name, 0) for name in ("draft_n_accepted", "draft_n"))
        yield f"{kept} of {drafted} drafted tokens kept", trace(result)
        _require(kept, "no drafted token was kept")

    def window(self) -> Iterator[Attempt]:
        """The probe may be too short to leave a window, so this has a long prompt of its own."""
        probe, window = self.probe, self.probe.llm.engine.inputs.window
        assert window is not None
        long = Probe.fitting(probe.llm, window.span + window.block, probe.new, probe.seed)
        _require(window.edge(len(long.prompt)), "in this context (-c), no cell leaves the window")
        with tempfile.TemporaryDirectory() as folder:  # A text to be saved keeps every cell.
            expected = trace(long.run(prompt_cache=Path(folder, "cache")))
        llm = long.engine(batch_size=window.block)
        yield f"cells given back in a prompt of {len(long.prompt)}", trace(long.run(llm)), expected
        yield "that prompt reused", trace(long.run(llm)), expected

    def streaming(self) -> Iterator[Attempt]:
        chunks = self.probe.engine().stream(self.probe.prompt, **self.probe.options)
        yield "token by token", [Token(chunk.token, chunk.logprob) for chunk in chunks]

    def alternatives(self) -> Iterator[Attempt]:
        yield "5 alternatives asked for", trace(self.probe.run(top_logprobs=5))

    def scoring(self) -> Iterator[Attempt]:
        pair = self.probe.prompt, [token.id for token in self.expected]
        yield "the generated tokens scored", trace(self.probe.engine().score([pair])[0])

    def own_engine(self) -> Iterator[Attempt]:
        yield "your slots, pool, batch size and draft", self._among_strangers(self.probe.llm, 3)

    def thread_counts(self) -> Iterator[Attempt]:
        self._cpu_kernels()
        for count in sorted({1, 2, 3} - {self.threads}):
            library.set_threads(count)
            try:
                result = self.probe.run()
            finally:
                library.set_threads(self.threads)
            yield f"{count} against {self.threads}", trace(result)

    def instruction_sets(self) -> Iterator[Attempt]:
        model, own = self.probe.llm.model, self._cpu_kernels()
        others = [name for name in library.instruction_sets() if name != own.instruction_set]
        _require(others, "this CPU has only one")
        for name in others:
            kernels: Any = replace(own, instruction_set=name)
            if isinstance(model.kernels, ShardedKernels):
                kernels = replace(model.kernels, inner=kernels)
            llm = self.probe.engine(model=model.replace(kernels=kernels))
            yield f"{name} against {own.instruction_set}", trace(self.probe.run(llm))

    def new_process(self) -> Iterator[Attempt]:
        if self.elsewhere is None:
            raise _Inapplicable("no other process was run")
        yield "loaded and compiled afresh", self.elsewhere

    def _among_strangers(self, llm: LLM, count: int) -> list[Token]:
        """They have other lengths, so they join and leave at other steps."""
        probe = self.probe
        strangers: list[Any] = [
            {
                "prompt": probe.stranger(number, 1 + len(probe.prompt) * number // 16),
                "max_tokens": probe.new - number,
            }
            for number in range(count)
        ]
        return trace(llm.generate([*strangers, probe.prompt], **probe.options)[-1])

    def _cpu_kernels(self) -> CpuKernels:
        kernels = self.probe.llm.model.kernels
        kernels = kernels.inner if isinstance(kernels, ShardedKernels) else kernels
        if not isinstance(kernels, CpuKernels):
            raise _Inapplicable("only the cpu back end lets it be chosen")
        return kernels


@dataclass
class _Scripted(Drafter):
    """Guesses from a list, so that drafts are both kept and rejected whatever the model."""

    guesses: list[int]

    def guess(
        self, scheduled: list[Scheduled], samplers: Samplers, cache: PagedCache
    ) -> dict[Sequence, list[int]]:
        return {
            x.sequence: self.guesses[len(x.sequence.output.chunks) :][: x.draft] for x in scheduled
        }
