"""A smaller model. It draws with each sequence's own sampler and noise, so it often agrees."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.drafts import Drafter
from jaxllm.engine.runner.batches import Span, blank_spans
from jaxllm.engine.runner.cache import DeviceCache
from jaxllm.engine.runner.programs import Call, Program
from jaxllm.engine.runner.samplers import PendingDraw, Samplers
from jaxllm.engine.scheduler.edits import TOKEN
from jaxllm.engine.scheduler.foresight import buckets
from jaxllm.engine.scheduler.idle import IdleRows
from jaxllm.engine.scheduler.plan import Scheduled
from jaxllm.engine.scheduler.table import Table
from jaxllm.engine.sequence import Sequence
from jaxllm.kv.paged import PagedCache
from jaxllm.models.model import Model
from jaxllm.steps import bucket


class ModelDrafter(Drafter):
    """It has a KV cache of its own, in which each sequence has the same row as in the target's.

    A recurrent state is kept as a snapshot before each draft, in a row that is idle.
    """

    def __init__(self, model: Model, target: Model, capacity: Capacity, cache_type: str) -> None:
        self._model = model
        self._target = target
        self._missing = target.config.vocab_size - model.config.vocab_size
        self._capacity = capacity
        sizes = capacity.rows, capacity.context, capacity.cells, model.kernels.page_size
        self._table = Table(*sizes, recurrent=model.config.has_sequence_state)
        self._idle = IdleRows(self._table)
        self._cache = DeviceCache(model, self._table, cache_type, self.reads_hidden)

    def guess(
        self, scheduled: list[Scheduled], samplers: Samplers, cache: PagedCache
    ) -> dict[Sequence, list[int]]:
        lengths = {each.sequence: each.draft for each in scheduled if each.draft}
        busy = {each.sequence.row for each in scheduled}
        rows = dict.fromkeys([*self._idle.rows, *range(self._table.rows)])
        self._idle.rows = [row for row in rows if row not in busy]
        feeds = {
            each.sequence: backlog
            for each in scheduled
            if each.draft and (backlog := self._catch_up(each, sum(lengths.values())))
        }
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in feeds}
        states = _copy(samplers.states)
        while feeds and self._table.free >= sum(map(len, feeds.values())):
            logits = self._run({sequence.row: x for sequence, x in feeds.items()}, outputs=1)
            for sequence in feeds:
                if self._table.recurrent and not drafts[sequence]:
                    self._keep(sequence)
            due = [PendingDraw(sequence, output) for output, sequence in enumerate(feeds)]
            states, drawn = samplers.draw(states, self._as_the_targets(logits), due)
            tokens, feeds = dict(zip(feeds, np.asarray(drawn)[:, 0].tolist(), strict=False)), {}
            for sequence, token in tokens.items():
                drafts[sequence] += [token] * (token >= 0)
                known = 0 <= token < self._model.config.vocab_size
                if known and len(drafts[sequence]) < lengths[sequence]:
                    feeds[sequence] = [token]
        return drafts

    def calls(self, sizes: list[int], samplers: Samplers, cache: PagedCache) -> Iterator[Call]:
        catching_up = [(tokens, 0) for tokens in buckets(self._capacity.batch_size)]
        guessing = [(tokens * size, size) for size in sizes for tokens in (1, 2)]
        for tokens, outputs in catching_up + guessing:
            yield from self._step_calls(blank_spans(tokens, outputs), cache)
            if outputs and (missing := self._missing):
                size = 1 if outputs == 1 else min(bucket(tokens), self._capacity.max_outputs)
                yield _pad.call(np.empty((size, self._model.config.vocab_size), "f4"), missing)
        yield from self._cache.edit_calls(swaps=False)
        yield _copy.call(samplers.states)

    def _step_calls(self, spans: list[Span], target: PagedCache) -> Iterator[Call]:
        yield self._cache.step_call(self._model, spans, self._capacity.max_outputs)

    def _text(self, scheduled: Scheduled) -> list[int]:
        return scheduled.past[TOKEN].tolist() + scheduled.tokens

    def _catch_up(self, scheduled: Scheduled, reserve: int) -> list[int]:
        """Evaluates the target's row but for its last tokens, which it returns if all is well."""
        table, row = self._table, scheduled.sequence.row
        tokens = self._text(scheduled)
        if max(tokens) >= self._model.config.vocab_size:
            return []
        matches = table.matches(tokens[:-1])
        if table.recurrent:
            matches *= matches == table.lengths
        done = int(matches.max())
        table.share(row if matches[row] == done else int(matches.argmax()), row, done)
        if not self._idle.free_cells(len(tokens) - done + reserve):
            return []
        while len(tokens) - done > 2:
            chunk = tokens[done : min(done + self._capacity.batch_size, len(tokens) - 1)]
            self._run({row: chunk}, outputs=0)
            done += len(chunk)
        return tokens[done:]

    def _keep(self, sequence: Sequence) -> None:
        """The new snapshot replaces the last, unless that is the first, near the prompt's end."""
        earlier = list(self._idle.snapshots(sequence.row).values())
        if len(earlier) > 1:
            self._idle.evict(earlier[-1])
        self._idle.keep(sequence.row, self._table.lengths[sequence.row])

    def _run(self, feeds: dict[int, list[int]], outputs: int) -> Float[Array, "outputs vocab"]:
        spans = [Span(row, x, self._table.append(row, x), outputs) for row, x in feeds.items()]
        self._cache.apply(self._table.take_edits())
        return self._step(spans)

    def _step(self, spans: list[Span]) -> Float[Array, "outputs vocab"]:
        return self._cache.step(self._model, spans, self._capacity.max_outputs)[0]

    def _as_the_targets(self, logits: Float[Array, "outputs vocab"]) -> Float[Array, "outputs _"]:
        """The target may have more padding in its vocabulary, and a mesh of another shape."""
        logits = _pad(logits, self._missing) if self._missing else logits
        return jax.device_put(logits, self._target.kernels.sharding())


def _padded(logits: Float[Array, "outputs vocab"], missing: int) -> Float[Array, "outputs _"]:
    return jax.lax.pad(logits, jnp.float32(-jnp.inf), [(0, 0, 0), (0, missing, 0)])


def _copied(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


_pad, _copy = Program(_padded, static_argnames="missing"), Program(_copied)
