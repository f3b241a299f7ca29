"""Don't repeat yourself: penalizes the token that would extend a repetition, by its length."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jaxllm.display import brief
from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.stage import MOST, Logits, Setting, Stage
from jaxllm.sampling.state import Params, SamplerState

_LARGEST_LOG = 69.0  # a penalty of 1e30 bans a token, and leaves its logit finite

SETTINGS = [
    Setting("dry_multiplier", 0.0, 0.0, 1e6, "The penalty for extending a repetition; 0 is off."),
    Setting("dry_base", 1.75, 1.0, 1e6, "How DRY grows with each token of the repetition."),
    Setting("dry_allowed_length", 2, 0, 2**20, "The length from which DRY applies."),
    Setting("dry_penalty_last_n", -1, -1, MOST, "DRY's window; -1 is the context."),
]


class Breakers(NamedTuple):
    """The token sequences that end a repetition: a head, then one of the tails."""

    heads: UInt32[Array, " vocab"]  # bit i: this token, followed by tail i, is a breaker
    tails: Int[Array, "32 longest"]  # padded with -1; tail 0 is empty

    def __repr__(self) -> str:
        return brief(self, **self._asdict())


def active(params: Params) -> Bool[Array, ""]:
    return (params.dry_multiplier != 0) & (params.dry_base >= 1) & (params.dry_penalty_last_n != 0)


def apply(logits: Logits, params: Params, state: SamplerState, kernels: SamplerKernels) -> Logits:
    history = jnp.where(state.recent(params.dry_penalty_last_n), state.history, -1)
    log_base = kernels.apply("log", params.dry_base)
    # Beyond this length the penalty grows no more.
    longest = jnp.minimum(kernels.divide(_LARGEST_LOG, log_base), len(history)).astype(jnp.int32)
    longest += params.dry_allowed_length + 1
    if params.dry_breakers is not None:
        longest = jnp.minimum(longest, _tokens_since_breaker(history, params.dry_breakers))

    lengths = jnp.zeros(len(logits), jnp.int32).at[history].max(_echo_lengths(history, longest))
    excess = lengths - params.dry_allowed_length
    penalized = (lengths > 0) & (excess >= 0)
    if params.dry_breakers is not None:
        penalized &= params.dry_breakers.heads & 1 == 0
    growth = kernels.apply("exp", jnp.minimum(excess * log_base, _LARGEST_LOG))
    return jnp.where(
        penalized, kernels.multiply_add(-params.dry_multiplier, growth, logits), logits
    )


def _echo_lengths(history: Int[Array, " window"], longest: Int[Array, ""]) -> Int[Array, " window"]:
    """For each place, how many of the tokens before it equal the end of the history."""
    size = len(history)
    padded = jnp.pad(history, (size, 0), constant_values=-1)

    def extend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        depth, lengths = state
        earlier = lax.dynamic_slice_in_dim(padded, size - 1 - depth, size)
        same = (lengths == depth) & (earlier >= 0) & (earlier == history[size - 1 - depth])
        return depth + 1, lengths + same

    def growing(state: tuple[Array, Array]) -> Array:
        return (state[0] < longest) & (state[1].max() == state[0])

    return lax.while_loop(growing, extend, (jnp.int32(0), jnp.zeros_like(history)))[1]


def _tokens_since_breaker(history: Int[Array, " window"], breakers: Breakers) -> Int[Array, ""]:
    size = len(history)
    heads = jnp.where(history >= 0, breakers.heads[history], 0)
    padded = jnp.pad(history, (0, breakers.tails.shape[1]), constant_values=-1)
    lengths = (breakers.tails >= 0).sum(1)

    def nearest(tail: Array, since: Array) -> Array:
        def follows(offset: Array, found: Array) -> Array:
            later = lax.dynamic_slice_in_dim(padded, offset + 1, size)
            return found & (later == breakers.tails[tail, offset])

        found = lax.fori_loop(0, lengths[tail], follows, heads >> tail.astype(jnp.uint32) & 1 == 1)
        return (jnp.arange(size)[::-1] - lengths[tail]).min(where=found, initial=since)

    return lax.fori_loop(0, (lengths > 0).sum() + 1, nearest, jnp.int32(size))


STAGE = Stage("dry", "d", SETTINGS, active, apply)
