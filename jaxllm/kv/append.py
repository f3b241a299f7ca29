"""Finding cells for new tokens and listing them in their rows."""

import enum

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxllm.arrays import integers
from jaxllm.kernels.interface import Placement
from jaxllm.kv.cache import KVCache


class Status(enum.IntEnum):
    """How a step ended. Unless it is OK, the cache is as it was."""

    OK = 0
    POOL_FULL = 1
    CONTEXT_FULL = 2
    POSITION_TOO_LARGE = 3
    BAD_TOKEN = 4
    BAD_SEQUENCE = 5
    STATE_LOST = 6


def append(
    cache: KVCache,
    tokens: Int[ArrayLike, "*tokens"] | list,
    seq: Int[ArrayLike, "..."] | list,
    *,
    vocab_size: int = 2**31 - 1,
    positions: int = 2**31 - 1,
) -> tuple[KVCache, Placement, Int[Array, ""]]:
    """Lists tokens, of any shape, at the ends of their sequences: all of them, or none.

    `seq` is broadcast to the tokens, and -1 marks padding. The third result is a `Status`. The new
    cells hold nothing until `attend` writes them.

    >>> shape = {"layers": 1, "kv_heads": 1, "head_dim": 8}
    >>> cache = kv.KVCache.empty(sequences=2, context=8, cells=16, **shape)
    >>> cache, at, status = kv.append(cache, [[5, 0], [6, 7]], seq=[[0, -1], [1, 1]])
    >>> cache.lengths.tolist(), at.positions.tolist()
    ([1, 2], [[0, 0], [0, 1]])
    """
    tokens, seq = jnp.broadcast_arrays(integers(tokens), integers(seq, "sequence numbers"))
    shape, tokens, seq = tokens.shape, tokens.ravel(), seq.ravel()
    real = seq >= 0
    member = seq[:, None] == jnp.arange(cache.sequences)
    added = member.sum(0, dtype=jnp.int32)
    rank = (member.cumsum(0, dtype=jnp.int32) - 1).sum(1, where=member)  # within its sequence
    index, pos = cache.lengths[seq] + rank, cache.next_positions[seq] + rank

    problems = {
        Status.BAD_SEQUENCE: ~member.any(1),
        Status.BAD_TOKEN: (tokens < 0) | (tokens >= vocab_size),
        Status.CONTEXT_FULL: index >= cache.context,
        # A shift may have taken earlier tokens further than the last.
        Status.POSITION_TOO_LARGE: jnp.maximum(pos, cache.pos.max(1)[seq]) >= positions,
        Status.POOL_FULL: added.sum() > cache.free_cells,
    }
    if cache.state_lengths is not None:
        problems[Status.STATE_LOST] = state_is_lost(cache)[seq]
    found = jnp.stack([real & bad for bad in problems.values()]).any(1)
    status = jnp.select(list(found), list(problems))
    ok = status == Status.OK

    cells = _allocate(cache, seq, rank, added)
    entry = jnp.where(real & ok, seq, cache.sequences), index
    appended = cache.replace(
        cells=cache.cells.at[entry].set(cells, mode="drop"),
        pos=cache.pos.at[entry].set(pos, mode="drop"),
        tokens=cache.tokens.at[entry].set(tokens, mode="drop"),
        prefix=cache.prefix + jnp.where(ok & (cache.prefix == cache.lengths), added, 0),
        users=cache.users.at[cells].add(real & ok, mode="drop"),
    )
    if cache.state_lengths is not None:
        lengths = jnp.where(ok & (added > 0), appended.lengths, cache.state_lengths)
        appended = appended.replace(state_lengths=lengths)
    written = jnp.where(ok, added.sum(dtype=jnp.int32), 0)
    at = Placement(appended.cells, appended.pos, seq.reshape(shape), index.reshape(shape), written)
    return appended, at, status


def state_is_lost(cache: KVCache) -> Bool[Array, " sequences"]:
    """A state sums up a whole row, so it holds only while the row has done nothing but grow."""
    lengths = cache.lengths
    return ((cache.state_lengths != lengths) | (cache.prefix != lengths)) & (lengths > 0)


def _allocate(
    cache: KVCache,
    seq: Int[Array, " tokens"],
    rank: Int[Array, " tokens"],
    added: Int[Array, " sequences"],
) -> Int[Array, " tokens"]:
    """Each sequence fills its own last page, then opens empty ones, so rows lie in long runs.

    A page that is shared is left as it is, and no cell is ever copied. When empty pages run out,
    any free cell will do: a step fails only if the cells are really gone.
    """
    size = cache.page_size
    free = jnp.pad(cache.users == 0, (0, -len(cache.users) % size)).reshape(-1, size)

    last = cache.cells[jnp.arange(cache.sequences), jnp.maximum(cache.lengths - 1, 0)]
    after = jnp.arange(size) > (last % size)[:, None]
    own = (last >= 0) & (cache.users[last] == 1) & free[last // size].all(1, where=after)
    room = jnp.where(own, after.sum(1), 0)
    opened = -(-jnp.maximum(added - room, 0) // size)

    # Both ways share one search: a branch would compile twice, and make a GPU wait for its host.
    empty = free.all(1, keepdims=True)
    paged = opened.sum() <= empty.sum()
    room, claimed = jnp.where(paged, room, 0), jnp.where(paged, opened * size, added)
    beyond = rank - room[seq]
    opening = _nth(jnp.where(paged, empty, free), (claimed.cumsum() - claimed)[seq] + beyond)
    return jnp.where(beyond < 0, last[seq] + 1 + rank, opening).astype(jnp.int32)


def _nth(flags: Bool[Array, "pages size"], n: Int[Array, " tokens"]) -> Int[Array, " tokens"]:
    """The cell with the n-th true flag: first its page, then its place there."""
    counts = flags.sum(1)
    ends = counts.cumsum()
    page = jnp.searchsorted(ends, n, side="right", method="scan_unrolled")
    within = n - (ends - counts)[page]
    return page * flags.shape[1] + (flags[page].cumsum(1) <= within[:, None]).sum(1)
