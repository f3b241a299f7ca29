"""The likeliest tokens of a step, with the same log-probabilities that a draw reports."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels import Kernels
from jaxllm.options import MAX_ALTERNATIVES
from jaxllm.sampling.stage import largest


def alternatives(
    kernels: Kernels, logits: Float[Array, "outputs vocab"], wanted: Mapping[int, int]
) -> dict[int, tuple[tuple[int, float], ...]]:
    """For each output in `wanted`, that many of its likeliest tokens, best first."""
    if not wanted:
        return {}
    chosen = np.isin(np.arange(len(logits)), list(wanted))
    ids, log_ps = (np.asarray(x).tolist() for x in _likeliest(kernels, logits, chosen))
    return {
        output: tuple(zip(ids[output], log_ps[output], strict=True))[:count]
        for output, count in wanted.items()
    }


@partial(jax.jit, static_argnames="kernels")
def _likeliest(
    kernels: Kernels, logits: Float[Array, "outputs vocab"], chosen: Bool[Array, " outputs"]
) -> tuple[Int[Array, "outputs most"], Float[Array, "outputs most"]]:
    most = min(MAX_ALTERNATIVES, logits.shape[1])

    def best(row: Array) -> tuple[Array, Array]:
        _, ids = largest(row, most)
        return ids, kernels.log_softmax(row)[ids]

    nothing = jnp.zeros(most, jnp.int32), jnp.zeros(most, jnp.float32)
    return lax.map(lambda x: lax.cond(x[1], best, lambda _: nothing, x[0]), (logits, chosen))
