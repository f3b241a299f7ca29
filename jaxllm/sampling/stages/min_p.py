"""Keeps the tokens at least min_p times as likely as the best."""

import jax.numpy as jnp

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.stage import Logits, Setting, Stage, at_least, highest, only
from jaxllm.sampling.state import Params, SamplerState

SETTINGS = [Setting("min_p", 0.0, 0.0, 1.0, "Keeps tokens this likely beside the best; 0 is off.")]


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    floor = highest(logits) + kernels.apply("log", jnp.minimum(params.min_p, 1))
    return only(logits, at_least(logits >= floor, logits, params, kernels))


STAGE = Stage("min_p", "m", SETTINGS, lambda params: params.min_p > 0, apply)
