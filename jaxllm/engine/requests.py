"""Turning tokens and options into a `Generation`, or refusing them. No request can fail later
for a cause that is known here.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxllm import sampling
from jaxllm.engine.breakers import check_breakers
from jaxllm.engine.generation import Generation
from jaxllm.engine.window import Grouped, Rolling, choose_window
from jaxllm.errors import InputError
from jaxllm.files.prompt_cache import Identity, SavedState
from jaxllm.kv.snapshot import Snapshot
from jaxllm.models.config import ModelConfig
from jaxllm.options import Options, number
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.prefix import common_prefix
from jaxllm.text.stream import TextStream
from jaxllm.text.tokenizer import Tokenizer

MAX_PROMPT_TOKENS = 1 << 24

log = logging.getLogger("jaxllm")


class Requests:
    def __init__(
        self,
        name: str,
        config: ModelConfig,
        tokenizer: Tokenizer,
        identity: Identity,
        context: int,
        cell_shape: tuple[int, int],
    ) -> None:
        self.name = name
        self.config = config
        self.tokenizer = tokenizer
        self.identity = identity
        self.context = context
        self.cell_shape = cell_shape
        self.grammars = GrammarCompiler(tokenizer, config.vocab_size)

    def start(
        self, tokens: Sequence[int], options: Options, score_from: int | None = None
    ) -> Generation:
        """With `score_from`, 1 or more, the prompt's tokens from that index on are scored too."""
        generation = self._make(tokens, options, cells=len(tokens), prompt_length=len(tokens))
        if score_from is not None:
            generation.score_from = score_from
            generation.targets = tuple(generation.tokens[score_from:])
        return generation

    def score(
        self, prompt: Sequence[int], continuation: Sequence[int], top_logprobs: int
    ) -> Generation:
        """Scores the continuation. Its last token needs no cell, since nothing follows it."""
        prompt = self.checked_tokens(prompt)
        targets = self.checked_tokens(continuation, "the continuation")
        if (total := len(prompt) + len(targets)) > self.context + 1:
            raise InputError(
                f"the prompt and continuation have {total} tokens, "
                f"too many for the context of {self.context}"
            )
        options = Options.parse({"seed": 0, "max_tokens": 0, "top_logprobs": top_logprobs})
        generation = self.start(prompt + targets[:-1], options)
        generation.score_from, generation.targets = len(prompt), tuple(targets)
        return generation

    def offer(self, generation: Generation, state: SavedState) -> int:
        """Lets a new generation start from a saved prefix, and says how many tokens match."""
        if not self._cells_are_current(state):
            return 0
        snapshot = state.snapshot
        matched = min(common_prefix(generation.tokens, snapshot.tokens), snapshot.prefix)
        if count := min(matched, generation.reusable):
            self.adopt(generation, snapshot.head(count), count)
        return matched

    def resume(self, state: SavedState, options: Options) -> Generation:
        """Continues a saved text, as if it had never stopped."""
        # The last token is evaluated again if its logits are needed.
        evaluated = min(state.evaluated, len(state.tokens) - 1)
        snapshot = state.snapshot.head(len(state.snapshot.tokens) - (state.evaluated - evaluated))
        if not self._cells_are_current(state):
            evaluated, snapshot = 0, snapshot.head(0)
        cells = len(snapshot.tokens) + len(state.tokens) - evaluated
        if len(snapshot.tokens) > self.context:
            raise InputError(
                f"the saved text has {len(snapshot.tokens)} tokens and the context {self.context}"
            )
        stored = Options.parse(state.settings)
        grouping = stored.group_factor, stored.group_width
        if stored.group_factor > 1 and (options.group_factor, options.group_width) != grouping:
            raise InputError("the saved text uses self-extend, whose settings cannot be changed")
        generation = self._make(state.tokens, options, cells, state.prompt_length)
        generation.stream.held = state.held
        if (options.seed, options.sample) == (stored.seed, stored.sample):
            generation.mu = state.mu
        if options.grammar == stored.grammar:
            generation.grammar_start = state.grammar_start
        if evaluated:
            self.adopt(generation, snapshot, evaluated)
        return generation

    def adopt(self, generation: Generation, snapshot: Snapshot, evaluated: int) -> None:
        """Starts a generation from cells that stand for its first `evaluated` tokens."""
        layers, _, *cell = snapshot.contents.shape
        if (layers, *cell) != (2 * len(self.config.layers), *self.cell_shape):
            raise InputError("the saved cells do not have this model's shape")
        generation.snapshot = snapshot
        generation.evaluated = generation.cached = evaluated

    def save(self, generation: Generation, snapshot: Snapshot) -> SavedState:
        return SavedState(
            model=self.name,
            identity=self.identity,
            tokens=tuple(generation.tokens),
            evaluated=generation.evaluated,
            snapshot=snapshot,
            text=self.tokenizer.decode(generation.tokens, special=True),
            settings=generation.options.stored_settings(),
            prompt_length=generation.prompt_length,
            grammar_start=generation.grammar_start,
            held=generation.stream.held,
            mu=generation.mu,
        )

    def _cells_are_current(self, state: SavedState) -> bool:
        if state.identity != self.identity:
            log.warning("the saved cells come from another release or device; evaluating afresh")
        return state.identity == self.identity

    def _make(
        self, tokens: Sequence[int], options: Options, cells: int, prompt_length: int
    ) -> Generation:
        tokens = self.checked_tokens(tokens)
        bos = self.tokenizer.special_tokens.get("bos_token", "")
        has_bos = tokens[0] == self.tokenizer.special_ids.get(bos)
        window = choose_window(options, self.context, prompt_length, has_bos)
        if isinstance(window, Rolling | Grouped) and self.config.learned_positions:
            raise InputError("this model has learned positions, so its context cannot be shifted")
        limit = math.inf if options.max_tokens is None else options.max_tokens
        if not isinstance(window, Rolling):
            if cells > self.context:
                raise InputError(
                    f"the prompt has {cells} tokens, more than the context of {self.context}"
                )
            limit = min(limit, self.context - cells + 1)
        check_breakers(options.dry_sequence_breakers)
        if options.grammar:
            self.grammars.matcher(options.grammar)
        if options.transform:
            self._check_transform(options.transform)
        return Generation(
            tokens,
            window,
            options=self._with_bias_ids(options),
            stream=TextStream(self.tokenizer, options.stop, special=options.special),
            end_tokens=self.tokenizer.end_tokens,
            fingerprint=self.identity.fingerprint,
            limit=limit,
            prompt_length=prompt_length,
            grammar_start=len(tokens),
        )

    def checked_tokens(self, tokens: Sequence[int], what: str = "the prompt") -> list[int]:
        if not len(tokens):
            raise InputError(f"{what} is empty")
        if len(tokens) > MAX_PROMPT_TOKENS:
            raise InputError(f"{what} has more than {MAX_PROMPT_TOKENS:,} tokens")
        size = self.config.vocab_size
        return [
            x
            if type(x) is int and 0 <= x < size
            else number(f"a token id in {what}", x, 0, size - 1)
            for x in tokens
        ]

    def _with_bias_ids(self, options: Options) -> Options:
        biases = []
        for token, bias in options.logit_bias:
            ids = (
                self.tokenizer.encode(token, add_special=False)
                if isinstance(token, str)
                else [token]
            )
            biases += [(id, bias) for id in self.checked_tokens(ids, "logit_bias")]
        return dataclasses.replace(options, logit_bias=tuple(biases))

    def _check_transform(self, transform: sampling.Transform) -> None:
        logits = jax.ShapeDtypeStruct((self.config.vocab_size,), jnp.float32)
        state = jax.eval_shape(
            lambda: sampling.init(sampling.SamplerParams(), 0, window=self.context)
        )
        try:
            result = jax.eval_shape(transform, logits, state)
        except Exception as error:  # the user's own code
            raise InputError(f"transform cannot be traced: {error}".splitlines()[0]) from error
        if (getattr(result, "shape", None), getattr(result, "dtype", None)) != (
            logits.shape,
            logits.dtype,
        ):
            raise InputError(f"transform must return float32{list(logits.shape)}, not {result}")
