"""The mixers in plain JAX, written to be differentiated. Only their derivatives ever run.

A row holds whole sequences end to end, and a token sees as many tokens before it as its `column`.
Work goes in blocks that are recomputed, so memory grows with the tokens and not with their square.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import AttentionParams
from jaxllm.kernels.interface.recurrent import L2_EPS, Gates, Keys, RecurrenceParams, Update
from jaxllm.kernels.xla.attention import UNSEEN, rotate

Columns = Int[Array, " tokens"]

_QUERIES = 128  # whose scores are held at once
_CHUNK = 64  # tokens between the states that a recurrence keeps


def attention(
    params: AttentionParams,
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads value_dim"],
    column: Columns,
) -> Float[Array, "tokens heads head_dim"]:
    angles, places = params.rope[column], jnp.arange(len(q))
    keys, values = rotate(k, angles), v if v.size else k
    grouped = rotate(q, angles).reshape(*k.shape[:2], -1, q.shape[-1]) * params.scale
    reach = jnp.minimum(column, params.window - 1) if params.window else column

    @jax.checkpoint
    def attend(token: tuple[Array, Array, Array]) -> Float[Array, "kv_heads group head_dim"]:
        query, place, reach = token
        scores = jnp.einsum("hgd,khd->hgk", query, keys)
        if params.cap:
            scores = jnp.tanh(scores / params.cap) * params.cap
        scores = jnp.where((places <= place) & (places >= place - reach), scores, UNSEEN)
        if params.sinks is not None:
            scores = jnp.concatenate([scores, params.sinks.reshape(len(query), -1, 1)], -1)
        return jnp.einsum("hgk,khd->hgd", jax.nn.softmax(scores)[..., : len(q)], values)

    return lax.map(attend, (grouped, places, reach), batch_size=_QUERIES).reshape(q.shape)


def convolution(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "width channels"],
    bias: Float[Array, " channels"] | None,
    column: Columns,
    silu: bool,
) -> Float[Array, "tokens channels"]:
    y = jnp.zeros_like(x) + (0 if bias is None else bias)
    for lag, factors in enumerate(weight[::-1]):
        y += jnp.where(column[:, None] >= lag, jnp.roll(x, lag, 0), 0) * factors
    return jax.nn.silu(y) if silu else y


def recurrence(
    gates: Gates,
    params: RecurrenceParams,
    q: Keys,
    k: Keys,
    v: Float[Array, "tokens heads value_dim"],
    step: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"] | None,
    column: Columns,
) -> Float[Array, "tokens heads value_dim"]:
    """The delta rule or Mamba-2, a chunk of tokens at a time, so that the work is in products."""
    step = jax.nn.softplus(step + gates.step_bias).clip(params.least_step, params.most_step)
    if beta is not None:
        q, k = (x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + L2_EPS) for x in (q, k))
    share = step if beta is None else jax.nn.sigmoid(beta)

    @jax.checkpoint
    def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, *rest = chunk
        by_head = jax.vmap(_chunk_of_head, (None, 0, 1, 1, 1, 1, 1, None), (0, 1))
        return by_head(beta is not None, state, q[:, gates.key_head], k[:, gates.key_head], *rest)

    start = jnp.zeros((v.shape[1], k.shape[2], v.shape[2]))
    _, y = lax.scan(advance, start, _chunks((q, k, v, -gates.rate * step, share, column)))
    y = params.scale * lax.collapse(y, 0, 2)[: len(v)]
    return y if gates.skip is None else y + gates.skip[:, None] * v


def _chunk_of_head(
    delta: bool,
    state: Float[Array, "key_dim value_dim"],
    q: Float[Array, "chunk key_dim"],
    k: Float[Array, "chunk key_dim"],
    v: Float[Array, "chunk value_dim"],
    log_decay: Float[Array, " chunk"],
    share: Float[Array, " chunk"],
    column: Int[Array, " chunk"],
) -> tuple[Float[Array, "key_dim value_dim"], Float[Array, "chunk value_dim"]]:
    """Token i finds `kept[i] * state`, and `left[i, j] * outer(k[j], written[j])` for each j."""
    places = jnp.arange(len(q))
    back = places[:, None] - places
    between = jnp.where(back > 0, log_decay[:, None], 0).cumsum(0)
    left = jnp.where((back >= 0) & (back <= column[:, None]), jnp.exp(between), 0)
    kept = jnp.where(column > places, jnp.exp(log_decay.cumsum()), 0)[:, None]

    written = share[:, None] * v
    if delta:  # each token writes what its key does not recall yet, which the earlier ones decide
        recalled = share[:, None] * jnp.tril(left * (k @ k.T), -1)
        missing = written - share[:, None] * kept * (k @ state)
        written = _inverse(recalled) @ missing
    y = kept * (q @ state) + (left * (q @ k.T)) @ written
    return kept[-1] * state + k.T @ (left[-1, :, None] * written), y


def _inverse(lower: Float[Array, "chunk chunk"]) -> Float[Array, "chunk chunk"]:
    """Of the identity plus a strictly lower triangle, from diagonal blocks that double in size.

    Not `solve_triangular`: on a CPU it holds one of XLA's threads while it waits for the others,
    so a few at once wait for ever.
    """
    places, inverse = np.arange(len(lower)), jnp.eye(len(lower))
    for level in range((len(lower) - 1).bit_length()):
        joining = jnp.where((places[:, None] ^ places) >> level == 1, lower, 0)
        inverse -= inverse @ joining @ inverse
    return inverse


def recur(update: Update, state: Array, x: Any, column: Columns) -> Array:
    """Any recurrence, a token at a time. `state` gives only the shape."""

    def advance(state: Array, token: tuple[Any, Array]) -> tuple[Array, Array]:
        return update(jnp.where(token[1] == 0, 0, state), token[0])

    by_chunk = jax.checkpoint(lambda state, chunk: lax.scan(advance, state, chunk))
    return lax.collapse(lax.scan(by_chunk, state, _chunks((x, column)))[1], 0, 2)[: len(column)]


def _chunks(tokens: Any) -> Any:
    """Cuts the first axis of each array into chunks, and fills the last with zeros."""

    def cut(x: Array) -> Array:
        padding = [(0, -len(x) % _CHUNK)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, _CHUNK, *x.shape[1:])

    return jax.tree.map(cut, tokens)
