"""The sampler of every row, kept on the device, and the draws of one step in one call."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxllm import sampling
from jaxllm.engine.breakers import find_breakers
from jaxllm.engine.generation import Generation
from jaxllm.engine.options import Options
from jaxllm.kernels import Kernels
from jaxllm.sampling import SamplerParams, SamplerState, Transform
from jaxllm.sampling.state import seed_words
from jaxllm.steps import bucket
from jaxllm.text.tokenizer import Tokenizer


class Turn(NamedTuple):
    """One draw to make."""

    generation: Generation
    output: int  # which of the step's logits
    after: int = -1  # a drafted token: draw only if the previous turn drew it
    mask: np.ndarray | None = None


class Samplers:
    def __init__(
        self, kernels: Kernels, tokenizer: Tokenizer, vocab_size: int, rows: int, window: int
    ) -> None:
        self._kernels = kernels
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        state = jax.eval_shape(lambda: sampling.init(SamplerParams(), 0, window=window))
        self._params, self.states = jax.tree.map(
            lambda x: jax.device_put(np.zeros((rows, *x.shape), x.dtype)),
            (self._params_of(Options(seed=0)), state),
        )
        self._open_masks: dict[int, Array] = {}

    def install(self, generation: Generation) -> None:
        """Rebuilds a row's sampler from the seed and the tokens, so nothing of its past remains."""
        options = generation.options
        tokens = np.full(bucket(max(len(generation.tokens), 4096)), -1, np.int32)
        tokens[: len(generation.tokens)] = generation.tokens
        mu = np.float32(np.nan if generation.mu is None else generation.mu)
        self._params, self.states = _install(
            (self._params, self.states),
            generation.row,
            self._params_of(options),
            (seed_words(options.seed), options.sample, mu, tokens),
        )

    def draw(
        self, states: SamplerState, logits: Float[Array, "outputs vocab"], turns: Sequence[Turn]
    ) -> tuple[SamplerState, Int[Array, " outputs"], Int[Array, "outputs 3"]]:
        """Returns the new states, each turn's token to feed back, and what `unpack` reads."""
        in_use = (turn.generation.options.transform for turn in turns)
        transforms = tuple(sorted({x for x in in_use if x}, key=id))
        table = np.full((len(logits), 4), -1, np.int32)
        for index, (generation, output, after, _) in enumerate(turns):
            transform = (None, *transforms).index(generation.options.transform)
            table[index] = generation.row, output, after, transform
        masks = self._masks(len(logits), turns)
        return _draw(self._kernels, transforms, self._params, states, logits, table, masks)

    def _masks(self, size: int, turns: Sequence[Turn]) -> Any:
        if size not in self._open_masks:
            words = -(-self._vocab_size // 32)
            self._open_masks[size] = jax.device_put(np.full((size, words), 2**32 - 1, np.uint32))
        if all(turn.mask is None for turn in turns):
            return self._open_masks[size]
        masks = np.array(self._open_masks[size])
        for index, turn in enumerate(turns):
            if turn.mask is not None:
                masks[index] = turn.mask
        return masks

    def _params_of(self, options: Options) -> SamplerParams:
        bias = np.zeros(self._vocab_size, np.float32)
        for token, amount in options.logit_bias:
            bias[int(token)] += amount
        if options.ignore_eos:
            bias[[id for id in self._tokenizer.end_tokens if id < len(bias)]] = -np.inf
        strings = options.dry_sequence_breakers if options.numbers["dry_multiplier"] else ()
        return SamplerParams(
            **options.numbers,
            order=sampling.order(options.samplers),
            logit_bias=bias,
            dry_breakers=find_breakers(self._tokenizer, self._vocab_size, strings),
        ).with_fixed_types()


def unpack(draws: Int[Array, "outputs 3"]) -> list[tuple[int, float, float]]:
    """The token, log-probability and mu of each turn, in one transfer."""
    words = np.asarray(draws)
    return list(zip(words[:, 0].tolist(), *words.view(np.float32)[:, 1:].T.tolist(), strict=True))


@partial(jax.jit, static_argnames=("kernels", "alternatives"))
def score(
    kernels: Kernels,
    alternatives: int,
    logits: Float[Array, "outputs vocab"],
    tokens: Int[Array, " outputs"],
) -> tuple[Array, Array, Array]:
    """Each token's log-probability, those of the best tokens, and their ids. -1 skips a row."""

    def one(logits: Array, token: Array) -> tuple[Array, Array, Array]:
        log_p = kernels.log_softmax(logits)
        ids = lax.top_k(logits, min(alternatives, len(logits)))[1]
        return log_p[token], log_p[ids], ids

    def row(inputs: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        skipped = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, *inputs))
        return lax.cond(inputs[1] >= 0, lambda: one(*inputs), lambda: skipped)

    return lax.map(row, (logits, tokens))


def _row(table: Any, row: Array) -> Any:
    return jax.tree.map(lambda x: x[row], table)


def _with_row(table: Any, row: Array, values: Any) -> Any:
    return jax.tree.map(
        lambda x, value: lax.dynamic_update_index_in_dim(x, value, row, 0), table, values
    )


@partial(jax.jit, donate_argnames="tables")
def _install(
    tables: tuple[SamplerParams, SamplerState], row: Array, params: SamplerParams, origin: tuple
) -> tuple[SamplerParams, SamplerState]:
    seed, sample, mu, tokens = origin
    state = sampling.init(params, seed, sample, window=tables[1].history.shape[1])
    state = sampling.accept(state.replace(mu=jnp.where(jnp.isnan(mu), state.mu, mu)), tokens)
    return _with_row(tables, row, (params, state))


@partial(jax.jit, static_argnames=("kernels", "transforms"), donate_argnames="states")
def _draw(
    kernels: Kernels,
    transforms: tuple[Transform, ...],
    params: SamplerParams,
    states: SamplerState,
    logits: Float[Array, "outputs vocab"],
    turns: Int[Array, "outputs 4"],
    masks: UInt32[Array, "outputs words"],
) -> tuple[SamplerState, Array, Array]:
    def take_turn(index: Array, carry: tuple[SamplerState, Array]) -> tuple[SamplerState, Array]:
        states, draws = carry
        row, output, after, which = turns[index]

        def transform(logits: Array, state: SamplerState) -> Array:
            return lax.switch(which, [lambda logits, _: logits, *transforms], logits, state)

        def draw(state: SamplerState) -> tuple[SamplerState, Array]:
            state, (token, logprob) = sampling.sample(
                _row(params, row),
                state,
                logits[output],
                mask=masks[index],
                transform=transform if transforms else None,
                kernels=kernels,
            )
            floats = lax.bitcast_convert_type(jnp.stack([logprob, state.mu]), jnp.int32)
            return sampling.accept(state, token), jnp.append(token, floats)

        reached = (after < 0) | (draws[index - 1, 0] == after)
        state, result = lax.cond(
            reached, draw, lambda state: (state, draws[index]), _row(states, row)
        )
        return _with_row(states, row, state), draws.at[index].set(result)

    nothing = jnp.full((len(turns), 3), -1, jnp.int32)
    states, draws = lax.fori_loop(0, (turns[:, 0] >= 0).sum(), take_turn, (states, nothing))
    return states, jnp.maximum(draws[:, 0], 0), draws
