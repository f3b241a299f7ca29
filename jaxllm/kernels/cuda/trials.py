"""The first-use trials that only this back end needs. See first_use.py."""

from collections.abc import Sequence
from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from jaxllm.kernels.first_use import Results, normal, random_weights
from jaxllm.kernels.interface import Function, Kernels


def experts(kernels: Kernels, sizes: Sequence[int], kind: str) -> Results:
    """Two stacks of matrices at once, of which one matrix gets no rows."""
    x, bounds = normal(sizes[0], 512), np.array([0, 3, 3, sizes[0] // 2, sizes[0]])
    stacks = [kernels.pack(random_weights(kind, 4, outputs, 512)) for outputs in (96, 40)]
    for tokens in sizes:
        own = np.maximum(bounds - (sizes[0] - tokens), 0).astype(np.int32)
        yield np.concatenate(jax.jit(kernels.linears)(x[-tokens:], stacks, own), 1)


def sampler(kernels: Kernels, sizes: Sequence[int]) -> Results:
    def all_rows(*rows: Array) -> Array:
        if kernels.rows_at_once:
            return jax.vmap(partial(sampler_operations, kernels))(*rows)
        return lax.map(lambda row: sampler_operations(kernels, *row), rows)

    x, keys = 3 * normal(sizes[0], 10_001), np.arange(2 * sizes[0], dtype=np.uint32).reshape(-1, 2)
    for rows in sizes:
        yield jax.jit(all_rows)(x[-rows:], keys[-rows:])


def sampler_operations(
    kernels: Kernels, x: Float[Array, " n"], key: UInt32[Array, "2"]
) -> Float[Array, " results"]:
    positive = jnp.abs(x)
    results = [kernels.apply(name, positive, x) for name in get_args(Function)]
    results += kernels.multiply_add(x, x[0], x[1]), kernels.divide(x, x[::-1])
    results += kernels.sqrt(positive), kernels.log_softmax(x), kernels.total(x)
    results.append(kernels.shortest_prefix(jnp.rint(x), jnp.ones(len(x), int), jnp.int32(1000)))
    results.append(kernels.gumbel_argmax(x, key))
    return jnp.hstack([y.astype(jnp.float32) for y in results])
