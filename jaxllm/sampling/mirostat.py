"""Mirostat 1 and 2: cut the tail at mu, and steer mu so that the mean surprise settles at tau."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.rows import when
from jaxllm.sampling.stage import Logits, Setting, Stage, best, largest, only
from jaxllm.sampling.state import Params, SamplerState

_LN2 = math.log(2)
_FITTED = 100  # tokens from which version 1 estimates Zipf's exponent

SETTINGS = [
    Setting("mirostat", 0, 0, 2, "Version 1 or 2, in place of the filters; 0 is off."),
    Setting("mirostat_tau", 5.0, 0.0, 1e3, "The surprise to aim at, in bits.", "--mirostat-ent"),
    Setting("mirostat_eta", 0.1, 0.0, 1e3, "The learning rate.", "--mirostat-lr"),
]


def cut_by_rank(
    logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels
) -> Logits:
    return only(logits, best(logits, _zipf_rank(logits, state.mu, kernels), kernels))


def cut_by_surprise(
    logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels
) -> Logits:
    likely = kernels.log_softmax(logits) >= state.mu * -_LN2
    return only(logits, when(~likely.any(), lambda: best(logits, jnp.int32(1), kernels), likely))


def next_mu(
    log_p: Float[Array, ""], params: Params, state: SamplerState, kernels: SamplerKernels
) -> Float[Array, ""]:
    """`log_p` is the drawn token's, among those that survived the cut."""
    error = kernels.multiply_add(log_p, -1 / _LN2, -params.mirostat_tau)
    return kernels.multiply_add(-params.mirostat_eta, error, state.mu)


def _zipf_rank(logits: Logits, mu: Float[Array, ""], kernels: SamplerKernels) -> Int[Array, ""]:
    top, _ = largest(logits, _FITTED)
    steps = np.array([math.log((rank + 1) / rank) for rank in range(1, len(top))], np.float32)

    def weighted(x: Array | np.ndarray) -> Float[Array, ""]:
        return kernels.total(jnp.where(top[1:] > -jnp.inf, steps * x, 0))

    rise, run = weighted(top[:-1] - top[1:]), weighted(steps)  # Zipf's exponent is their ratio
    excess = kernels.divide(rise, run) - 1
    spread = kernels.divide(excess, 1 - kernels.apply("exp", excess * -math.log(len(logits))))
    spread = jnp.where(jnp.abs(excess) < 1e-5, 1 / math.log(len(logits)), spread)
    log_power = kernels.multiply_add(mu, _LN2, kernels.apply("log", spread))
    # XLA turns a division by a quotient into this form, so it is spelled out for all back ends.
    rank = kernels.apply("exp", kernels.divide(log_power * run, rise))
    return jnp.clip(jnp.nan_to_num(rank), 1, len(logits)).astype(jnp.int32)


VERSIONS = [
    Stage("mirostat_1", "", SETTINGS, lambda params: params.mirostat == 1, cut_by_rank),
    Stage("mirostat_2", "", SETTINGS, lambda params: params.mirostat > 1, cut_by_surprise),
]
