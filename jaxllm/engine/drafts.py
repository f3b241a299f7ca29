"""Guessing tokens ahead. A guess is kept only if the model draws it, so only speed changes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from jaxllm import steps
from jaxllm.engine.batches import Run, make_batch
from jaxllm.engine.capacity import free_tokens
from jaxllm.engine.generation import Generation
from jaxllm.engine.pool import Pool
from jaxllm.engine.samplers import Samplers, Turn, unpack
from jaxllm.engine.scheduler import Scheduler
from jaxllm.models.model import Model

_MEMORY = 0.8  # the weight of the past at each new draft
_LONGEST_REST = 1024
_OVERHEAD = 0.3  # of any draft, in steps: more dispatches, a slower product, and no burst


@dataclass
class Speculation:
    """How one sequence's drafts have fared, and so how long the next should be."""

    hits: float = 2.0
    misses: float = 1.0
    rest: int = 0  # steps since the last draft
    patience: int = 4  # steps to rest before drafts that did not pay get another try
    followers: dict[tuple[int, ...], int] = field(default_factory=dict)  # for NgramDrafter
    indexed: int = 0

    def length(self, cost: float, longest: int) -> int:
        """The length with the most tokens a second, if each drafted token costs `cost` steps."""
        chance = self.hits / (self.hits + self.misses)
        costs = [1, *(1 + _OVERHEAD + n * cost for n in range(1, longest + 1))]
        gains = [(1 - chance ** (n + 1)) / total for n, total in enumerate(costs)]
        if best := gains.index(max(gains)):
            return best
        self.rest += 1
        if self.rest < self.patience or cost >= 1:
            return 0
        self.patience = min(4 * self.patience, _LONGEST_REST)
        return 1

    def record(self, drafted: int, accepted: int) -> None:
        self.hits = _MEMORY * self.hits + accepted
        self.misses = max(_MEMORY * self.misses + (accepted < drafted), 0.01)
        self.rest = 0
        if accepted > 1:
            self.patience = Speculation.patience


@dataclass
class Drafter(ABC):
    shortest: int
    longest: int
    cost: float  # of making one token of a draft, in steps of the target

    def propose(
        self, decoding: list[Generation], scheduler: Scheduler, samplers: Samplers, spare: int
    ) -> dict[Generation, list[int]]:
        """Drafts of `spare` tokens in all, at most."""
        # Checking a token is nearly free while a step waits for memory, and not once it computes.
        checking = min(1.0, len(decoding) / free_tokens())
        lengths = {}
        for generation in decoding:
            generation.speculation = generation.speculation or Speculation()
            length = generation.speculation.length(self.cost + checking, self.longest)
            limit = min(scheduler.room(generation) - 1, generation.remaining - 1, spare)
            if (length := int(min(max(length, self.shortest), limit))) > 0:
                lengths[generation] = length
                spare -= length
        return self._guess(lengths, scheduler, samplers) if lengths else {}

    @abstractmethod
    def _guess(
        self, lengths: dict[Generation, int], scheduler: Scheduler, samplers: Samplers
    ) -> dict[Generation, list[int]]: ...


class NgramDrafter(Drafter):
    """Guesses that the text goes on as it did when its last few tokens were last seen."""

    _SIZES = (6, 3, 2)

    def _guess(
        self, lengths: dict[Generation, int], scheduler: Scheduler, samplers: Samplers
    ) -> dict[Generation, list[int]]:
        return {generation: self._continue(generation, n) for generation, n in lengths.items()}

    def _continue(self, generation: Generation, length: int) -> list[int]:
        tokens, notes = generation.tokens, generation.speculation
        if len(notes.followers) > 4 * len(self._SIZES) * generation.window.context:
            notes.followers, notes.indexed = {}, 0  # an endless text forgets its distant past
        for end in range(max(notes.indexed, len(tokens) - generation.window.context), len(tokens)):
            for size in self._SIZES:
                if end >= size:
                    notes.followers[tuple(tokens[end - size : end])] = end
        notes.indexed = len(tokens)
        for size in self._SIZES:
            if (start := notes.followers.get(tuple(tokens[-size:]))) is not None:
                return (tokens[start : start + length] * length)[:length]
        return []


@dataclass
class ModelDrafter(Drafter):
    """A smaller model. It draws with each sequence's own sampler and noise, so it often agrees."""

    model: Model
    pool: Pool  # with the same rows as the target's
    vocab_size: int  # the target's
    sharding: Sharding | None = None  # of the target's logits, whose mesh may have another shape

    def _guess(
        self, lengths: dict[Generation, int], scheduler: Scheduler, samplers: Samplers
    ) -> dict[Generation, list[int]]:
        feeds = {
            generation: backlog
            for generation in lengths
            if (backlog := self._catch_up(generation, sum(lengths.values()), scheduler))
        }
        drafts: dict[Generation, list[int]] = {generation: [] for generation in feeds}
        states = jax.tree.map(jnp.copy, samplers.states)
        while feeds and self.pool.free >= sum(map(len, feeds.values())):
            runs = [Run(generation.row, tokens, 1) for generation, tokens in feeds.items()]
            logits = jax.device_put(self._run(runs, scheduler), self.sharding)
            turns = [Turn(generation, output) for output, generation in enumerate(feeds)]
            states, drawn = samplers.launch(states, logits, turns)
            draws = unpack(*self.pool.fetch(drawn))
            feeds = {}
            for turn, (token, _, _) in zip(turns, draws, strict=False):
                draft = drafts[turn.generation]
                draft += [token] * (token >= 0)
                if (
                    0 <= token < self.model.config.vocab_size
                    and len(draft) < lengths[turn.generation]
                ):
                    feeds[turn.generation] = [token]
        return drafts

    def _catch_up(self, generation: Generation, reserve: int, scheduler: Scheduler) -> list[int]:
        """Evaluates the target's row but for its last tokens, which it returns if all is well."""
        row = generation.row
        tokens = [*scheduler.pool.tokens(row), generation.tokens[-1]]
        if max(tokens) >= self.model.config.vocab_size:
            return []
        matches = self.pool.matches(tokens[:-1])
        done = int(matches.max())
        self.pool.share(row if matches[row] == done else int(matches.argmax()), row, done)
        busy = {other.row for other in scheduler.running}
        for other in set(range(self.pool.cache.sequences)) - busy:
            if self.pool.free < len(tokens) - done + reserve:
                self.pool.truncate(other, 0)
        if self.pool.free < len(tokens) - done + reserve:
            return []
        while len(tokens) - done > 2:
            chunk = tokens[done : min(done + scheduler.batch_size, len(tokens) - 1)]
            self._run([Run(row, chunk, 0)], scheduler)
            done += len(chunk)
        return tokens[done:]

    def _run(self, runs: list[Run], scheduler: Scheduler) -> jax.Array:
        batch = make_batch(runs, scheduler.max_outputs)
        self.pool.cache, out = steps.step(self.model, self.pool.cache, batch, donate=True)
        if not (missing := self.vocab_size - self.model.config.vocab_size):
            return out.logits
        return jax.lax.pad(out.logits, jnp.float32(-jnp.inf), [(0, 0, 0), (0, missing, 0)])
