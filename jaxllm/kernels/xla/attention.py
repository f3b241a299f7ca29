"""Attention in plain JAX at fixed shapes: a tile of queries against a block of keys.

Blocks are counted from the start of the row and joined by an online softmax. A block that a query
cannot see multiplies its sums by one and adds zero, so its neighbours never show in its result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxllm.kernels.cells import cache_type_of, decode, encode, stored_size
from jaxllm.kernels.interface import AttentionParams, Placement, Pool
from jaxllm.kernels.matrix import product

UNSEEN = -1e30  # finite, so that two unseen scores differ by zero and not by NaN
_Sums = tuple[Array, Array, Array]  # the peak score, and the sums of weights and of values


class Tiling(NamedTuple):
    queries: int = 16
    keys: int = 128
    dtype: DTypeLike = jnp.float32  # of the products' operands
    heads_apart: bool = True  # so that a head's bits do not depend on how many a device holds


def rotate(
    x: Float[Array, "tokens heads head_dim"], angles: Float[Array, "tokens rope_dims"]
) -> Float[Array, "tokens heads head_dim"]:
    half = angles.shape[-1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    a, b, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def store(
    k: Float[Array, "new kv_heads head_dim"],
    v: Float[Array, "new kv_heads value_dim"],
    keys: Pool,
    values: Pool,
    at: Placement,
) -> tuple[Pool, Pool]:
    """Writes the real tokens to their cells."""
    cells = jnp.where(jnp.arange(len(at.seq)) < at.real, at.cells[at.seq, at.column], len(keys))
    return write(keys, cells, k), write(values, cells, v)


def write(
    pool: Pool, cells: Int[Array, " tokens"], x: Float[Array, "tokens kv_heads head_dim"]
) -> Pool:
    """Skips cells past the pool's end. A cell may hold its heads as one padded run."""
    if not x.size:
        return pool
    flat = encode(x, pool.dtype).reshape(len(x), -1)
    padded = jnp.pad(flat, [(0, 0), (0, pool.shape[1] * pool.shape[2] - flat.shape[1])])
    return pool.at[cells].set(padded.reshape(len(x), *pool.shape[1:]), mode="drop")


def attend(
    q: Float[Array, "tokens heads head_dim"],
    keys: Pool,
    values: Pool,
    kv_heads: int,
    at: Placement,
    params: AttentionParams,
    tiling: Tiling,
) -> Float[Array, "tokens heads head_dim"]:
    count = lax.optimization_barrier(at.real)

    def attend_run(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Takes the tokens from `first` on that belong to one sequence, up to a tile of them."""
        first, out = state
        tokens = first + jnp.arange(tiling.queries)
        stranger = (at.seq[tokens] != at.seq[first]) | (tokens >= count)
        length = jnp.where(stranger.any(), stranger.argmax(), tiling.queries)
        tokens = jnp.minimum(tokens, first + length - 1)
        seq, newest = at.seq[first], at.column[tokens]
        result = attend_tile(q[tokens], seq, newest, keys, values, kv_heads, at, params, tiling)
        return first + length, out.at[tokens].set(result)

    start = jnp.int32(0), jnp.zeros_like(q)
    return lax.while_loop(lambda state: state[0] < count, attend_run, start)[1]


def attend_tile(
    q: Float[Array, "queries heads head_dim"],
    seq: Int[Array, ""],
    newest: Int[Array, " queries"],
    keys: Pool,
    values: Pool,
    kv_heads: int,
    at: Placement,
    params: AttentionParams,
    tiling: Tiling,
) -> Float[Array, "queries heads head_dim"]:
    size, head_dim = tiling.keys, q.shape[-1]
    # Devices split the query heads of a latent, so each of those is a group by itself.
    latent = not values.size
    groups = q.shape[1] if latent and tiling.heads_apart else kv_heads
    oldest = jnp.maximum(newest - params.window + 1, 0) if params.window else jnp.zeros_like(newest)

    def over_heads(compute: Callable, *operands: Any) -> Any:
        return (_one_at_a_time(compute) if tiling.heads_apart else jax.vmap(compute))(*operands)

    def read(pool: Pool, cells: Int[Array, " keys"]) -> Float[Array, "kv_heads keys head_dim"]:
        stored = stored_size(head_dim, cache_type_of(pool.dtype))
        flat = pool[cells].reshape(size, -1)[:, : kv_heads * stored]
        return decode(flat.reshape(size, kv_heads, stored), head_dim).swapaxes(0, 1)

    def add_block(block: Array | int, state: _Sums) -> _Sums:
        index = block * size + jnp.arange(size)
        # Past the row's end, reread its last cell: a stale infinity there would make NaN.
        within = jnp.minimum(index, newest[-1])
        cells, angles = at.cells[seq, within], params.rope[at.pos[seq, within]]
        seen = ((index >= oldest[:, None]) & (index <= newest[:, None]))[:, None]

        def add_head(q: Array, k: Array, v: Array, state: _Sums) -> _Sums:
            peak, total, sums = state
            k = rotate(k[:, None], angles)[:, 0].astype(tiling.dtype)
            scores = product(q.reshape(-1, head_dim), k, transposed=True) * params.scale
            if params.cap:
                scores = jnp.tanh(scores / params.cap) * params.cap
            scores = jnp.where(seen, scores.reshape(len(q), -1, size), UNSEEN)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = (
                jnp.where(seen, jnp.exp(scores - new_peak), 0),
                jnp.exp(peak - new_peak),
            )
            mixed = product(weights.reshape(-1, size).astype(k.dtype), v.astype(k.dtype))
            total = total * decay + weights.sum(-1, keepdims=True)
            return new_peak, total, sums * decay + mixed.reshape(sums.shape)

        k = read(keys, cells)
        if latent:
            return over_heads(lambda q, state: add_head(q, k[0], k[0], state), grouped, state)
        return over_heads(add_head, grouped, k, read(values, cells), state)

    angles = params.rope[at.pos[seq, newest]]
    grouped = q.reshape(len(q), groups, -1, head_dim).swapaxes(0, 1)
    grouped = over_heads(lambda q: rotate(q, angles).astype(tiling.dtype), grouped)
    zeros = jnp.zeros(grouped.shape, jnp.float32)
    state = zeros[..., :1] + UNSEEN, zeros[..., :1], zeros
    if params.sinks is not None:  # the first score of each softmax
        state = zeros[..., :1] + params.sinks.reshape(groups, 1, -1, 1), zeros[..., :1] + 1, zeros
    if not tiling.heads_apart and at.cells.shape[1] <= size:
        _, total, sums = add_block(0, state)
    else:
        _, total, sums = lax.fori_loop(oldest[0] // size, newest[-1] // size + 1, add_block, state)
    return (sums / total).swapaxes(0, 1).reshape(q.shape)


def _one_at_a_time(compute: Callable) -> Callable:
    """Like `jax.vmap`, but a loop whose length is hidden, or XLA would inline a single turn."""

    def run(*operands: Any) -> Any:
        def turn(index: Array, out: Any) -> Any:
            new = compute(*jax.tree.map(lambda x: x[index], operands))
            return jax.tree.map(lambda stack, x: stack.at[index].set(x), out, new)

        out = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(compute), *operands))
        return lax.fori_loop(0, lax.optimization_barrier(jnp.int32(len(operands[0]))), turn, out)

    return run
