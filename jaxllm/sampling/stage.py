"""What the stages of a sampler share. A token that is filtered out has the logit -inf."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling.rows import when
from jaxllm.sampling.state import Params, SamplerState

Logits = Float[Array, " vocab"]
Kept = Bool[Array, " vocab"]
Apply = Callable[[Logits, Params, SamplerState, SamplerKernels], Logits]

MOST = 2**30  # the top of a count's range
_MAGNITUDE = 2**31 - 1  # the bits of a float32 but its sign; all set, they are a NaN


class Setting(NamedTuple):
    """It becomes a field of `SamplerParams`, an option, a flag and a field of server requests."""

    name: str
    default: float
    low: float  # an int if the setting is a whole number
    high: float
    help: str
    flags: str = ""  # if not the name with hyphens
    aliases: tuple[str, ...] = ()


MIN_KEEP = Setting("min_keep", 0, 0, MOST, "The fewest tokens that a filter leaves.")


class Stage(NamedTuple):
    name: str  # with `letter` and `aliases`, how the option `samplers` calls it
    letter: str
    settings: list[Setting]
    active: Callable[[Params], ArrayLike]
    apply: Apply  # may also run on rows that are not active, whose results are dropped
    aliases: tuple[str, ...] = ()


def only(logits: Logits, kept: Kept) -> Logits:
    return jnp.where(kept, logits, -jnp.inf)


def mirrored(bits: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """From the bits of floats to integers that order alike, or back."""
    return bits ^ (bits >> 31 & _MAGNITUDE)


def highest(logits: Logits) -> Float[Array, ""]:
    """`logits.max()`, by way of integers, which a CPU reduces far faster."""
    ranks = jnp.where(jnp.isnan(logits), _MAGNITUDE, mirrored(logits.view(jnp.int32)))
    return mirrored(ranks.max()).view(jnp.float32)


def best(logits: Logits, count: Int[Array, ""], kernels: SamplerKernels) -> Kept:
    """The `count` best tokens, and at least one; among equals, the lower ids."""
    weights = (logits > -jnp.inf).astype(jnp.int32)
    return kernels.shortest_prefix(logits, weights, jnp.maximum(count, 1))


def largest(logits: Logits, count: int) -> tuple[Float[Array, " count"], Int[Array, " count"]]:
    """The best logits, in order, and their tokens."""
    # Without barriers, XLA merges later slices into this and falls back on a whole sort. On a mesh,
    # it aborts if one barrier takes both results.
    values, tokens = lax.top_k(logits, min(count, len(logits)))
    return lax.optimization_barrier(values), lax.optimization_barrier(tokens)


def at_least(kept: Kept, scores: Logits, params: Params, kernels: SamplerKernels) -> Kept:
    """Adds the next best scores until `min_keep` tokens are kept."""
    floor = params.min_keep
    return when(floor > 1, lambda: kept | best(scores, floor, kernels), kept)


def masses(probabilities: Logits) -> Int[Array, " vocab"]:
    """Probabilities in units of 2**-30, because integer sums are the same in any order."""
    return jnp.rint(probabilities * 2.0**30).astype(jnp.int32)


def entropy(log_p: Logits, p: Logits, kernels: SamplerKernels) -> Float[Array, ""]:
    return -kernels.total(jnp.where(p > 0, p * log_p, 0))
