"""A smaller model. It draws with each sequence's own sampler and noise, so it often agrees."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.runner.batches import Span, make_batch
from jaxllm.engine.runner.cache import DeviceCache
from jaxllm.engine.runner.samplers import PendingDraw, Samplers
from jaxllm.engine.scheduler.plan import Scheduled
from jaxllm.engine.scheduler.table import Table
from jaxllm.engine.sequence import Sequence
from jaxllm.models.model import Model


class ModelDrafter:
    """It has a KV cache of its own, in which each sequence has the same row as in the target's."""

    def __init__(self, model: Model, target: Model, capacity: Capacity, cache_type: str) -> None:
        self._model = model
        self._target = target
        self._capacity = capacity
        self._table = Table(capacity.rows, capacity.context, capacity.cells)
        self._cache = DeviceCache(model, capacity.rows, capacity.cells, cache_type)

    def guess(self, scheduled: list[Scheduled], samplers: Samplers) -> dict[Sequence, list[int]]:
        lengths = {each.sequence: each.draft for each in scheduled if each.draft}
        idle = set(range(self._table.rows)) - {each.sequence.row for each in scheduled}
        feeds = {
            each.sequence: backlog
            for each in scheduled
            if each.draft and (backlog := self._catch_up(each, sum(lengths.values()), idle))
        }
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in feeds}
        states = jax.tree.map(jnp.copy, samplers.states)
        while feeds and self._table.free >= sum(map(len, feeds.values())):
            logits = self._run([Span(sequence.row, x, 1) for sequence, x in feeds.items()])
            due = [PendingDraw(sequence, output) for output, sequence in enumerate(feeds)]
            states, drawn = samplers.draw(states, self._as_the_targets(logits), due)
            tokens, feeds = dict(zip(feeds, np.asarray(drawn)[:, 0].tolist(), strict=False)), {}
            for sequence, token in tokens.items():
                drafts[sequence] += [token] * (token >= 0)
                known = 0 <= token < self._model.config.vocab_size
                if known and len(drafts[sequence]) < lengths[sequence]:
                    feeds[sequence] = [token]
        return drafts

    def _catch_up(self, scheduled: Scheduled, reserve: int, idle: set[int]) -> list[int]:
        """Evaluates the target's row but for its last tokens, which it returns if all is well."""
        table, row = self._table, scheduled.sequence.row
        tokens = scheduled.past.tolist() + scheduled.tokens
        if max(tokens) >= self._model.config.vocab_size:
            return []
        matches = table.matches(tokens[:-1])
        done = int(matches.max())
        table.share(row if matches[row] == done else int(matches.argmax()), row, done)
        needed = len(tokens) - done + reserve
        for other in idle:
            if table.free < needed:
                table.truncate(other, 0)
        if table.free < needed:
            return []
        while len(tokens) - done > 2:
            chunk = tokens[done : min(done + self._capacity.batch_size, len(tokens) - 1)]
            self._run([Span(row, chunk, 0)])
            done += len(chunk)
        return tokens[done:]

    def _run(self, spans: list[Span]) -> Float[Array, "outputs vocab"]:
        self._cache.apply(self._table.take_edits())
        for span in spans:
            self._table.append(span.row, span.tokens)
        return self._cache.step(self._model, make_batch(spans, self._capacity.max_outputs)).logits

    def _as_the_targets(self, logits: Float[Array, "outputs vocab"]) -> Float[Array, "outputs _"]:
        """The target may have more padding in its vocabulary, and a mesh of another shape."""
        if missing := self._target.config.vocab_size - self._model.config.vocab_size:
            logits = jax.lax.pad(logits, jnp.float32(-jnp.inf), [(0, 0, 0), (0, missing, 0)])
        return jax.device_put(logits, self._target.kernels.sharding())
