"""Keeps the tokens at least min_p times as likely as the best."""

import jax.numpy as jnp

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.params import SamplerParams
from jaxllm.sampling.stage import Logits, Stage, at_least, highest, only
from jaxllm.sampling.state import SamplerState


def apply(
    logits: Logits, params: SamplerParams, state: SamplerState, kernels: SamplerKernels
) -> Logits:
    floor = highest(logits) + kernels.apply("log", jnp.minimum(params.min_p, 1))
    return only(logits, at_least(logits >= floor, logits, params, kernels))


STAGE = Stage(lambda params: params.min_p > 0, apply)
