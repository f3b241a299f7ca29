"""Attention over the cache, for a model that is not one of ours."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxllm.arrays import packed, take
from jaxllm.errors import InputError
from jaxllm.kernels import Kernels, choose
from jaxllm.kernels.interface import AttentionParams, Placement
from jaxllm.kv.cache import KVCache

_FLOATS = jnp.float32, jnp.float16, jnp.bfloat16


def attend(
    cache: KVCache,
    at: Placement,
    layer: int,
    q: Float[Array, "*tokens heads head_dim"],
    k: Float[Array, "*tokens kv_heads head_dim"],
    v: Float[Array, "*tokens kv_heads head_dim"],
    *,
    scale: float | None = None,
    window: int | None = None,
    rope: Float[ArrayLike, "positions rope_dims"] | None = None,
    kernels: Kernels | None = None,
) -> tuple[KVCache, Float[Array, "*tokens heads head_dim"]]:
    """Stores a layer's k and v for the tokens that `append` placed, and attends causally.

    `scale` is `head_dim ** -0.5` by default, and a `window` counts the token itself. `rope` has the
    cosines and then the sines for each position, and rotates the pairs (j, j + rope_dims / 2) of q
    and k. Padding gets zeros. A token that `append` refused, or that is past `rope`, gets NaN.

    >>> shape = {"layers": 1, "kv_heads": 1, "head_dim": 2}
    >>> cache = kv.KVCache.empty(sequences=1, context=8, cells=8, **shape)
    >>> cache, at, status = kv.append(cache, [5, 6], seq=0)
    >>> v = jnp.array([[[1.0, 2.0]], [[3.0, 4.0]]])
    >>> cache, y = kv.attend(cache, at, 0, jnp.zeros_like(v), jnp.zeros_like(v), v)
    >>> y[:, 0].tolist()
    [[1.0, 2.0], [2.0, 3.0]]
    """
    table = jnp.zeros((1, 0), jnp.float32) if rope is None else jnp.asarray(rope, jnp.float32)
    _check(cache, at, layer, (q, k, v), table, window)
    keys, values = list(cache.keys), list(cache.values)
    kernels, cell = kernels or choose(), keys[layer].shape[1:]
    if kernels.cell_shape(*cell) != cell:  # a TPU's own kernel reads only padded cells
        kernels = choose("xla")

    lost = at.real == 0
    if rope is not None:  # Kernels do not check a position against the table.
        lost |= (at.pos.max(1)[at.seq] >= len(table)) & (at.seq >= 0)
    order, ranks = packed(at.seq.ravel() >= 0)
    seq, column = take(at.seq.ravel(), order, -1), take(at.column.ravel(), order, 0)
    flat = Placement(at.cells, jnp.minimum(at.pos, len(table) - 1), seq, column, at.real)
    shape, dtype = q.shape, q.dtype
    q, k, v = (jnp.asarray(x, jnp.float32).reshape(-1, *x.shape[-2:])[order] for x in (q, k, v))
    params = AttentionParams(table, cell[1] ** -0.5 if scale is None else scale, window)
    y, keys[layer], values[layer] = kernels.attention(
        q, k, v, keys[layer], values[layer], flat, params
    )
    y = jnp.where(lost[..., None, None], jnp.nan, y[ranks].reshape(shape))
    y = jnp.where(at.seq[..., None, None] >= 0, y, 0).astype(dtype)
    return cache.replace(keys=tuple(keys), values=tuple(values)), y


def _check(
    cache: KVCache, at: Placement, layer: int, qkv: tuple, rope: Array, window: int | None
) -> None:
    """The kernels read raw memory, and trust these shapes."""
    if not 0 <= layer < len(cache.keys):
        raise InputError(f"the cache has layers 0 to {len(cache.keys) - 1}, and no {layer}")
    pool, (q, k, v) = cache.keys[layer], (x.shape for x in qkv)
    (kv_heads, size), tokens = pool.shape[1:], at.seq.shape
    if pool.dtype not in _FLOATS:
        raise InputError(f"attend needs a cache of float32, float16 or bfloat16, not {pool.dtype}")
    if not k == v == (*tokens, kv_heads, size):
        raise InputError(f"k and v must have shape {(*tokens, kv_heads, size)}, not {k} and {v}")
    if len(q) != len(k) or (*q[:-2], q[-1]) != (*tokens, size) or q[-2] % kv_heads:
        raise InputError(f"q must have shape {k}, or a multiple of its heads, not {q}")
    if rope.ndim != 2 or not len(rope) or rope.shape[1] % 2 or rope.shape[1] > size:
        raise InputError(f"rope must be [positions, an even size up to {size}], not {rope.shape}")
    if window is not None and window < 1:
        raise InputError(f"window must be at least 1, not {window}")
    if at.cells.shape != cache.cells.shape:
        raise InputError("this placement comes from another cache")
