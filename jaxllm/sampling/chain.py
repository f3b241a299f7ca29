"""Running the stages in a sequence's own order, and drawing a token."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxllm.kernels import Kernels, choose
from jaxllm.sampling import (
    dry,
    min_p,
    mirostat,
    penalties,
    temperature,
    top_k,
    top_n_sigma,
    top_p,
    typical,
    xtc,
)
from jaxllm.sampling.params import SamplerParams, order
from jaxllm.sampling.stage import Logits, only
from jaxllm.sampling.state import SamplerState

Mask = UInt32[Array, " vocab/32"]  # bit i % 32 of word i // 32 allows token i
Transform = Callable[[Logits, SamplerState], Logits]

# In the order of params.STAGES, then mirostat.
_STAGES = [
    module.STAGE
    for module in (
        *(penalties, dry, top_n_sigma, top_k, typical, top_p, min_p, xtc, temperature),
        mirostat,
    )
]
_MIROSTAT_ORDER = order(["temperature"])
_MIROSTAT_ORDER[1] = len(_STAGES) - 1


class Draw(NamedTuple):
    token: Int[Array, ""]  # -1 if no token was allowed, or the logits were not numbers
    logprob: Float[Array, ""]  # under the raw logits; NaN if they were not numbers


def sample(
    params: SamplerParams,
    state: SamplerState,
    logits: Logits,
    *,
    mask: Mask | None = None,
    transform: Transform | None = None,
    kernels: Kernels | None = None,
) -> tuple[SamplerState, Draw]:
    """Draws a token and moves mu. The key and the history move only when you `accept` it."""
    return _sample(params.with_fixed_types(), state, logits, mask, transform, kernels or choose())


def process(
    params: SamplerParams,
    state: SamplerState,
    logits: Logits,
    *,
    mask: Mask | None = None,
    transform: Transform | None = None,
    kernels: Kernels | None = None,
) -> Logits:
    """The logits that `sample` draws from: after the mask, the bias, `transform` and the stages."""
    return _process(params.with_fixed_types(), state, logits, mask, transform, kernels or choose())


@partial(jax.jit, static_argnames=("transform", "kernels"))
def _process(
    params: SamplerParams,
    state: SamplerState,
    logits: Logits,
    mask: Mask | None,
    transform: Transform | None,
    kernels: Kernels,
) -> Logits:
    chex.assert_rank(logits, 1)
    logits = logits.astype(jnp.float32)
    if mask is not None:
        allowed = mask[:, None] >> jnp.arange(32, dtype=jnp.uint32) & 1 == 1
        # Fused with the flat logits, this would be unpacked one bit at a time.
        logits = only(logits, lax.optimization_barrier(allowed).ravel()[: len(logits)])
    if params.logit_bias is not None:
        logits += params.logit_bias
    if transform is not None:
        logits = transform(logits, state)

    steered = params.mirostat > 0
    codes = jnp.where(steered, _MIROSTAT_ORDER, params.order)
    params = params.replace(dynatemp_range=jnp.where(steered, 0, params.dynatemp_range))
    active = jnp.stack([stage.active(params) for stage in _STAGES])[codes] & (codes >= 0)
    # The loop visits the active stages alone, so the others cost nothing.
    codes = codes[jnp.argsort(~active)]
    branches = [
        partial(stage.apply, params=params, state=state, kernels=kernels) for stage in _STAGES
    ]
    return lax.fori_loop(0, active.sum(), lambda i, x: lax.switch(codes[i], branches, x), logits)


@partial(jax.jit, static_argnames=("transform", "kernels"))
def _sample(
    params: SamplerParams,
    state: SamplerState,
    logits: Logits,
    mask: Mask | None,
    transform: Transform | None,
    kernels: Kernels,
) -> tuple[SamplerState, Draw]:
    final = _process(params, state, logits, mask, transform, kernels)
    token = kernels.gumbel_argmax(final, state.key)
    logprob = kernels.log_softmax(logits)[token]
    mu = lax.cond(
        params.mirostat > 0,
        lambda: mirostat.next_mu(kernels.log_softmax(final)[token], params, state, kernels),
        lambda: state.mu,
    )
    valid = (final[token] > -jnp.inf) & ~jnp.isnan(logprob)
    return state.replace(mu=mu), Draw(jnp.where(valid, token, -1), logprob)
