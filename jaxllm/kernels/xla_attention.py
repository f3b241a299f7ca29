"""Attention in plain JAX at fixed shapes: a tile of queries against a block of keys.

Blocks are counted from the start of the row and joined by an online softmax. A block that a query
cannot see multiplies its sums by one and adds zero, so its neighbours never show in its result.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import Focus, Placement, Pool

QUERIES = 16
KEYS = 128
_UNSEEN = -1e30  # finite, so that two unseen scores differ by zero and not by NaN


def rotate(
    x: Float[Array, "tokens heads head_dim"], angles: Float[Array, "tokens rope_dims"]
) -> Float[Array, "tokens heads head_dim"]:
    half = angles.shape[-1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    a, b, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def write(
    pool: Pool, cells: Int[Array, " tokens"], x: Float[Array, "tokens kv_heads head_dim"]
) -> Pool:
    """Skips cells past the pool's end. A cell may hold its heads as one padded run."""
    flat = x.astype(pool.dtype).reshape(len(x), -1)
    padded = jnp.pad(flat, [(0, 0), (0, pool.shape[1] * pool.shape[2] - flat.shape[1])])
    return pool.at[cells].set(padded.reshape(len(x), *pool.shape[1:]), mode="drop")


def attend(
    q: Float[Array, "tokens heads head_dim"],
    keys: Pool,
    values: Pool,
    kv_heads: int,
    at: Placement,
    focus: Focus,
) -> Float[Array, "tokens heads head_dim"]:
    count = lax.optimization_barrier(at.real)

    def attend_run(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Takes the tokens from `first` on that belong to one sequence, up to a tile of them."""
        first, out = state
        tokens = first + jnp.arange(QUERIES)
        stranger = (at.seq[tokens] != at.seq[first]) | (tokens >= count)
        length = jnp.where(stranger.any(), stranger.argmax(), QUERIES)
        tokens = jnp.minimum(tokens, first + length - 1)
        seq, newest = at.seq[first], at.column[tokens]
        result = _attend_tile(q[tokens], seq, newest, keys, values, kv_heads, at, focus)
        return first + length, out.at[tokens].set(result)

    start = jnp.int32(0), jnp.zeros_like(q)
    return lax.while_loop(lambda state: state[0] < count, attend_run, start)[1]


def _attend_tile(
    q: Float[Array, "queries heads head_dim"],
    seq: Int[Array, ""],
    newest: Int[Array, " queries"],
    keys: Pool,
    values: Pool,
    kv_heads: int,
    at: Placement,
    focus: Focus,
) -> Float[Array, "queries heads head_dim"]:
    oldest = jnp.maximum(newest - focus.window + 1, 0) if focus.window else jnp.zeros_like(newest)
    grouped = rotate(q, focus.rope[at.pos[seq, newest]])
    grouped = grouped.reshape(QUERIES, kv_heads, -1, q.shape[-1]).swapaxes(0, 1)

    def read(pool: Pool, cells: Int[Array, " keys"]) -> Float[Array, "keys kv_heads head_dim"]:
        flat = pool[cells].reshape(KEYS, -1)[:, : kv_heads * q.shape[-1]]
        return flat.reshape(KEYS, kv_heads, -1).astype(jnp.float32)

    def add_block(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, sums = state
        index = block * KEYS + jnp.arange(KEYS)
        # Past the row's end, reread its last cell: a stale infinity there would make NaN.
        within = jnp.minimum(index, newest[-1])
        cells = at.cells[seq, within]
        k = rotate(read(keys, cells), focus.rope[at.pos[seq, within]])
        scores = jnp.einsum("hqgd,khd->hqgk", grouped, k, precision="highest") * focus.scale
        if focus.cap:
            scores = jnp.tanh(scores / focus.cap) * focus.cap
        seen = ((index >= oldest[:, None]) & (index <= newest[:, None]))[:, None]
        scores = jnp.where(seen, scores, _UNSEEN)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.where(seen, jnp.exp(scores - new_peak), 0), jnp.exp(peak - new_peak)
        v = read(values, cells)
        products = jnp.einsum("hqgk,khd->hqgd", weights, v, precision="highest")
        return new_peak, total * decay + weights.sum(-1, keepdims=True), sums * decay + products

    zeros = jnp.zeros_like(grouped)
    state = zeros[..., :1] + _UNSEEN, zeros[..., :1], zeros
    _, total, sums = lax.fori_loop(oldest[0] // KEYS, newest[-1] // KEYS + 1, add_block, state)
    return (sums / total).swapaxes(0, 1).reshape(q.shape)
