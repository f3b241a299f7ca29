"""The sampler of every row, kept on the device, and the draws of one step in one call."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm import sampling
from jaxllm.engine.breakers import find_breakers
from jaxllm.engine.draws import Draws, with_row
from jaxllm.engine.generation import Generation
from jaxllm.kernels import Kernels
from jaxllm.options import Options
from jaxllm.sampling import SamplerParams, SamplerState
from jaxllm.sampling.state import seed_words
from jaxllm.steps import bucket
from jaxllm.text.tokenizer import Tokenizer

Drawn = tuple[int, float, float]  # the token, its log-probability, and mu after it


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
            lambda x: kernels.put(np.zeros((rows, *x.shape), x.dtype)),
            (self._params_of(Options(seed=0)), state),
        )
        self._open_masks: dict[int, Array] = {}
        # Transforms are listed in the order first seen, which is the same on every host.
        self._ranks: dict[sampling.Transform, int] = {}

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

    def launch(
        self, states: SamplerState, logits: Float[Array, "outputs vocab"], turns: Sequence[Turn]
    ) -> tuple[SamplerState, Int[Array, "outputs 3"]]:
        """Takes the turns, and uses `states` up. The draws stay on the device, for `unpack`."""
        return _draw(self.prepare(turns, len(logits)), states, logits)

    def prepare(self, turns: Sequence[Turn], outputs: int) -> Draws:
        in_use = (turn.generation.options.transform for turn in turns)
        ranked = {self._ranks.setdefault(x, len(self._ranks)): x for x in in_use if x}
        transforms = tuple(x for _, x in sorted(ranked.items()))
        table = np.full((outputs, 4), -1, np.int32)
        for index, (generation, output, after, _) in enumerate(turns):
            transform = (None, *transforms).index(generation.options.transform)
            table[index] = generation.row, output, after, transform
        return Draws(self._params, table, self._masks(outputs, turns), self._kernels, transforms)

    def _masks(self, size: int, turns: Sequence[Turn]) -> Any:
        if size not in self._open_masks:
            words = -(-self._vocab_size // 32)
            self._open_masks[size] = self._kernels.put(np.full((size, words), 2**32 - 1, np.uint32))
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


def unpack(words: Int[np.ndarray, "outputs 3"]) -> list[Drawn]:
    return list(zip(words[:, 0].tolist(), *words.view(np.float32)[:, 1:].T.tolist(), strict=True))


@partial(jax.jit, donate_argnames="tables")
def _install(
    tables: tuple[SamplerParams, SamplerState], row: Array, params: SamplerParams, origin: tuple
) -> tuple[SamplerParams, SamplerState]:
    seed, sample, mu, tokens = origin
    state = sampling.init(params, seed, sample, window=tables[1].history.shape[1])
    state = sampling.accept(state.replace(mu=jnp.where(jnp.isnan(mu), state.mu, mu)), tokens)
    return with_row(tables, row, (params, state))


_draw = jax.jit(Draws.__call__, donate_argnames="states")
