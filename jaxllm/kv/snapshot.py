"""One sequence on the host: its cells, in the order of its row, and its recurrent states."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kv.append import append
from jaxllm.kv.cache import KVCache

_CHUNK = 256  # cells that move at a time, so that every length shares one compiled shape


class CellLayout(NamedTuple):
    """A cell's `size` numbers lie in equal groups, one a device, each padded at its end."""

    size: int
    groups: int
    shape: tuple[int, int]


class Snapshot(NamedTuple):
    # All keys, then all values. Where layers differ, each is padded to the largest.
    contents: Shaped[np.ndarray, "pools tokens kv_heads head_dim"]
    pos: Int[np.ndarray, " tokens"]
    tokens: Int[np.ndarray, " tokens"]
    prefix: int
    states: tuple[Float[np.ndarray, "..."], ...] = ()  # as of the last token, so a cut drops them

    def head(self, count: int) -> "Snapshot":
        parts = self.contents[:, :count], self.pos[:count], self.tokens[:count]
        return Snapshot(*parts, min(self.prefix, count), self.states * (count >= len(self.pos)))

    def without(self, start: int, end: int) -> "Snapshot":
        """Drops some entries, and shifts the later ones down to close the gap."""
        contents = np.delete(self.contents, slice(start, end), axis=1)
        tokens = np.delete(self.tokens, slice(start, end))
        return Snapshot(contents, self.pos[: len(tokens)], tokens, min(self.prefix, start))

    def fits(self, layouts: Sequence[CellLayout]) -> bool:
        return self.contents.shape == _stacked([x.shape for x in layouts], len(self.tokens))

    def regrouped(self, old: Sequence[CellLayout], new: Sequence[CellLayout]) -> "Snapshot":
        pairs = list(zip(old, new, strict=True))
        if all(a == b or (a.shape == b.shape and math.prod(a.shape) == a.size) for a, b in pairs):
            return self
        count = len(self.tokens)
        contents = np.zeros(_stacked([x.shape for x in new], count), self.contents.dtype)
        for index, (a, b) in enumerate(2 * pairs):
            cells = _corner(self.contents[index], a.shape)
            groups = cells.reshape(count, a.groups, math.prod(a.shape) // a.groups)
            numbers = groups[..., : a.size // a.groups].reshape(count, b.groups, b.size // b.groups)
            spare = (math.prod(b.shape) - b.size) // b.groups
            padded = np.pad(numbers, [(0, 0), (0, 0), (0, spare)])
            _corner(contents[index], b.shape)[...] = padded.reshape(count, *b.shape)
        return self._replace(contents=contents)


def take(cache: KVCache, seq: int) -> Snapshot:
    cells = np.array(cache.cells)[seq]
    cells = cells[cells >= 0]
    shape = _stacked([pool.shape[1:] for pool in cache.keys], len(cells))
    contents = np.zeros(shape, cache.keys[0].dtype if cache.keys else np.float32)
    for start in range(0, len(cells), _CHUNK):
        part = cells[start : start + _CHUNK]
        gathered = _gather(cache.keys + cache.values, np.resize(part, _CHUNK))
        if not cache.cells.is_fully_addressable:  # some heads are on other hosts
            gathered = jax.device_put(gathered, cache.cells.sharding)
        for place, chunk in zip(contents, jax.device_get(gathered), strict=True):
            _corner(place, chunk.shape[1:])[start : start + _CHUNK] = chunk[: len(part)]
    pos, tokens = (np.array(rows)[seq, : len(cells)] for rows in (cache.pos, cache.tokens))
    current = cache.states and np.array(cache.state_lengths)[seq] == len(cells)
    states = jax.device_get(_gather(cache.states, np.array(seq))) if current else ()
    return Snapshot(contents, pos, tokens, int(np.array(cache.prefix)[seq]), states)


def restore(cache: KVCache, seq: int, snapshot: Snapshot) -> KVCache:
    """Fills an empty row, in place. The caller has made sure that the cells are free."""
    states, lengths = cache.states, cache.state_lengths
    if lengths is not None:
        states, lengths = _put_states(states, lengths, seq, snapshot.states, len(snapshot.tokens))
    cache = cache.replace(states=(), state_lengths=None)
    for start in range(0, len(snapshot.tokens), _CHUNK):
        count = min(_CHUNK, len(snapshot.tokens) - start)
        places = np.minimum(np.arange(_CHUNK), count - 1) + start
        parts = snapshot.contents.take(places, 1), snapshot.pos[places], snapshot.tokens[places]
        cache = _put(cache, seq, Snapshot(*parts, snapshot.prefix), count)
    return cache.replace(states=states, state_lengths=lengths)


def _stacked(cells: Sequence[tuple[int, ...]], tokens: int) -> tuple[int, ...]:
    """The shape of `contents`, for layers with cells of these shapes."""
    return 2 * len(cells), tokens, *map(max, zip((0, 0), *cells, strict=True))


def _corner(cells: Any, shape: tuple[int, ...]) -> Any:
    """A layer's cells without their padding."""
    return cells[:, : shape[0], : shape[1]]


@jax.jit
def _gather(arrays: tuple[Array, ...], places: Int[Array, "..."]) -> tuple[Array, ...]:
    return tuple(array[places] for array in arrays)


@partial(jax.jit, donate_argnames="states")
def _put_states(
    states: tuple[Array, ...], lengths: Array, seq: Array, saved: tuple[Array, ...], length: Array
) -> tuple[tuple[Array, ...], Array]:
    if not saved:
        return states, lengths.at[seq].set(-1)
    states = tuple(state.at[seq].set(own) for state, own in zip(states, saved, strict=True))
    return states, lengths.at[seq].set(length)


@partial(jax.jit, donate_argnames="cache")
def _put(cache: KVCache, seq: Int[Array, ""], part: Snapshot, count: Int[Array, ""]) -> KVCache:
    no_limit = jnp.iinfo(jnp.int32).max
    rows = jnp.full(_CHUNK, seq, jnp.int32)
    cache, at, _ = append(
        cache, jnp.asarray(part.tokens), rows, count, vocab_size=no_limit, positions=no_limit
    )
    real = jnp.arange(_CHUNK) < at.real
    cells = jnp.where(real, at.cells[seq, at.column], len(cache.users))
    pools = tuple(
        pool.at[cells].set(_corner(part.contents[index], pool.shape[1:]), mode="drop")
        for index, pool in enumerate(cache.keys + cache.values)
    )
    return cache.replace(
        keys=pools[: len(cache.keys)],
        values=pools[len(cache.keys) :],
        pos=cache.pos.at[seq, jnp.where(real, at.column, cache.context)].set(part.pos, mode="drop"),
        prefix=cache.prefix.at[seq].set(jnp.minimum(part.prefix, cache.lengths[seq])),
    )
