"""One sequence's cells on the host, in the order of its row."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.kv.append import append
from jaxllm.kv.cache import KVCache

_CHUNK = 256  # cells that move at a time, so that every length shares one compiled shape


class CellLayout(NamedTuple):
    """A cell's `size` numbers lie in equal groups, one a device, each padded at its end."""

    size: int
    groups: int
    shape: tuple[int, int]


class Snapshot(NamedTuple):
    contents: Float[np.ndarray, "2*layers tokens kv_heads head_dim"]  # all keys, then all values
    pos: Int[np.ndarray, " tokens"]
    tokens: Int[np.ndarray, " tokens"]
    prefix: int

    def head(self, count: int) -> "Snapshot":
        parts = self.contents[:, :count], self.pos[:count], self.tokens[:count]
        return Snapshot(*parts, min(self.prefix, count))

    def without(self, start: int, end: int) -> "Snapshot":
        """Drops some entries, and shifts the later ones down to close the gap."""
        contents = np.delete(self.contents, slice(start, end), axis=1)
        tokens = np.delete(self.tokens, slice(start, end))
        return Snapshot(contents, self.pos[: len(tokens)], tokens, min(self.prefix, start))

    def regrouped(self, old: CellLayout, new: CellLayout) -> "Snapshot":
        cells, room = self.contents.shape[:2], math.prod(new.shape)
        if old.shape == new.shape and (old.groups == new.groups or room == new.size):
            return self
        groups = self.contents.reshape(*cells, old.groups, math.prod(old.shape) // old.groups)
        numbers, each = groups[..., : old.size // old.groups], new.size // new.groups
        contents = np.zeros((*cells, new.groups, room // new.groups), numbers.dtype)
        contents[..., :each] = numbers.reshape(*cells, new.groups, each)
        return self._replace(contents=contents.reshape(*cells, *new.shape))


def take(cache: KVCache, seq: int) -> Snapshot:
    cells = np.array(cache.cells)[seq]
    cells = cells[cells >= 0]
    pools = cache.keys + cache.values
    contents = np.empty((len(pools), len(cells), *pools[0].shape[1:]), pools[0].dtype)
    for start in range(0, len(cells), _CHUNK):
        part = cells[start : start + _CHUNK]
        gathered = _gather(pools, np.resize(part, _CHUNK))
        if not gathered.is_fully_addressable:  # some heads are on other hosts
            gathered = jax.device_put(gathered, cache.cells.sharding)
        contents[:, start : start + _CHUNK] = np.asarray(gathered)[:, : len(part)]
    pos, tokens = (np.array(rows)[seq, : len(cells)] for rows in (cache.pos, cache.tokens))
    return Snapshot(contents, pos, tokens, int(np.array(cache.prefix)[seq]))


def restore(cache: KVCache, seq: int, snapshot: Snapshot) -> KVCache:
    """Fills an empty row, in place. The caller has made sure that the cells are free."""
    for start in range(0, len(snapshot.tokens), _CHUNK):
        count = min(_CHUNK, len(snapshot.tokens) - start)
        places = np.minimum(np.arange(_CHUNK), count - 1) + start
        parts = snapshot.contents.take(places, 1), snapshot.pos[places], snapshot.tokens[places]
        cache = _put(cache, seq, Snapshot(*parts, snapshot.prefix), count)
    return cache


@jax.jit
def _gather(pools: tuple[Array, ...], cells: Int[Array, " chunk"]) -> Array:
    return jnp.stack([pool[cells] for pool in pools])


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
        pool.at[cells].set(part.contents[index], mode="drop")
        for index, pool in enumerate(cache.keys + cache.values)
    )
    return cache.replace(
        keys=pools[: len(cache.keys)],
        values=pools[len(cache.keys) :],
        pos=cache.pos.at[seq, jnp.where(real, at.column, cache.context)].set(part.pos, mode="drop"),
        prefix=cache.prefix.at[seq].set(jnp.minimum(part.prefix, cache.lengths[seq])),
    )
