"""Keeps the tokens whose surprise is nearest the entropy, until their mass passes typical_p."""

import jax.numpy as jnp

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.stage import Logits, Setting, Stage, at_least, entropy, masses, only
from jaxllm.sampling.state import Params, SamplerState

SETTINGS = [
    Setting(
        "typical_p",
        1.0,
        0.0,
        1.0,
        "Keeps the most typical tokens up to this probability; 1 is off.",
        "--typical",
    )
]


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    log_p = kernels.log_softmax(logits)
    p = kernels.apply("exp", log_p)
    nearness, mass = -jnp.abs(log_p + entropy(log_p, p, kernels)), masses(p)
    target = (mass.sum() * params.typical_p).astype(jnp.int32) + 1
    kept = kernels.shortest_prefix(nearness, mass, target)
    return only(logits, at_least(kept, nearness, params, kernels))


STAGE = Stage(
    "typ_p", "y", SETTINGS, lambda params: params.typical_p < 1, apply, ("typical", "typical_p")
)
