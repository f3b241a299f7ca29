"""Edits to sequences. They take positions, change only the rows, and never touch a cell.

A range is the positions `start <= p < end`; an `end` of None or below zero means no end. `seq` is a
sequence's number, or None or below zero for all of them. Every argument may be traced.

A recurrent layer's state follows `reorder`, the emptying of a sequence and a copy of a whole one.
Any other edit raises. Under `jit` it cannot, and the next step ends with `Status.STATE_LOST`.
"""

import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxllm.arrays import for_each_row, is_traced, take
from jaxllm.errors import InputError
from jaxllm.kv.append import state_is_lost
from jaxllm.kv.cache import KVCache

Rows = Int[Array, "sequences context"]
Chosen = Bool[Array, "sequences context"]


def remove(
    cache: KVCache, seq: ArrayLike | None = None, start: ArrayLike = 0, end: ArrayLike | None = None
) -> KVCache:
    """Drops the tokens in a range. The others keep their positions."""
    return _move(cache, jnp.where(_select(cache, seq, start, end), -1, cache.pos))


def keep(
    cache: KVCache, seq: ArrayLike | None, start: ArrayLike = 0, end: ArrayLike | None = None
) -> KVCache:
    """Drops everything but a range of `seq`, other sequences included."""
    return _move(cache, jnp.where(_select(cache, seq, start, end), cache.pos, -1))


def shift(
    cache: KVCache, seq: ArrayLike | None, start: ArrayLike, end: ArrayLike | None, delta: ArrayLike
) -> KVCache:
    """Adds `delta` to the positions in a range, and drops the tokens that fall below zero."""
    return _move(cache, jnp.where(_select(cache, seq, start, end), cache.pos + delta, cache.pos))


def divide(
    cache: KVCache, seq: ArrayLike | None, start: ArrayLike, end: ArrayLike | None, by: ArrayLike
) -> KVCache:
    """Divides the positions in a range, rounding down. A divisor below 1 changes nothing."""
    divided = cache.pos // jnp.maximum(by, 1)
    return _move(cache, jnp.where(_select(cache, seq, start, end), divided, cache.pos))


def copy(
    cache: KVCache,
    source: ArrayLike,
    target: ArrayLike | None,
    start: ArrayLike = 0,
    end: ArrayLike | None = None,
) -> KVCache:
    """Makes `target` share a range of `source`, in place of what it had at those positions.

    Should the result outgrow the row, its tail is cut, and the next step reports a full context.
    """
    _require_known(cache, source, lowest=0)
    takers = _sequences(cache, target) & (jnp.arange(cache.sequences) != source)[:, None]
    replaced = _select(cache, None, start, end)
    own = cache.pos >= 0
    before = own & (~takers | (cache.pos < start))
    parts = [before, takers & replaced[source], own & ~before & ~replaced]

    def lay_out(rows: Rows) -> Rows:
        laid = jnp.concatenate([rows, jnp.broadcast_to(rows[source], rows.shape), rows], axis=1)
        return _compact(laid, jnp.concatenate(parts, axis=1))[:, : cache.context]

    cells, pos, tokens = map(lay_out, (cache.cells, cache.pos, cache.tokens))

    def true_prefix_of(rows: Array, positions: Array, prefix: Array) -> Int[Array, " sequences"]:
        return jnp.minimum(_leading((cells == rows) & (pos == positions)), prefix)

    prefix = jnp.maximum(
        true_prefix_of(cache.cells, cache.pos, cache.prefix),
        true_prefix_of(cache.cells[source], cache.pos[source], cache.prefix[source]),
    )
    copied = _with_rows(cache, cells, pos, tokens, prefix)
    if cache.state_lengths is not None:
        whole = (cells == cache.cells[source]).all(1)
        origin = jnp.where(whole & takers[:, 0], source, jnp.arange(cache.sequences))
        follows = whole | (cells == cache.cells).all(1)
        copied = copied.replace(
            states=tuple(state[origin] for state in cache.states),
            state_lengths=jnp.where(follows, cache.state_lengths[origin], -1),
        )
    return _followed(cache, copied)


def reorder(cache: KVCache, parents: Int[ArrayLike, " sequences"] | Sequence[int]) -> KVCache:
    """Sequence i becomes what sequence `parents[i]` was, or empty for -1. Cells are shared.

    >>> cache, _ = jaxllm.prefill(model, model.new_cache(3), [[5, 6, 7], [8]])
    >>> kv.reorder(cache, [1, 0, 0]).lengths.tolist()
    [1, 3, 3]
    """
    chosen = for_each_row(parents, cache.sequences, "parents")
    if not is_traced(chosen):
        _require_known(cache, max(chosen.tolist()))
    cells, pos, tokens = (take(x, chosen, -1) for x in (cache.cells, cache.pos, cache.tokens))
    reordered = _with_rows(cache, cells, pos, tokens, take(cache.prefix, chosen, 0))
    states, lengths = jax.tree.map(lambda x: x[chosen], (cache.states, cache.state_lengths))
    return reordered.replace(states=states, state_lengths=lengths)


def _followed(old: KVCache, new: KVCache) -> KVCache:
    """Refuses an edit that a recurrent state cannot follow, unless it is traced."""
    if new.state_lengths is not None:
        lost = state_is_lost(new) & ~state_is_lost(old)
        if not is_traced(lost) and lost.any():
            raise InputError(
                f"{new.state_kind} layers cannot follow this edit of sequence {lost.argmax()}: "
                "their recurrent state can only be copied whole, or emptied"
            )
    return new


def _require_known(cache: KVCache, seq: ArrayLike | None, lowest: float = -math.inf) -> None:
    """A traced number cannot be checked."""
    if isinstance(seq, numbers.Integral) and not lowest <= int(seq) < cache.sequences:
        raise InputError(f"the cache has sequences 0 to {cache.sequences - 1}, and no {seq}")


def _sequences(cache: KVCache, seq: ArrayLike | None) -> Bool[Array, "sequences 1"]:
    _require_known(cache, seq)
    seq = jnp.asarray(-1 if seq is None else seq)
    return ((jnp.arange(cache.sequences) == seq) | (seq < 0))[:, None]


def _select(
    cache: KVCache, seq: ArrayLike | None, start: ArrayLike, end: ArrayLike | None
) -> Chosen:
    end = jnp.asarray(-1 if end is None else end)
    in_range = (cache.pos >= jnp.maximum(start, 0)) & ((cache.pos < end) | (end < 0))
    return _sequences(cache, seq) & in_range


def _move(cache: KVCache, pos: Rows) -> KVCache:
    """Gives every entry a new position, and drops those whose position is negative."""
    prefix = jnp.minimum(cache.prefix, _leading(pos == cache.pos))
    cells, new_pos, tokens = (_compact(rows, pos >= 0) for rows in (cache.cells, pos, cache.tokens))
    return _followed(cache, _with_rows(cache, cells, new_pos, tokens, prefix))


def _leading(same: Chosen) -> Int[Array, " sequences"]:
    return jnp.where(same.all(1), same.shape[1], same.argmin(1)).astype(jnp.int32)


def _compact(rows: Rows, kept: Chosen) -> Rows:
    place = jnp.where(kept, kept.cumsum(1) - 1, rows.shape[1])
    empty = jnp.full(rows.shape, -1, jnp.int32)
    return empty.at[jnp.arange(len(rows))[:, None], place].set(rows, mode="drop")


def _with_rows(cache: KVCache, cells: Rows, pos: Rows, tokens: Rows, prefix: Array) -> KVCache:
    users = cache.users.at[cells].add(cells >= 0).at[cache.cells].subtract(cache.cells >= 0)
    return cache.replace(cells=cells, pos=pos, tokens=tokens, prefix=prefix, users=users)
