"""Exclude top choices: now and then, drops all likely tokens but the least likely of them."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.rows import when
from jaxllm.sampling.stage import Logits, Setting, Stage, best, only
from jaxllm.sampling.state import Params, Purpose, SamplerState, derive

SETTINGS = [
    Setting("xtc_probability", 0.0, 0.0, 1.0, "How often to drop the top choices; 0 is off."),
    Setting("xtc_threshold", 0.1, 0.0, 1.0, "The probability that makes a top choice."),
]


def active(params: Params) -> Bool[Array, ""]:
    return (params.xtc_probability > 0) & (params.xtc_threshold <= 0.5)


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    p = kernels.apply("exp", kernels.log_softmax(logits))
    alive = logits > -jnp.inf
    dropped = (alive & (p >= params.xtc_threshold)).sum() - 1
    chance = (derive(state.key, Purpose.XTC, 0)[0] >> 8) * 2.0**-24
    fires = (chance < params.xtc_probability) & (dropped > 0)
    fires &= alive.sum() - dropped >= params.min_keep
    return when(fires, lambda: only(logits, ~best(logits, dropped, kernels)), logits)


STAGE = Stage("xtc", "x", SETTINGS, active, apply)
