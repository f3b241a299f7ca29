"""Keeps the tokens within n standard deviations of the best logit."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.stage import Logits, Setting, Stage, highest, only
from jaxllm.sampling.state import Params, SamplerState

SETTINGS = [
    Setting(
        "top_n_sigma",
        -1.0,
        -1.0,
        1e6,
        "Keeps logits so many deviations from the best; -1 is off.",
        "--top-nsigma --top-n-sigma",
    )
]


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    alive = logits > -jnp.inf

    def mean(x: Logits) -> Float[Array, ""]:
        return kernels.divide(kernels.total(jnp.where(alive, x, 0)), alive.sum())

    sigma = kernels.sqrt(mean(jnp.square(logits - mean(logits))))
    return only(logits, logits >= kernels.multiply_add(-params.top_n_sigma, sigma, highest(logits)))


STAGE = Stage("top_n_sigma", "s", SETTINGS, lambda params: params.top_n_sigma > 0, apply)
