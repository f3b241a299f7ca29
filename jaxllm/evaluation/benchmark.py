"""Speed through the public calls, with the command line's default sampler."""

import resource
import statistics
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxllm import steps
from jaxllm.api import LLM
from jaxllm.engine.batches import Run, make_batch
from jaxllm.engine.options import LLAMA_CPP_DEFAULTS
from jaxllm.kernels.cpu import library
from jaxllm.kv import KVCache
from jaxllm.models.model import Model


def measure(
    llm: LLM, prompt: int, new: int, depth: int, sequences: int, rounds: int, threads: int | None
) -> dict[str, Any]:
    """Medians over `rounds`, after one that compiles."""
    random = np.random.default_rng(0)
    settings: dict[str, Any] = {**LLAMA_CPP_DEFAULTS, "ignore_eos": True, "seed": 0}

    def tokens(count: int) -> list[int]:
        return random.integers(llm.model.config.vocab_size, size=count).tolist()

    def one_round() -> tuple[float, float, float]:
        [first] = llm.generate([tokens(prompt)], max_tokens=1, **settings)
        outs = llm.generate([past], max_tokens=new, n=sequences, **settings)
        step = max(out.timings["predicted_per_token_ms"] for out in outs) / 1000
        return (
            first.timings["prompt_per_second"],
            step,
            1 - _bare_step(llm, past, new, sequences) / step,
        )

    past = tokens(depth)
    prefill, step, overhead = map(
        statistics.median, zip(*[one_round() for _ in range(rounds + 1)][1:], strict=True)
    )
    with llm._engine.locked() as stepper:
        cache = _bytes((stepper.pool.cache.keys, stepper.pool.cache.values))
        per_cell = cache / len(stepper.pool.cache.users)
    peak = _peak_memory()
    read = read_bandwidth(threads)
    moved = (_bytes_read(llm.model, sequences) + per_cell * sequences * (depth + new / 2)) / step
    return {
        "prefill_per_second": prefill,
        "decode_per_second": sequences / step,
        "decode_gb_per_second": moved / 1e9,
        "read_gb_per_second": read / 1e9,
        "share_of_bandwidth": moved / read,
        "overhead_share": overhead,
        "peak_memory_mb": peak / 1e6,
        "weights_mb": llm.model.nbytes / 1e6,
        "cache_mb": cache / 1e6,
        "fingerprint": llm.fingerprint,
    }


def _bare_step(llm: LLM, past: list[int], new: int, sequences: int) -> float:
    """The seconds of a decode step in a compiled loop, with no sampler and no Python."""
    with llm._engine.locked() as stepper:
        pool = stepper.pool
        source = int(pool.matches(past).argmax())
        pool.share(source, 0, len(past))
        for row in range(1, pool.cache.sequences):
            pool.share(0, row, len(past) * (row < sequences))
        runs = [Run(row, [0], 1) for row in range(sequences)]
        batch = make_batch(runs, stepper.scheduler.max_outputs)
        jax.block_until_ready(pool.cache)
        started = time.perf_counter()
        pool.cache, _ = jax.block_until_ready(_repeat(llm.model, pool.cache, batch, new - 1))
        return (time.perf_counter() - started) / (new - 1)


@partial(jax.jit, donate_argnames="cache")
def _repeat(model: Model, cache: KVCache, batch: steps.Batch, count: int) -> tuple[KVCache, Any]:
    def once(_: int, carry: tuple[KVCache, Any]) -> tuple[KVCache, Any]:
        cache, out = steps.step(model, carry[0], batch)
        return cache, out.logits[0, 0]

    return jax.lax.fori_loop(0, count, once, (cache, jnp.float32(0)))


def read_bandwidth(threads: int | None = None) -> float:
    """Bytes a second, at best, when the device reads an array far larger than its caches."""
    if jax.default_backend() != "cpu":
        array, total = jnp.ones(1 << 28, jnp.float32), jax.jit(jnp.sum)
        return (
            array.nbytes
            / _fastest(lambda: jax.block_until_ready([total(array) for _ in range(8)]))
            * 8
        )
    threads = threads or library.default_threads()
    parts = np.array_split(
        np.ones(min(1 << 28, psutil.virtual_memory().available // 16), np.int32), threads
    )
    with ThreadPoolExecutor(threads) as pool:
        return sum(part.nbytes for part in parts) / _fastest(lambda: list(pool.map(np.max, parts)))


def _fastest(work: Any) -> float:
    return min(timeit.repeat(work, number=1, repeat=10))


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _bytes_read(model: Model, tokens: int) -> float:
    """Of the weights, by one step: an embedding that is only looked up does not count."""
    experts = model.config.experts
    total: float = _bytes(model.ends["embedding" if model.config.tied else "head"])
    for layer, block in zip(model.config.layers, model.layers, strict=True):
        used = 1 - (1 - experts.chosen / experts.count) ** tokens if experts and layer.sparse else 1
        total += sum(
            _bytes(x) * (used if name in ("gate", "up", "down") else 1) for name, x in block.items()
        )
    return total


def _peak_memory() -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
