"""The most that one device can do, measured, for a model's speed to be set against."""

import contextlib
import functools
import itertools
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxllm.kernels.cpu import library

_WORDS = 1 << 28  # of four bytes: far more than any cache holds
_QUEUED = 8  # calls at a time on an accelerator, which hides the cost of starting one

Work = Callable[[np.ndarray], Any]


def read_bandwidth(threads: int | None = None) -> float:
    """Bytes a second, at best, when the device reads a large array."""
    if jax.default_backend() != "cpu":
        array, total = jnp.ones(_WORDS, jnp.float32), jax.jit(jnp.sum)
        seconds = _fastest(lambda: jax.block_until_ready([total(array) for _ in range(_QUEUED)]))
        return array.nbytes * _QUEUED / seconds
    return _on_threads(_best_reader(threads), threads)


def sustained_read_bandwidth(threads: int) -> float:
    """A CPU's mean over ten passes. On a shared machine, that is what a run of steps can have."""
    return _on_threads(
        _best_reader(threads), threads, lambda run: timeit.timeit(run, number=10) / 10
    )


def copy_bandwidth(threads: int | None = None) -> float:
    """Bytes a second, those read and those written, when the device copies a large array."""
    if jax.default_backend() != "cpu":
        return 2 * 4 * _WORDS / _chained(jnp.negative, jnp.ones(_WORDS, jnp.float32))
    return _on_threads(lambda part: np.copyto(*part[: len(part) // 2 * 2].reshape(2, -1)), threads)


def matmul_rate() -> float:
    """Operations a second in XLA's product of large matrices: bf16, or float32 on a CPU."""
    size, dtype = (1024, jnp.float32) if jax.default_backend() == "cpu" else (8192, jnp.bfloat16)
    # Zeros would draw less power, and so run at a higher clock.
    values = np.random.default_rng(0).standard_normal((size, size), np.float32) / size**0.5
    return (
        2 * size**3 / _chained(jnp.matmul, jnp.asarray(values, dtype), jnp.asarray(values, dtype))
    )


def _chained(function: Callable, first: jax.Array, *rest: jax.Array) -> float:
    """The seconds of one call, where each takes the result of the last and reuses its memory."""
    call, latest = jax.jit(function, donate_argnums=0), [first]

    def work() -> None:
        for _ in range(_QUEUED):
            latest[0] = call(latest[0], *rest)
        latest[0].block_until_ready()

    return _fastest(work, repeats=3) / _QUEUED


def _fastest(work: Callable[[], Any], repeats: int = 10) -> float:
    return min(timeit.repeat(work, number=1, repeat=repeats))


@functools.cache
def _best_reader(threads: int | None) -> Work:
    """CPUs differ in how many streams, and what prefetching, get the most from their memory."""
    if not library.PATH.exists():
        return np.max
    ways = itertools.product((2, 4, 7), (0, 512, 4096))
    readers = [functools.partial(library.read, streams=n, ahead=ahead) for n, ahead in ways]
    with _large_array(threads) as (_, run):
        return min(readers, key=lambda reader: _fastest(lambda: run(reader), repeats=3))


def _on_threads(work: Work, threads: int | None, timer: Callable[..., float] = _fastest) -> float:
    with _large_array(threads) as (size, run):
        return size / timer(lambda: run(work))


@contextlib.contextmanager
def _large_array(threads: int | None) -> Iterator[tuple[int, Callable[[Work], Any]]]:
    """Its bytes, and a function that runs some work on a part of it in each thread."""
    threads = threads or library.default_threads()
    array = np.ones(min(_WORDS, psutil.virtual_memory().available // 16), np.int32)
    parts = np.array_split(array, threads)
    with ThreadPoolExecutor(threads) as pool:
        yield array.nbytes, lambda work: list(pool.map(work, parts))
