"""Exclude top choices: now and then, drops all likely tokens but the least likely of them."""

import jax.numpy as jnp

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.params import SamplerParams
from jaxllm.sampling.rows import when
from jaxllm.sampling.stage import Logits, Stage, best, only
from jaxllm.sampling.state import Purpose, SamplerState, derive


def apply(
    logits: Logits, params: SamplerParams, state: SamplerState, kernels: SamplerKernels
) -> Logits:
    p = kernels.apply("exp", kernels.log_softmax(logits))
    alive = logits > -jnp.inf
    dropped = (alive & (p >= params.xtc_threshold)).sum() - 1
    chance = (derive(state.key, Purpose.XTC, 0)[0] >> 8) * 2.0**-24
    fires = (chance < params.xtc_probability) & (dropped > 0)
    fires &= alive.sum() - dropped >= params.min_keep
    return when(fires, lambda: only(logits, ~best(logits, dropped, kernels)), logits)


STAGE = Stage(lambda params: (params.xtc_probability > 0) & (params.xtc_threshold <= 0.5), apply)
