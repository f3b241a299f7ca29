"""Lowers the logits of tokens that came recently."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.stage import MOST, Logits, Setting, Stage
from jaxllm.sampling.state import Params, SamplerState

SETTINGS = [
    Setting("repeat_last_n", 64, -1, MOST, "The penalties' window; -1 is the context."),
    Setting(
        "repeat_penalty",
        1.0,
        1e-3,
        1e3,
        "Scales a recent token's logit; 1 is off.",
        aliases=("repetition_penalty",),
    ),
    Setting("frequency_penalty", 0.0, -1e6, 1e6, "Subtracted for each time that a token came."),
    Setting("presence_penalty", 0.0, -1e6, 1e6, "Subtracted once if a token came."),
    Setting("penalize_generated_only", False, 0, 1, "Penalties leave the prompt's tokens out."),
]


def active(params: Params) -> Bool[Array, ""]:
    additive = (params.frequency_penalty != 0) | (params.presence_penalty != 0)
    return (params.repeat_last_n != 0) & ((params.repeat_penalty != 1) | additive)


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    reach = jnp.where(params.penalize_generated_only, state.generated, -1)
    counted = state.recent(params.repeat_last_n) & state.recent(reach)
    # Sums of ones are exact in any order.
    counts = jnp.zeros_like(logits).at[state.history].add(counted)
    factor = jnp.where(logits > 0, kernels.divide(1, params.repeat_penalty), params.repeat_penalty)
    cost = kernels.multiply_add(counts, params.frequency_penalty, params.presence_penalty)
    return jnp.where(counts > 0, kernels.multiply_add(logits, factor, -cost), logits)


STAGE = Stage("penalties", "e", SETTINGS, active, apply)
