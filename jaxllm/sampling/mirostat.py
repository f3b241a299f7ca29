"""Mirostat 1 and 2: cut the tail at mu, and steer mu so that the mean surprise settles at tau."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels import Kernels
from jaxllm.sampling.params import SamplerParams
from jaxllm.sampling.stage import Logits, Stage, best, largest, only
from jaxllm.sampling.state import SamplerState

_LN2 = math.log(2)
_FITTED = 100  # tokens from which version 1 estimates Zipf's exponent


def apply(logits: Logits, params: SamplerParams, state: SamplerState, kernels: Kernels) -> Logits:
    def by_surprise() -> Logits:
        likely = kernels.log_softmax(logits) >= state.mu * -_LN2
        return lax.cond(likely.any(), lambda: likely, lambda: best(logits, jnp.int32(1), kernels))

    def by_rank() -> Logits:
        return best(logits, _zipf_rank(logits, state.mu, kernels), kernels)

    return only(logits, lax.cond(params.mirostat == 1, by_rank, by_surprise))


def next_mu(
    log_p: Float[Array, ""], params: SamplerParams, state: SamplerState, kernels: Kernels
) -> Float[Array, ""]:
    """`log_p` is the drawn token's, among those that survived the cut."""
    error = kernels.multiply_add(log_p, -1 / _LN2, -params.mirostat_tau)
    return kernels.multiply_add(-params.mirostat_eta, error, state.mu)


def _zipf_rank(logits: Logits, mu: Float[Array, ""], kernels: Kernels) -> Int[Array, ""]:
    top, _ = largest(logits, _FITTED)
    steps = np.array([math.log((rank + 1) / rank) for rank in range(1, len(top))], np.float32)

    def weighted(x: Array | np.ndarray) -> Float[Array, ""]:
        return kernels.total(jnp.where(top[1:] > -jnp.inf, steps * x, 0))

    exponent = weighted(top[:-1] - top[1:]) / weighted(steps)
    excess = exponent - 1
    spread = excess / (1 - kernels.apply("exp", excess * -math.log(len(logits))))
    spread = jnp.where(jnp.abs(excess) < 1e-5, 1 / math.log(len(logits)), spread)
    log_rank = kernels.multiply_add(mu, _LN2, kernels.apply("log", spread)) / exponent
    return jnp.clip(jnp.nan_to_num(kernels.apply("exp", log_rank)), 1, len(logits)).astype(
        jnp.int32
    )


STAGE = Stage(lambda params: params.mirostat > 0, apply)
