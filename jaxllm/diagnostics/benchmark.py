"""Speed through the public calls, with the command line's default sampler."""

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
from jaxllm.engine.runner.batches import Span, make_batch
from jaxllm.engine.runner.programs import compiled
from jaxllm.kv import KVCache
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
        per_cell = cache / len(kv.users)
    peak = _peak_memory()
    sharding = llm.model.kernels.sharding()
    # A CPU's devices share one memory and one set of cores.
    devices = sharding.num_devices if sharding and jax.default_backend() != "cpu" else 1
    read, copy = devices * read_bandwidth(threads), devices * copy_bandwidth(threads)
    moved = (llm.model.bytes_read(sequences) + per_cell * sequences * (depth + new / 2)) / step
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
        "cache_mb": cache / 1e6,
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
        table, rows = core.scheduler.table, dict[int, int]()
        for past in pasts:
            matches = table.matches(past)
            matches[list(rows)] = -1
            rows[int(matches.argmax())] = len(past)
        for row in range(table.rows):
            table.truncate(row, rows.get(row, 0))
        cache = core.cache()
        batch = make_batch([Span(row, [0], 1) for row in rows], core.scheduler.max_outputs)
        repeat = compiled(_repeat, llm.model.kernels, donate_argnames="cache")
        for row in rows:
            table.append(row, [0] * (new - 1))
        jax.block_until_ready(cache.kv)
        started = time.perf_counter()
        cache.kv, _ = jax.block_until_ready(repeat(llm.model, cache.kv, batch, new - 1))
        return (time.perf_counter() - started) / (new - 1)


def _repeat(model: Model, cache: KVCache, batch: steps.Batch, count: int) -> tuple[KVCache, Any]:
    def once(_: int, carry: tuple[KVCache, Any]) -> tuple[KVCache, Any]:
        cache, out = steps.step(model, carry[0], batch)
        return cache, out.logits[0, 0]

    return jax.lax.fori_loop(0, count, once, (cache, jnp.float32(0)))


def _peak_memory() -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
