"""A whole generation, for a batch, as one pure function.

Rows only grow, so every cell has its place from the start, and the loop allocates nothing.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxllm import sampling
from jaxllm.arrays import integers, is_traced, packed, resized, take, token_rows
from jaxllm.errors import InputError
from jaxllm.kernels.interface import KernelIdentity, Placement
from jaxllm.kv.cache import KVCache
from jaxllm.models import decoder
from jaxllm.models.model import Model
from jaxllm.sampling import SamplerParams, SamplerState
from jaxllm.sampling.batch import Draws
from jaxllm.sampling.state import seed_words
from jaxllm.sampling.transforms import Stack, traced
from jaxllm.steps import bucket, chunk_size

Prompts = Int[Array, "batch length"]
PerRow = Int[Array, " batch"]

_LENGTH_STEP = 64  # prompts are padded to a multiple of it, so that few shapes are compiled


class Rollout(NamedTuple):
    """The new tokens of each row, a final stop token included."""

    tokens: Int[Array, "batch max_tokens"]  # -1 past a row's end
    logprobs: Float[Array, "batch max_tokens"]  # under the raw logits; 0 past a row's end
    lengths: PerRow
    stopped: Bool[Array, " batch"]  # by a stop token, not by a limit
    failed: Bool[Array, " batch"]
    sampled_logprobs: Float[Array, "batch max_tokens"] | None  # after the samplers, if asked for

    def check(self) -> "Rollout":
        """Raises, on the host, what compiled code could only report."""
        for row in np.flatnonzero(self.failed):
            raise InputError(
                f"row {row} failed after {self.lengths[row]} tokens: its prompt is too long or "
                "outside the vocabulary, its sampler allowed no token, or its logits were NaN"
            )
        return self


def rollout(
    model: Model,
    prompts: Int[ArrayLike, "batch length"] | Sequence[Sequence[int]],
    lengths: Int[ArrayLike, " batch"] | Sequence[int] | None,
    params: SamplerParams,
    seeds: Any,
    *,
    max_tokens: int,
    stop_tokens: Collection[int] = (),
    samples: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
    transform: sampling.Transform | None = None,
    sampled_logprobs: bool = False,
) -> Rollout:
    """Continues each row as `LLM.generate` would, bit for bit, until every row has stopped.

    `prompts` is a ragged list, or an array with `lengths`; a row of length 0 rests. `seeds` has a
    seed for each row, or is one seed beside a number for each row in `samples`. Under your own
    `jit`, only `max_tokens` and `sampled_logprobs` must be static. `params.min_tokens` holds back
    the `stop_tokens` given here.

    >>> params = sampling.SamplerParams(temperature=0.8)
    >>> out = jaxllm.rollout(model, [[5, 6, 7], [8]], None, params, [1, 2], max_tokens=8)
    >>> out.tokens[1].tolist() == llm.generate([8], temperature=0.8, seed=2, max_tokens=8)[0].tokens
    True
    """
    if not isinstance(max_tokens, int | np.integer) or max_tokens < 1:
        raise InputError(f"max_tokens must be a static number from 1, not {max_tokens!r:.40}")
    prompts, lengths = token_rows(prompts, lengths)
    batch, longest = prompts.shape
    if not is_traced((prompts, lengths)):
        longest = max(int(lengths.max()), 1)
        for row in np.flatnonzero(_unusable(model, np.asarray(prompts), lengths)):
            raise InputError(
                f"prompt {row} must have at most {model.positions} tokens (load's context=), "
                f"with ids from 0 to {model.config.vocab_size - 1}"
            )
    prompts = resized(prompts, min(longest + -longest % _LENGTH_STEP, model.positions))
    # A sampler can see all of its row. A transform can tell the window's size, so has the engine's.
    window = model.positions if transform else min(prompts.shape[1] + max_tokens, model.positions)
    if batch > 1 and samples is None and seed_words(seeds, batch).ndim == 1:
        raise InputError(f"give {batch} seeds, or one seed and samples=range({batch})")
    params, numbers = params.with_fixed_types(), 0 if samples is None else samples
    states = sampling.init(params, seeds, numbers, window=window, batch=batch)  # type: ignore[arg-type]
    frozen = traced(transform, model.config.vocab_size, window)
    stacks = (Stack.of([frozen]),) if frozen else ()
    stops = integers(list(stop_tokens) if isinstance(stop_tokens, set | frozenset) else stop_tokens)
    params = params.replace(stop_tokens=stops.ravel())
    arguments = model, prompts, lengths, params, states, stacks, stops.ravel()
    program = _program(None if is_traced(arguments) else model.kernels)
    return program(*arguments, int(max_tokens), sampled_logprobs)


@functools.cache
def _program(kernels: KernelIdentity | None) -> Callable[..., Rollout]:
    """Only the outermost `jit` may have compiler options."""
    options = kernels.compiler_options if kernels else None
    return jax.jit(_rollout, static_argnums=(7, 8), compiler_options=options)


def _unusable(model: Model, prompts: Any, lengths: Any) -> Bool[Array, " batch"]:
    unknown = (prompts < 0) | (prompts >= model.config.vocab_size)
    real = lengths[:, None] > np.arange(prompts.shape[1])
    return (unknown & real).any(1) | (lengths > model.positions)


def _rollout(
    model: Model,
    prompts: Prompts,
    lengths: PerRow,
    params: SamplerParams,
    states: SamplerState,
    transforms: tuple[Stack, ...],
    stop_tokens: Int[Array, " stop_tokens"],
    max_tokens: int,
    sampled_logprobs: bool,
) -> Rollout:
    batch, rows = len(prompts), jnp.arange(len(prompts))
    refused = _unusable(model, prompts, lengths)
    lengths = jnp.where(refused, 0, lengths)
    limits = jnp.where(lengths > 0, jnp.minimum(max_tokens, model.positions - lengths + 1), 0)
    # The loop's first step takes each prompt's last token, so the prefill needs no logits.
    heads = jnp.maximum(lengths - 1, 0)
    cache = _prefilled(model, prompts, heads, max_tokens)
    table = jnp.zeros((batch, 4), jnp.int32)
    draws = Draws(params.for_rows(batch), table, None, model.kernels, transforms, sampled_logprobs)

    def is_stop(tokens: Array) -> Array:
        return (tokens[..., None] == stop_tokens).any(-1)

    def one_round(carry: tuple) -> tuple:
        done, going, tokens, cache, states, results = carry
        # A lone row never rests. Knowing that, XLA reads its settings once for all rounds.
        seq, ranks = packed(going) if batch > 1 else (rows, rows)
        count = going.sum(dtype=jnp.int32)
        at = Placement(cache.cells, cache.pos, seq, take(heads + done, seq, 0), count)
        x, cache = decoder.hidden_states(model, take(tokens, seq, 0), at, cache)
        table = jnp.stack(jnp.broadcast_arrays(seq, rows, -1, len(transforms)), 1)
        states, drawn = draws.replace(table=table)(states, decoder.logits(model, x, count))
        drawn = take(drawn, ranks, -1)
        tokens = drawn[:, 0]
        going = (tokens >= 0) & ~is_stop(tokens) & (done + 1 < limits)
        return done + 1, going, tokens, cache, states, results.at[done].set(drawn)

    states = sampling.accept(states, prompts, lengths)
    results = jnp.full((max_tokens, batch, draws.width), -1, jnp.int32)
    start = jnp.int32(0), limits > 0, prompts[rows, heads], cache, states, results
    tokens, *bits = lax.while_loop(lambda carry: carry[1].any(), one_round, start)[-1].T

    real = tokens >= 0
    logprobs, _, *sampled = (jnp.where(real, x.view(jnp.float32), 0) for x in bits)
    made, stopped = real.sum(1, dtype=jnp.int32), (is_stop(tokens) & real).any(1)
    failed = refused | ~stopped & (made < limits)
    return Rollout(tokens, logprobs, made, stopped, failed, sampled[0] if sampled else None)


def _prefilled(model: Model, prompts: Prompts, lengths: PerRow, room: int) -> KVCache:
    """A cache that holds the prompts, and whose rows already list cells for `room` more tokens.

    Each token is evaluated by the first row that has it after the same prefix. Later rows list
    that row's cell, and wait until it is written.
    """
    batch, rows = len(prompts), jnp.arange(len(prompts))
    context = min(prompts.shape[1] - 1 + room, model.positions)
    columns, size = jnp.arange(context), min(chunk_size(), bucket(prompts.size))
    owners = _owners(prompts, lengths, context, whole=model.config.has_sequence_state)
    shared = (owners != rows[:, None]).sum(1, dtype=jnp.int32)
    lender = owners[rows, jnp.maximum(shared - 1, 0)]
    cells = owners * context + columns
    cache = model.new_cache(batch, context=context)
    cache = cache.replace(cells=cells, pos=jnp.broadcast_to(columns, cells.shape))

    def one_chunk(carry: tuple[PerRow, KVCache]) -> tuple[PerRow, KVCache]:
        done, cache = carry
        pending = jnp.where(done[lender] >= shared, lengths - done, 0)
        ends = jnp.minimum(pending.cumsum(), size)
        counts, places = jnp.diff(ends, prepend=0), jnp.arange(size)
        row = (places[:, None] >= ends).sum(1)
        seq, column = take(rows, row, -1), take(done + counts - ends, row, 0) + places
        column = jnp.where(seq >= 0, column, 0)
        at = Placement(cache.cells, cache.pos, seq, column, ends[-1])
        return done + counts, decoder.hidden_states(model, prompts[seq, column], at, cache)[1]

    _, cache = lax.while_loop(lambda carry: (carry[0] < lengths).any(), one_chunk, (shared, cache))
    return cache.replace(states=tuple(state[lender] for state in cache.states))


def _owners(
    prompts: Prompts, lengths: PerRow, context: int, whole: bool
) -> Int[Array, "batch context"]:
    """For each entry, the first row that agrees with its own up to there.

    A recurrent state is known only at a prompt's end, so with `whole` rows share all or nothing.
    """
    rows, places = jnp.arange(len(prompts)), jnp.arange(prompts.shape[1])

    def of_row(row: Array) -> Int[Array, " context"]:
        common = jnp.where(prompts == prompts[row], lengths[:, None], places).min(1)
        common = jnp.minimum(common, lengths[row])
        if whole:
            common = jnp.where((common == lengths[row]) & (common == lengths), common, 0)
        return jnp.where(common[:, None] > jnp.arange(context), rows[:, None], row).min(0)

    return lax.map(of_row, rows)
