"""Several decode steps in one dispatch, each fed by the draws of the one before."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxllm import steps
from jaxllm.engine.draws import Draws
from jaxllm.kernels import Kernels
from jaxllm.kv import KVCache
from jaxllm.models.model import Model
from jaxllm.models.sharding import bytes_on_each_device
from jaxllm.sampling import SamplerState

UNWATCHED = 3  # times as long, when nobody reads the text as it comes
LONGEST = 16 * UNWATCHED
_BYTES_A_SECOND = {"cpu": 30e9, "gpu": 2e12}


def burst_length(model: Model) -> int:
    """As many steps of one sequence as take about a tenth of a second, so that text still flows."""
    rate = _BYTES_A_SECOND.get(jax.default_backend(), 1e12)
    read = bytes_on_each_device((model.ends, model.layers))
    return int(min(0.1 * rate // read, LONGEST // UNWATCHED))


@functools.cache
def compiled_burst(kernels: Kernels) -> Callable:
    """`decode_burst` for that back end. It uses up the cache and the states."""
    options = kernels.compiler_options
    return jax.jit(decode_burst, donate_argnames=("cache", "states"), compiler_options=options)


def decode_burst(
    model: Model,
    cache: KVCache,
    batch: steps.Batch,
    draws: Draws,
    states: SamplerState,
    end_tokens: Int[Array, " ends"],
    rounds: Int[Array, ""],
) -> tuple[KVCache, SamplerState, Int[Array, "LONGEST outputs 3"], Int[Array, ""]]:
    """Stops early when a sequence ends or fails. The last result is the number of rounds run."""

    def going(carry: tuple) -> Array:
        _, _, tokens, _, done = carry
        over = (jnp.isin(tokens, end_tokens) | (tokens < 0)) & (jnp.asarray(batch.seq) >= 0)
        return (done == 0) | (done < rounds) & ~over.any()

    def one_round(carry: tuple) -> tuple:
        cache, states, tokens, results, done = carry
        cache, out = steps.step(model, cache, batch._replace(tokens=tokens))
        states, drawn = draws(states, out.logits)
        return cache, states, drawn[:, 0], results.at[done].set(drawn), done + 1

    results = jnp.zeros((LONGEST, jnp.size(batch.outputs), 3), jnp.int32)
    start = cache, states, batch.tokens, results, jnp.int32(0)
    cache, states, _, results, done = lax.while_loop(going, one_round, start)
    return cache, states, results, done
