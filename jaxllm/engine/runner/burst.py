"""Several decode steps in one dispatch, each fed by the draws of the one before."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxllm import steps
from jaxllm.engine.runner.logprobs import Alternatives, alternatives
from jaxllm.engine.runner.step import paged_step
from jaxllm.engine.scheduler.lookahead import LONGEST_BURST, PATIENCE
from jaxllm.kv.paged import PagedCache
from jaxllm.models.model import Model
from jaxllm.models.sharding import bytes_on_each_device
from jaxllm.sampling import SamplerState
from jaxllm.sampling.batch import Draws

NOT_RUN = -2  # in place of a token, in the rounds after the last
_BYTES_A_SECOND = {"cpu": 30e9, "gpu": 2e12}


def burst_length(model: Model) -> int:
    """As many steps of one sequence as take about a tenth of a second, so that text still flows."""
    rate = _BYTES_A_SECOND.get(jax.default_backend(), 1e12)
    weights = model.layers, model.head or model.embedding
    held = bytes_on_each_device(weights) / sum(x.nbytes for x in jax.tree.leaves(weights))
    read = held * model.bytes_read(1)  # of its experts, a token reads only those that it chose
    return int(min(0.1 * rate // read, LONGEST_BURST // PATIENCE))


def decode_burst(
    model: Model,
    cache: PagedCache,
    batch: steps.Batch,
    entries: Int[Array, "rounds 4 tokens"],
    draws: Draws,
    states: SamplerState,
    wanted: Bool[Array, " outputs"] | None,
    end_tokens: Int[Array, " end_tokens"],
    limits: Int[Array, "2"],
) -> tuple[
    PagedCache, SamplerState, tuple[Int[Array, "rounds outputs width"], Alternatives | None]
]:
    """Gives each round's draws, and its alternatives if any are `wanted`.

    `limits` are a plan's `rounds` and `bursting`. It stops early when a sequence ends or fails.
    """
    (rounds, bursting), likeliest = limits, partial(alternatives, model.kernels)
    goes_on = jnp.arange(jnp.size(batch.tokens)) < bursting

    def going(carry: tuple) -> Array:
        done, tokens, *_ = carry
        over = (jnp.isin(tokens, end_tokens, method="compare_all") | (tokens < 0)) & goes_on
        return (done == 0) | (done < rounds) & ~over.any()

    def one_round(carry: tuple) -> tuple:
        done, tokens, cache, states, results = carry
        # A lone sequence never rests. Knowing that, XLA reads its settings once for all rounds.
        active = goes_on | (done == 0) if len(goes_on) > 1 else jnp.array([True])
        seq, outputs = jnp.where(active, batch.seq, -1), jnp.where(active, batch.outputs, -1)
        own = steps.Batch(tokens, seq, outputs)
        cache, logits, _ = paged_step(model, cache, own, entries[done])
        table = jnp.where(active[:, None], draws.table, -1)
        states, drawn = draws.replace(table=table)(states, logits)
        new = drawn, None if wanted is None else likeliest(logits, wanted)
        results = jax.tree.map(lambda rows, row: rows.at[done].set(row), results, new)
        return done + 1, drawn[:, 0], cache, states, results

    logits = jax.ShapeDtypeStruct((len(goes_on), model.config.vocab_size), jnp.float32)
    tops = None if wanted is None else jax.eval_shape(likeliest, logits, wanted)
    shapes = jax.ShapeDtypeStruct((len(goes_on), draws.width), jnp.int32), tops
    results = jax.tree.map(lambda x: jnp.full((LONGEST_BURST, *x.shape), NOT_RUN, x.dtype), shapes)
    start = jnp.int32(0), batch.tokens, cache, states, results
    return lax.while_loop(going, one_round, start)[2:]
