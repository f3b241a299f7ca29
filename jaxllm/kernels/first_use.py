"""Trials that a kernel must pass on the device in front of it, before a model relies on it.

A trial runs one kernel on the last few of some tokens, for several sizes of step. Its results must
be close to the `xla` back end's, and each token's must have the same bits at every size.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllm.kernels.interface import AttentionParams, Kernels, Placement
from jaxllm.kernels.matrix import PLAIN_KINDS
from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor

_DTYPES = {kind: jnp.dtype(name) for name, kind in PLAIN_KINDS.items()}


@dataclass(frozen=True)
class Trial:
    run: Callable[..., Float[Array, "tokens ..."]]  # of the kernels, a size of step and `settings`
    settings: tuple
    sizes: tuple[int, ...]  # the largest first; one for each way in which a kernel tiles a step
    tolerance: float  # as a share of the largest result


def trials(heads: int, kv_heads: int, head_dim: int, cache_type: str) -> dict[str, Trial]:
    found = {
        f"{kind} weights": Trial(_linear, (kind,), (1024, 64, 1), 1e-4)
        for kind in (*_DTYPES, *FORMATS)
    }
    if cache_type in _DTYPES:
        # xla rounds nothing after the cache. The kernels round rotated keys and weights as it does.
        tolerance = max(4 * float(jnp.finfo(_DTYPES[cache_type]).eps), 1e-4)
        settings = heads, kv_heads, head_dim, cache_type
        found["attention"] = Trial(_attention, settings, (256, 64, 1), tolerance)
    return found | {"norms": Trial(_norm, (heads * head_dim,), (64, 1), 1e-4)}


@functools.cache
def fault(trial: Trial, kernels: Kernels, reference: Kernels) -> str | None:
    """What is wrong with a kernel, if anything."""
    try:
        whole, *parts = (np.asarray(trial.run(kernels, n, *trial.settings)) for n in trial.sizes)
    except Exception as error:  # each compiler has errors of its own
        cause = str(error).strip().partition("\n")[0][:200]
        return f"does not compile or run here ({type(error).__name__}: {cause})"
    expected = np.asarray(trial.run(reference, trial.sizes[0], *trial.settings))
    error_share = np.abs(whole - expected).max() / np.abs(expected).max()
    if not error_share <= trial.tolerance:
        return f"differs from xla by {error_share:.2g} of the largest result"
    if any((part != whole[-len(part) :]).any() for part in parts):
        return "gives other bits at another batch size"
    return None


def random_weights(kind: str, *shape: int) -> Tensor:
    if kind in _DTYPES:
        return _normal(1, *shape).astype(_DTYPES[kind])
    form, random = FORMATS[kind], np.random.default_rng(1)
    planes = {}
    for name, (width, dtype) in form.planes(shape[-1]).items():
        size = (*shape[:-1], width)
        factors = random.standard_normal(size) / 2**form.bits
        planes[name] = (factors if dtype.kind == "f" else random.integers(0, 2**32, size)).astype(
            dtype
        )
    return Quantized(kind, planes)


def _linear(kernels: Kernels, tokens: int, kind: str) -> Array:
    # Enough outputs that the longest step fills a GPU without splitting its sums.
    x, outputs = _last(tokens, 0, 1024), 4096
    matrix = kernels.pack(_trial_weights(kind, outputs, x.shape[1]))
    return jax.jit(kernels.linear)(x, matrix, np.array([0, tokens], np.int32))


_trial_weights = functools.lru_cache(1)(random_weights)


def _attention(
    kernels: Kernels, tokens: int, heads: int, kv_heads: int, head_dim: int, cache_type: str
) -> Array:
    """The end of one long row, half in runs and half scattered, with and without the options."""
    length, dtype = 2400, _DTYPES[cache_type]
    cells = np.arange(length, dtype=np.int32)
    np.random.default_rng(0).shuffle(cells[length // 2 :])
    pos = np.arange(length, dtype=np.int32) * 3 // 4
    column = np.arange(length - tokens, length, dtype=np.int32)
    at = Placement(cells[None], pos[None], 0 * column, column, np.int32(tokens))  # type: ignore[arg-type]
    k, v = (_normal(seed, length, kv_heads, head_dim).astype(dtype) for seed in (2, 3))
    shape = kernels.cell_shape(kv_heads, head_dim)
    pools = np.zeros((2, length, shape[0] * shape[1]), dtype)
    pools[:, cells[:-tokens], : kv_heads * head_dim] = np.stack([k, v]).reshape(2, length, -1)[
        :, :-tokens
    ]
    angles = _normal(4, length, head_dim // 2)

    def attend(angles: Array, *operands: Array) -> Array:
        results = []
        for dims, *options in (head_dim // 2, None, None), (head_dim // 4, 300, 5.0):
            rope = jnp.concatenate([jnp.cos(angles[:, :dims]), jnp.sin(angles[:, :dims])], 1)
            params = AttentionParams(rope, head_dim**-0.5, *options)  # type: ignore[arg-type]
            results.append(kernels.attention(*operands, params)[0])  # type: ignore[call-arg, arg-type]
        return jnp.stack(results, 1)

    q, new = _last(tokens, 5, heads, head_dim), (np.float32(x[-tokens:]) for x in (k, v))
    return jax.jit(attend)(angles, q, *new, *pools.reshape(2, length, *shape), at)


def _norm(kernels: Kernels, tokens: int, size: int) -> Array:
    def both(x: Array, weight: Array, bias: Array, count: Array) -> Array:
        return jnp.stack([kernels.norm(x, weight, b, 1e-5, count) for b in (None, bias)], 1)

    return jax.jit(both)(_last(tokens, 0, size) + 1, *_normal(1, 2, size), np.int32(tokens))


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _last(tokens: int, seed: int, *shape: int) -> np.ndarray:
    """Random rows that end in the same ones, however many are asked for."""
    return _normal(seed, tokens, *shape)[::-1].copy()
