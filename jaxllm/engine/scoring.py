"""The log-probabilities of given tokens, with the same bits that a draw of them would report."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels import Kernels


def score_targets(
    kernels: Kernels, logits: Float[Array, "outputs vocab"], targets: Mapping[int, int]
) -> dict[int, tuple[float, bool]]:
    """For each output in `targets`, that token's log-probability and whether it is the best."""
    if not targets:
        return {}
    tokens = np.array([targets.get(output, -1) for output in range(len(logits))], np.int32)
    log_ps, best = (x.tolist() for x in jax.device_get(_score(kernels, logits, tokens)))
    return {output: (log_ps[output], best[output]) for output in targets}


@partial(jax.jit, static_argnames="kernels")
def _score(
    kernels: Kernels, logits: Float[Array, "outputs vocab"], tokens: Int[Array, " outputs"]
) -> tuple[Float[Array, " outputs"], Bool[Array, " outputs"]]:
    def score(output: Array) -> tuple[Array, Array]:
        row, token = logits[output], tokens[output]
        # Among equals, the lowest id is the greedy choice.
        beaten = jnp.where(jnp.arange(len(row)) < token, row >= row[token], row > row[token])
        return kernels.log_softmax(row)[token], ~beaten.any()

    def if_wanted(output: Array) -> tuple[Array, Array]:
        return lax.cond(tokens[output] >= 0, score, lambda _: (jnp.float32(0), False), output)

    return lax.map(if_wanted, jnp.arange(len(tokens)))
