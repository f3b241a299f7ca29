"""Speed through the public calls, with the command line's default sampler."""

import math
import resource
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm import steps
from jaxllm.api import LLM
from jaxllm.diagnostics.machine import copy_bandwidth, matmul_rate, read_bandwidth
from jaxllm.engine.runner.batches import Span, burst_entries, make_batch
from jaxllm.engine.runner.programs import compiled
from jaxllm.engine.runner.step import paged_step
from jaxllm.engine.scheduler.lookahead import LONGEST_BURST
from jaxllm.kv.paged import PagedCache
from jaxllm.models.model import Model
from jaxllm.options import LLAMA_CPP_DEFAULTS

_SETTINGS: dict[str, Any] = {**LLAMA_CPP_DEFAULTS, "ignore_eos": True, "seed": 0}


def measure(
    llm: LLM, prompt: int, new: int, depth: int, sequences: int, rounds: int, threads: int | None
) -> dict[str, Any]:
    """Medians over `rounds`, after one that compiles. The machine's rates add up its devices."""

    def prefill_rate(tokens: list[int]) -> float:
        return llm.generate([tokens], max_tokens=1, **_SETTINGS)[0].timings["prompt_per_second"]

    rates = [prefill_rate(tokens) for tokens in _texts(llm, rounds + 1, prompt)]
    prefill = statistics.median(rates[1:])
    step, overhead = decode_step(llm, new, depth, sequences, rounds)
    with llm.engine.paused() as core:
        kv = core.cache().kv
        cache = sum(pool.nbytes for pool in kv.keys + kv.values)
        windows = 2 * llm.model.config.cell_windows
        reach = (min(depth + new / 2, window or math.inf) for window in windows)
        pools = zip(kv.keys + kv.values, reach, strict=True)
        per_sequence = sum(pool.nbytes / len(pool) * cells for pool, cells in pools)
        states = sum(state.nbytes for state in kv.states)
        per_sequence += 2 * states / len(kv.cells)  # read and written
    peak = _peak_memory()
    sharding = llm.model.kernels.sharding()
    # A CPU's devices share one memory and one set of cores.
    devices = sharding.num_devices if sharding and jax.default_backend() != "cpu" else 1
    read, copy = devices * read_bandwidth(threads), devices * copy_bandwidth(threads)
    moved = (llm.model.bytes_read(sequences) + per_sequence * sequences) / step
    computed = llm.model.config.prefill_operations(prompt) * prefill / prompt
    matmul = devices * matmul_rate()
    return {
        "prefill_per_second": prefill,
        "prefill_tflops": computed / 1e12,
        "matmul_tflops": matmul / 1e12,
        "share_of_matmul": computed / matmul,
        "decode_per_second": sequences / step,
        "decode_gb_per_second": moved / 1e9,
        "read_gb_per_second": read / 1e9,
        "share_of_bandwidth": moved / read,
        "copy_gb_per_second": copy / 1e9,
        "share_of_copy_bandwidth": moved / copy,
        "overhead_share": overhead,
        "peak_memory_mb": peak / 1e6,
        "weights_mb": llm.model.nbytes / 1e6,
        "cache_mb": (cache + states) / 1e6,
        "fingerprint": llm.fingerprint,
        "device": jax.local_devices()[0].device_kind,
    }


def decode_step(llm: LLM, new: int, depth: int, sequences: int, rounds: int) -> tuple[float, float]:
    """The seconds of a decode step, and the share of them that is sampling and Python."""
    pasts = _texts(llm, sequences, depth)

    def one_round() -> tuple[float, float]:
        llm.generate(pasts, max_tokens=0)  # so that they all start to decode in the same step
        outs = llm.generate(pasts, max_tokens=new, **_SETTINGS)
        step = max(out.timings["predicted_per_token_ms"] for out in outs) / 1000
        return step, 1 - _bare_step(llm, pasts, new) / step

    steps, overheads = zip(*[one_round() for _ in range(rounds + 1)][1:], strict=True)
    return statistics.median(steps), statistics.median(overheads)


def _texts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """Random tokens. The texts differ, or sequences would share their cells."""
    random = np.random.default_rng([count, length])
    return random.integers(llm.model.config.vocab_size, size=(count, length)).tolist()


def _bare_step(llm: LLM, pasts: list[list[int]], new: int) -> float:
    """The seconds of a decode step in a compiled loop, with no sampler and no Python."""
    with llm.engine.paused() as core:
        table = core.scheduler.table
        lengths: dict[int, int] = {}
        for past in pasts:
            matches = table.matches(past)
            matches[list(lengths)] = -1
            lengths[int(matches.argmax())] = len(past)
        for row in range(table.rows):
            table.truncate(row, lengths.get(row, 0))
        rounds = min(new - 1, LONGEST_BURST, table.free // len(lengths))
        spans = [Span(row, [0], table.append(row, [0] * rounds), 1) for row in lengths]
        cache, batch = core.cache(), make_batch(spans, core.scheduler.max_outputs)
        repeat = compiled(_repeat, llm.model.kernels, donate_argnames="cache")
        arguments = batch, burst_entries(spans), rounds
        jax.block_until_ready(cache.kv)
        started = time.perf_counter()
        cache.kv, _ = jax.block_until_ready(repeat(llm.model, cache.kv, *arguments))
        seconds = time.perf_counter() - started
        for row, length in lengths.items():  # A recurrent state was not cut back with its row.
            table.truncate(row, 0 if table.recurrent else length)
        return seconds / rounds


def _repeat(
    model: Model, cache: PagedCache, batch: steps.Batch, entries: jax.Array, count: int
) -> tuple[PagedCache, Any]:
    def once(round: int, carry: tuple[PagedCache, Any]) -> tuple[PagedCache, Any]:
        cache, logits, _ = paged_step(model, carry[0], batch, entries[round])
        return cache, logits[0, 0]

    return jax.lax.fori_loop(0, count, once, (cache, jnp.float32(0)))


def _peak_memory() -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
