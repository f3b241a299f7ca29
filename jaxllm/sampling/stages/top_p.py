"""Keeps the fewest likeliest tokens whose probabilities reach top_p."""

import jax.numpy as jnp

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.stage import Logits, Setting, Stage, at_least, masses, only
from jaxllm.sampling.state import Params, SamplerState

_SLACK = 512  # a few float32 roundings, so that 0.4 and 0.3 reach 0.7

SETTINGS = [
    Setting("top_p", 1.0, 0.0, 1.0, "Keeps the best tokens up to this probability; 1 is off.")
]


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    mass = masses(kernels.apply("exp", kernels.log_softmax(logits)))
    target = jnp.maximum((mass.sum() * params.top_p).astype(jnp.int32) - _SLACK, 1)
    kept = kernels.shortest_prefix(logits, mass, target)
    return only(logits, at_least(kept, logits, params, kernels))


STAGE = Stage("top_p", "p", SETTINGS, lambda params: params.top_p < 1, apply)
