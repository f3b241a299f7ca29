"""The commonest sampler, top-k, top-p, min-p and temperature, with no loop and no branch.

On a GPU each turn of a loop and each branch costs as much as several small kernels. Here every
other setting is a Python number, so the stages' unused parts fall away while JAX traces them.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.params import SCALARS, SamplerParams, order
from jaxllm.sampling.stage import Logits
from jaxllm.sampling.stages import STAGES
from jaxllm.sampling.state import SamplerState

_FIXED = {
    name: default
    for name, default in SCALARS.items()
    if name not in ("top_k", "top_p", "min_p", "temperature")
}


def is_common(params: SamplerParams) -> Bool[Array, "*rows"]:
    """Whether the order, and all settings but those four, are the defaults."""
    common = (params.order == order()).all(-1)
    for name, default in _FIXED.items():
        common &= getattr(params, name) == default
    return common


def specialized(params: SamplerParams) -> SamplerParams:
    return params.replace(**_FIXED)


def run_stages(
    logits: Logits, params: SamplerParams, state: SamplerState, kernels: SamplerKernels
) -> Logits:
    """What `chain.run_stages` gives, for `specialized` settings."""
    for stage in STAGES:
        if (active := stage.active(params)) is not False:
            logits = jnp.where(active, stage.apply(logits, params, state, kernels), logits)
    return logits
