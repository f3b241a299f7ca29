"""Running the stages in a sequence's own order, and drawing a token."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt32

from jaxllm import asserts
from jaxllm.arrays import is_traced
from jaxllm.errors import InputError
from jaxllm.kernels import choose
from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling import common, min_tokens, mirostat, shortlist
from jaxllm.sampling.params import SamplerParams, order
from jaxllm.sampling.rows import lowest_of_rows, of_chosen_rows, when
from jaxllm.sampling.stage import Apply, Logits, only
from jaxllm.sampling.stages import STAGES
from jaxllm.sampling.state import SamplerState, require_rows
from jaxllm.sampling.transforms import Traced, Transform, traced

Mask = UInt32[Array, " vocab/32"]  # bit i % 32 of word i // 32 allows token i

_BRANCHES = [*STAGES, *mirostat.VERSIONS]  # `SamplerParams.order` holds places in this list
_MIROSTAT_ORDER = order(["temperature"])
_MIROSTAT_ORDER[1:3] = range(len(STAGES), len(_BRANCHES))


class Draw(NamedTuple):
    token: Int[Array, "*batch"]  # -1 if no token was allowed, or the logits were not numbers
    logprob: Float[Array, "*batch"]  # under the raw logits; NaN if they were not numbers


def sample(
    params: SamplerParams,
    state: SamplerState,
    logits: Float[ArrayLike, "*batch vocab"],
    *,
    mask: Mask | None = None,
    transform: Transform | None = None,
    kernels: SamplerKernels | None = None,
) -> tuple[SamplerState, Draw]:
    """Draws a token, counts it and moves mu. The key and history move only when you `accept` it.

    In a batch each row has the bits that it would have alone. `mask` may be one for all rows.

    >>> params = sampling.SamplerParams(temperature=0)
    >>> states = sampling.init(params, [1, 2, 3])
    >>> sampling.sample(params, states, jnp.eye(3))[1].token.tolist()
    [0, 1, 2]
    """
    return _call(_sampled, params, state, logits, mask, transform, kernels or choose())


def process(
    params: SamplerParams,
    state: SamplerState,
    logits: Float[ArrayLike, "*batch vocab"],
    *,
    mask: Mask | None = None,
    transform: Transform | None = None,
    kernels: SamplerKernels | None = None,
) -> Float[Array, "*batch vocab"]:
    """The logits that `sample` draws from: after the mask, the bias, `transform` and the stages."""
    return _call(_processed, params, state, logits, mask, transform, kernels or choose())


def _call(
    function: Callable,
    params: SamplerParams,
    state: SamplerState,
    logits: Any,
    mask: Mask | None,
    transform: Transform | None,
    kernels: SamplerKernels,
) -> Any:
    require_rows(state, logits.shape[:-1], "logits")
    if params.stop_tokens is None and not is_traced(params) and np.any(params.min_tokens):
        raise InputError("min_tokens needs the stop_tokens that it is to hold back")
    frozen = traced(transform, logits.shape[-1], state.history.shape[-1])
    return _for_rows(function, params.with_fixed_types(), state, logits, mask, frozen, kernels)


@partial(jax.jit, static_argnames=("function", "kernels"))
def _for_rows(
    function: Callable,
    params: SamplerParams,
    state: SamplerState,
    logits: Float[Array, "*batch vocab"],
    mask: UInt32[Array, "*rows words"] | None,
    transform: Traced | None,
    kernels: SamplerKernels,
) -> Any:
    """Calls a function of one row on a lone row, or on each of a batch."""
    if logits.ndim == 1:
        require_rows(state, params.rows(), "settings")
        return function(params, state, logits, mask, transform, kernels)
    masks = None if mask is None else jnp.broadcast_to(mask, (len(logits), mask.shape[-1]))
    rows = params.for_rows(len(logits)), state, logits, masks
    if not kernels.rows_at_once:
        return lax.map(lambda row: function(*row, transform, kernels), rows)
    # A caller's own arithmetic keeps its bits only if XLA always sees one row.
    one_by_one = transform and partial(sequential_vmap(Traced.__call__), transform)
    return jax.vmap(lambda *row: function(*row, one_by_one, kernels))(*rows)


def run_stages(
    logits: Logits, params: SamplerParams, state: SamplerState, kernels: SamplerKernels
) -> Logits:
    """Visits the active stages alone, so the others cost nothing.

    Among many rows, each pass runs the earliest stage that is next for any row, on the rows that
    wait for it. So rows that agree on the order share every pass.
    """
    steered = params.mirostat > 0
    codes = jnp.where(steered, _MIROSTAT_ORDER, params.order)
    params = params.replace(dynatemp_range=jnp.where(steered, 0, params.dynatemp_range))
    active = jnp.stack([stage.active(params) for stage in _BRANCHES])[codes] & (codes >= 0)
    places, end = jnp.arange(len(codes)), len(_BRANCHES)
    branches = [
        lambda x, stage=stage: stage.apply(x, params, state, kernels) for stage in _BRANCHES
    ]

    def next_after(place: Array | int) -> tuple[Array, Array]:
        place = places.min(where=active & (places > place), initial=len(codes))
        return place, jnp.append(codes, end)[place]

    def run_one(carry: tuple[Array, Array, Logits]) -> tuple[Array, Array, Logits]:
        place, code, logits = carry
        chosen = lowest_of_rows(code)
        advanced = *next_after(place), lax.switch(chosen, branches, logits)
        return jax.tree.map(partial(of_chosen_rows, code == chosen), advanced, carry)

    start = *next_after(-1), logits
    return lax.while_loop(lambda carry: lowest_of_rows(carry[1]) < end, run_one, start)[2]


def _processed(
    params: SamplerParams,
    state: SamplerState,
    logits: Logits,
    mask: Mask | None,
    transform: Transform | None,
    kernels: SamplerKernels,
    stages: Apply = run_stages,
) -> Logits:
    asserts.assert_rank(logits, 1)
    logits = logits.astype(jnp.float32)
    if mask is not None:
        allowed = mask[:, None] >> jnp.arange(32, dtype=jnp.uint32) & 1 == 1
        # Fused with the flat logits, this would be unpacked one bit at a time.
        logits = only(logits, lax.optimization_barrier(allowed).ravel()[: len(logits)])
    if params.logit_bias is not None:
        logits += params.logit_bias
    if transform is not None:
        logits = transform(logits, state)
    return stages(min_tokens.apply(logits, params, state), params, state, kernels)


def draw(
    params: SamplerParams,
    state: SamplerState,
    logits: Logits,
    mask: Mask | None,
    transform: Transform | None,
    kernels: SamplerKernels,
    stages: Apply = run_stages,
) -> tuple[SamplerState, Draw, Float[Array, ""]]:
    """`sample` for one row, and the token's log-probability under the logits that it came from.

    XLA drops that last result, and its cost, if the caller does.
    """

    def processed(params: SamplerParams, stages: Apply) -> Logits:
        return _processed(params, state, logits, mask, transform, kernels, stages)

    if transform is None and shortlist.pays(len(logits), kernels):
        short = partial(processed, common.specialized(params), shortlist.run_stages)
        final = lax.cond(shortlist.suffices(params), short, partial(processed, params, stages))
    else:
        final = processed(params, stages)
    token = kernels.gumbel_argmax(final, state.key)
    logprob = kernels.log_softmax(logits)[token]

    def next_mu() -> Float[Array, ""]:
        return mirostat.next_mu(kernels.log_softmax(final)[token], params, state, kernels)

    mu = when(params.mirostat > 0, next_mu, state.mu)
    moved = state.replace(mu=mu, generated=state.generated + 1)
    valid = (final[token] > -jnp.inf) & ~jnp.isnan(logprob)
    return moved, Draw(jnp.where(valid, token, -1), logprob), kernels.log_softmax(final)[token]


def _sampled(*arguments: Any) -> tuple[SamplerState, Draw]:
    return draw(*arguments)[:2]
