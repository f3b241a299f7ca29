"""The sampler of every row, kept on the device."""

import math
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxllm import sampling
from jaxllm.engine.runner.batches import padded
from jaxllm.engine.runner.breakers import check_breakers, find_breakers
from jaxllm.engine.runner.programs import Call, Program, compiled
from jaxllm.engine.sequence import Sequence
from jaxllm.kernels import Kernels
from jaxllm.kv import memory
from jaxllm.options import Options
from jaxllm.options.kinds import MAX_STOP_TOKENS
from jaxllm.sampling import SamplerParams, SamplerState
from jaxllm.sampling.batch import Draws, with_row
from jaxllm.sampling.state import seed_words
from jaxllm.sampling.transforms import Stack, Traced
from jaxllm.steps import bucket
from jaxllm.text.tokenizer import Tokenizer

_HISTORY = 1024  # tokens that a sampler remembers, until some request looks further back
_SMALL = 1 << 18  # values


class PendingDraw(NamedTuple):
    sequence: Sequence
    output: int  # which of the step's logits to draw from
    after: int = -1  # a drafted token: draw only if the draw before this one gave it
    mask: UInt32[np.ndarray, " words"] | None = None


class Samplers:
    def __init__(
        self, kernels: Kernels, tokenizer: Tokenizer, vocab_size: int, rows: int, context: int
    ) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._context, window = context, min(context, _HISTORY)
        key, history = np.zeros(2, np.uint32), np.zeros(window, np.int32)
        state: Any = SamplerState(key, np.float32(0), history, np.int32(0))  # type: ignore[arg-type]
        self._params_of = partial(sampler_params, tokenizer, vocab_size)
        self._params, self.states = jax.tree.map(
            lambda x: _zeros(kernels, (rows, *x.shape), x.dtype),
            (self._params_of(Options(seed=0)), state),
        )
        self._open_masks: dict[int, Array] = {}
        self._listed: list[Traced] = []  # the members of `_stacks`, in order
        self._stacks: tuple[Stack, ...] = ()

    def install(self, sequence: Sequence) -> None:
        """Rebuilds a row's sampler from the seed and the tokens, so nothing of its past remains."""
        options = sequence.request.options
        if _looks_far_back(options) and (more := self._context - self.states.history.shape[1]):
            history = jnp.pad(self.states.history, [(0, 0), (more, 0)], constant_values=-1)
            self.states = self.states.replace(history=history)
        tokens = padded(sequence.tokens, bucket(max(len(sequence.tokens), 4096)))
        mu = np.float32(np.nan if sequence.mu is None else sequence.mu)
        origin = seed_words(options.seed), options.sample, mu, tokens, sequence.generated
        self._params, self.states = _install(
            (self._params, self.states),
            sequence.row,
            self._params_of(options),
            origin,
        )

    def draw(
        self, states: SamplerState, logits: Float[Array, "outputs vocab"], due: list[PendingDraw]
    ) -> tuple[SamplerState, Int[Array, "outputs width"]]:
        """Makes all the draws in one call, which uses `states` up."""
        return self.draw_call(states, logits, due).run()

    def draw_call(self, states: SamplerState, logits: Any, due: list[PendingDraw]) -> Call:
        program = compiled(Draws.__call__, self._kernels, donate_argnames="states")
        return program.call(self.prepare(due, len(logits)), states, logits)

    def prepare(self, due: list[PendingDraw], outputs: int) -> Draws:
        requests = [draw.sequence.request for draw in due]
        places = self._stack([each.transform for each in requests if each.transform])
        table = np.full((outputs, 4), -1, np.int32)
        table[: len(due)] = [
            (sequence.row, output, after, places.get(id(sequence.request.transform), 0))
            for sequence, output, after, _ in due
        ]
        masks, sampled = (
            self._masks(outputs, due),
            any(x.options.sampled_logprobs for x in requests),
        )
        return Draws(self._params, table, masks, self._kernels, self._stacks, sampled)

    def _stack(self, transforms: list[Traced]) -> dict[int, int]:
        """Makes `_stacks` hold just these, and gives the place of each, by its id."""
        alike: dict[Any, dict[Any, Traced]] = defaultdict(dict)
        for each in sorted(transforms, key=lambda x: (x.program, x.names)):  # as on every host
            alike[each.program, each.names][id(each)] = each
        groups = [[*own.values()] for own in alike.values()]
        # Padding keeps the sizes few. With no leaves there is nothing to stack, at any size.
        sizes = [bucket(len(x) if x[0].leaves else len(self.states.mu)) for x in groups]
        groups = [x + x[:1] * (size - len(x)) for x, size in zip(groups, sizes, strict=True)]
        listed = [each for group in groups for each in group]
        if [*map(id, listed)] != [*map(id, self._listed)]:
            self._listed, self._stacks = listed, tuple(map(Stack.of, groups))
        return {id(each): place for place, each in enumerate(listed, 1)}

    def _masks(self, size: int, due: list[PendingDraw]) -> Any:
        masked = {index: draw.mask for index, draw in enumerate(due) if draw.mask is not None}
        if not masked and size in self._open_masks:
            return self._open_masks[size]
        masks = np.full((size, -(-self._vocab_size // 32)), 2**32 - 1, np.uint32)
        for index, mask in masked.items():
            masks[index] = mask
        return masks if masked else self._open_masks.setdefault(size, self._kernels.put(masks))


def sampler_params(tokenizer: Tokenizer, vocab_size: int, options: Options) -> SamplerParams:
    """Of options whose `logit_bias` holds token ids."""
    bias = np.zeros(vocab_size, np.float32)
    for token, amount in options.logit_bias:
        bias[int(token)] += amount
    if options.ignore_eos:
        bias[[id for id in tokenizer.end_tokens if id < len(bias)]] = -np.inf
    strings = options.dry_sequence_breakers if options.numbers["dry_multiplier"] else ()
    check_breakers(strings)
    stops = [*tokenizer.end_tokens, *options.stop_token_ids]
    return SamplerParams(
        **options.numbers,
        order=sampling.order(options.samplers),
        logit_bias=bias,
        dry_breakers=find_breakers(tokenizer, vocab_size, strings),
        stop_tokens=padded(stops, len(tokenizer.end_tokens) + MAX_STOP_TOKENS),
    ).with_fixed_types()


def _looks_far_back(options: Options) -> bool:
    numbers = options.numbers
    spans = numbers["repeat_last_n"], numbers["dry_multiplier"] and numbers["dry_penalty_last_n"]
    return options.transform is not None or not all(0 <= span <= _HISTORY for span in spans)


def _zeros(kernels: Kernels, shape: tuple[int, ...], dtype: Any) -> Array:
    """A small table is copied from the host, as making it on the device takes a program."""
    if math.prod(shape) <= _SMALL:
        return kernels.put(np.zeros(shape, dtype))
    return memory.zeros(shape, dtype, kernels.sharding())


def _installed(
    tables: tuple[SamplerParams, SamplerState], row: Array, params: SamplerParams, origin: tuple
) -> tuple[SamplerParams, SamplerState]:
    seed, sample, mu, tokens, generated = origin
    state = sampling.init(params, seed, sample, window=tables[1].history.shape[1])
    state = sampling.accept(state.replace(mu=jnp.where(jnp.isnan(mu), state.mu, mu)), tokens)
    return with_row(tables, row, (params, state.replace(generated=generated)))


_install = Program(_installed, donate_argnames="tables")
