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
from jaxllm.kernels.interface import Activated, Function, Inputs, Kernels, Normed
from jaxllm.kernels.matrix import Matrix


def experts(kernels: Kernels, sizes: Sequence[int], kind: str) -> Results:
    """Two stacks of matrices at once, of which one matrix gets no rows."""
    x, bounds = normal(sizes[0], 512), np.array([0, 3, 3, sizes[0] // 2, sizes[0]])
    stacks = [kernels.pack(random_weights(kind, 4, outputs, 512)) for outputs in (96, 40)]
    for tokens in sizes:
        own = np.maximum(bounds - (sizes[0] - tokens), 0).astype(np.int32)
        yield jnp.concatenate(jax.jit(kernels.linears)(x[-tokens:], stacks, own), 1)

    # The reference would round these inputs otherwise, so the kernels are held to themselves.
    def fusing_differs(x: Array, stacks: list[Matrix], bounds: Array) -> Array:
        forms: list[Inputs] = [Normed(x, x[0], None, 1e-5), Activated("silu", x, x[::-1])]
        return jnp.stack([
            kernels.fused_linears(form, stacks[:1], bounds, x[:, :96])[0]
            != x[:, :96] + kernels.linear(kernels.computed(form, bounds[-1]), stacks[0], bounds)
            for form in forms
        ])  # fmt: skip

    if jax.jit(fusing_differs)(x, stacks, bounds.astype(np.int32)).any():
        raise ArithmeticError("it rounds otherwise when fused with a norm or an activation")


def loop(kernels: Kernels, sizes: Sequence[int]) -> Results:
    """Kernels in a branch in a loop, as a burst has them."""

    def turn(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, x = carry
        token = kernels.gumbel_argmax(x, jnp.full(2, done, jnp.uint32))
        return done + 1, lax.cond(done % 2, kernels.log_softmax, jnp.negative, x).at[token].set(0)

    def run(x: Array, turns: Array) -> Array:
        return lax.while_loop(lambda carry: carry[0] < turns, turn, (jnp.int32(0), x))[1][None]

    compiled = jax.jit(run, compiler_options=kernels.compiler_options)
    yield jnp.concatenate([compiled(normal(10_001), np.int32(turns)) for turns in (5, 2)], 1)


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
    terms, rows = x[:3000].reshape(6, -1), jnp.array([[4, 0, 3], [1, 5, 2]])
    results.append(kernels.weighted_sum(terms, rows, terms[:2, :3], jnp.int32(2)).ravel())
    results.append(kernels.gumbel_argmax(x, key))
    return jnp.hstack([y.astype(jnp.float32) for y in results])
