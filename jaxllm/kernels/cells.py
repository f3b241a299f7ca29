"""How a pool stores one head of a key or value: as floats of some width, or as 8-bit codes.

A `q8_0` head is its int8 codes, then the two bytes of a float16 scale for each 32 of them.
"""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxllm import asserts

DTYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16, "q8_0": jnp.int8}
_SCALED = 32


def cache_type_of(dtype: DTypeLike) -> str:
    given = jnp.dtype(dtype)
    return next((name for name, known in DTYPES.items() if given == known), given.name)


def stored_size(head_dim: int, cache_type: str) -> int:
    return head_dim + 2 * -(-head_dim // _SCALED) if cache_type == "q8_0" else head_dim


def check_pools(k: Array, v: Array, keys: Array, values: Array) -> None:
    """For kernels that read raw memory, in which a cell is its heads and no padding."""
    for new, pool in (k, keys), (v, values):
        size = stored_size(new.shape[2], cache_type_of(keys.dtype))
        asserts.assert_shape(pool, (None, new.shape[1], size))


def encode(x: Float[Array, "*heads head_dim"], dtype: DTypeLike) -> Shaped[Array, "*heads stored"]:
    if jnp.dtype(dtype) != jnp.int8:
        return x.astype(dtype)
    *heads, head_dim = x.shape
    padding = [(0, 0)] * len(heads) + [(0, -head_dim % _SCALED)]
    blocks = jnp.pad(x, padding).reshape(*heads, -1, _SCALED)
    scales = (jnp.abs(blocks).max(-1) * (1 / 127)).astype(jnp.float16)
    # The barrier keeps XLA from turning the division into a product at some shapes only.
    steps = lax.optimization_barrier(_spread(scales, head_dim))
    codes = jnp.where(steps > 0, jnp.rint(jnp.clip(x / steps, -127, 127)), 0)
    return jnp.concatenate([codes.astype(jnp.int8), scales.view(jnp.int8)], axis=-1)


def decode(
    stored: Shaped[Array, "*heads stored"], head_dim: int
) -> Float[Array, "*heads head_dim"]:
    values = stored[..., :head_dim].astype(jnp.float32)
    if stored.dtype != jnp.int8:
        return values
    return values * _spread(stored[..., head_dim:].view(jnp.float16), head_dim)


def _spread(
    scales: Float[Array, "*heads blocks"], head_dim: int
) -> Float[Array, "*heads head_dim"]:
    return jnp.repeat(scales.astype(jnp.float32), _SCALED, axis=-1)[..., :head_dim]
