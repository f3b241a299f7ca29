"""One token's update of a recurrent state, with the order of every sum spelled out."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxllm.kernels.interface.recurrent import L2_EPS, Gates, RecurrenceParams

Tail = Float[Array, "_earlier channels"]
Matrix = Float[Array, "heads panels key_dim 32"]


def convolve(
    weight: Float[Array, "width channels"],
    bias: Float[Array, " channels"] | None,
    silu: bool,
    tail: Tail,
    x: Float[Array, " channels"],
) -> tuple[Tail, Float[Array, " channels"]]:
    window = jnp.concatenate([tail, x[None]])
    y = _total(window * weight, 0) + (0 if bias is None else bias)
    return window[1:], jax.nn.silu(y) if silu else y


def recurrence(
    gates: Gates, params: RecurrenceParams, state: Matrix, token: tuple[Array, ...]
) -> tuple[Matrix, Float[Array, "heads value_dim"]]:
    """`token` holds one row each of q, k, v, `gates.step` and `gates.beta`."""

    def recall(key: Float[Array, "heads key_dim"]) -> Float[Array, "heads value_dim"]:
        return _total(state * key[:, None, :, None], 2).reshape(v.shape)

    q, k, v, step, beta = token
    q, k = q[gates.key_head], k[gates.key_head]
    step = jax.nn.softplus(step + gates.step_bias).clip(params.least_step, params.most_step)
    state *= jnp.exp(-gates.rate * step)[:, None, None, None]
    if beta is None:
        change = step[:, None] * v
    else:
        q, k = (x * lax.rsqrt(_total(x * x, 1) + L2_EPS)[:, None] for x in (q, k))
        change = jax.nn.sigmoid(beta)[:, None] * (v - recall(k))
    state += k[:, None, :, None] * change.reshape(*state.shape[:2], 1, -1)
    y = params.scale * recall(q)
    return state, y if gates.skip is None else y + gates.skip[:, None] * v


def _total(x: Array, axis: int) -> Array:
    """Folds the axis in halves. A device's share of the heads then has the bits of the whole."""
    while (size := x.shape[axis]) > 1:
        low, high, odd = jnp.split(x, [size // 2, size // 2 * 2], axis)
        x = jnp.concatenate([low + high, odd], axis)
    return x.squeeze(axis)
