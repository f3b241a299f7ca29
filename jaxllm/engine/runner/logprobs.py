"""Log-probabilities of given tokens and of the likeliest, with the bits that a draw reports."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.options import MAX_ALTERNATIVES
from jaxllm.sampling.stage import largest

Alternatives = tuple[Int[Array, "*outputs most"], Float[Array, "*outputs most"]]


def score(
    kernels: SamplerKernels, logits: Float[Array, "outputs vocab"], tokens: Int[Array, " outputs"]
) -> tuple[Float[Array, " outputs"], Bool[Array, " outputs"]]:
    """Each token's log-probability, and whether it is the best. A token of -1 is not wanted."""

    def one(output: Array) -> tuple[Array, Array]:
        row, token = logits[output], tokens[output]
        # Among equals, the lowest id is the greedy choice.
        beaten = jnp.where(jnp.arange(len(row)) < token, row >= row[token], row > row[token])
        return kernels.log_softmax(row)[token], ~beaten.any()

    return _for_outputs(kernels, one, tokens >= 0)


def alternatives(
    kernels: SamplerKernels, logits: Float[Array, "outputs vocab"], wanted: Bool[Array, " outputs"]
) -> Alternatives:
    """The likeliest tokens, best first, and their log-probabilities."""

    def one(output: Array) -> Alternatives:
        row = logits[output]
        _, ids = largest(row, MAX_ALTERNATIVES)
        return ids, kernels.log_softmax(row)[ids]

    return _for_outputs(kernels, one, wanted)


def _for_outputs(
    kernels: SamplerKernels, one: Callable[[Array], Any], wanted: Bool[Array, " outputs"]
) -> Any:
    outputs = jnp.arange(len(wanted))
    if kernels.rows_at_once:
        return jax.vmap(one)(outputs)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, outputs[0]))
    return lax.map(lambda output: lax.cond(wanted[output], one, lambda _: nothing, output), outputs)
