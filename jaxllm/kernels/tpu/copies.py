"""Copies of any length from a chip's memory into its core's, made of copies of a few fixed sizes.

A semaphore counts the bytes that have arrived, so a wait need not be cut up as the copies were.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Int

from jaxllm.kernels.interface import Count
from jaxllm.kernels.tpu.pallas import Ref

Index = Int[Array, ""] | int

_SIZES = 1, 4, 16, 64  # entries in one copy
_LONGEST = _SIZES[-1]


class Route(NamedTuple):
    source: Ref
    target: Ref
    semaphore: Ref


def marked(indices: Int[Array, "... block"], size: int) -> Int[Array, "... block"]:
    """Packs each index below `size` with how many more follow it consecutively, for `gather`."""
    assert size * _LONGEST < 2**31
    indices, block = indices.clip(0, size - 1), indices.shape[-1]
    place = jnp.arange(block, dtype=jnp.int32)
    breaks = jnp.where(jnp.roll(indices, -1, -1) != indices + 1, place, block - 1)
    following = lax.cummin(breaks, indices.ndim - 1, reverse=True) - place
    return indices * _LONGEST + jnp.minimum(following, _LONGEST - 1)


def gather(routes: Sequence[Route], table: Ref, target: Index, count: Count) -> None:
    """Starts copying the first entries that a `marked` table lists, a run at a time."""

    def run(done: Index) -> tuple[Index, Index]:
        entry = table[0, done]
        return entry >> _LONGEST.bit_length() - 1, (entry & _LONGEST - 1) + 1

    _each_copy(routes, run, target, count, lambda copy: copy.start())


def start(routes: Sequence[Route], source: Index, target: Index, count: Count) -> None:
    """Starts copying consecutive entries."""
    _each_copy(routes, lambda done: (source + done, count), target, count, lambda x: x.start())


def wait(routes: Sequence[Route], target: Index, count: Count) -> None:
    _each_copy(routes, lambda _: (0, count), target, count, lambda copy: copy.wait())


def _each_copy(
    routes: Sequence[Route],
    run: Callable[[Index], tuple[Index, Index]],
    target: Index,
    count: Count,
    act: Callable[[Ref], None],
) -> None:
    """`run(done)` says where the next entry lies, and how many lie in a run from there."""
    sizes = [size for size in _SIZES if size <= routes[0].source.shape[0]]

    def next_copy(done: Array) -> Array:
        source, length = run(done)
        length, chosen = jnp.minimum(length, count - done), jnp.int32(1)

        def copy(size: int) -> None:
            for route in routes:
                origin = route.source.at[pl.ds(source, size)]
                into = route.target.at[pl.ds(target + done, size)]
                act(tpu.make_async_copy(origin, into, route.semaphore))

        for size in sizes[1:]:
            chosen = jnp.where(length >= size, size, chosen)
        for size in sizes:
            pl.when(chosen == size)(partial(copy, size))
        return done + chosen

    lax.while_loop(lambda done: done < count, next_copy, jnp.int32(0))
