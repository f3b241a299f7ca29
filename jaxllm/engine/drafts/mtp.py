"""A model's own multi-token prediction head, fed with the hidden states that its steps keep."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.engine.drafts.model import ModelDrafter
from jaxllm.engine.runner.batches import Span, padded
from jaxllm.engine.runner.programs import Call, Program
from jaxllm.engine.runner.samplers import Samplers
from jaxllm.engine.scheduler.edits import CELL
from jaxllm.engine.scheduler.plan import Scheduled
from jaxllm.engine.sequence import Sequence
from jaxllm.kv.paged import PagedCache
from jaxllm.steps import bucket


class MtpDrafter(ModelDrafter):
    """Its rows begin at the second token, each paired with the hidden state of the one before."""

    reads_hidden = True

    def guess(
        self, scheduled: list[Scheduled], samplers: Samplers, cache: PagedCache
    ) -> dict[Sequence, list[int]]:
        self._hidden = cache.hidden
        self._cells = {each.sequence.row: each.past[CELL] for each in scheduled if each.draft}
        drafts = super().guess(scheduled, samplers, cache)
        for row, cells in self._cells.items():  # Guesses were paired with the head's own states.
            self._table.truncate(row, len(cells))
        return drafts

    def _text(self, scheduled: Scheduled) -> list[int]:
        return super()._text(scheduled)[1:]

    def _step(self, spans: list[Span]) -> Float[Array, "outputs vocab"]:
        columns = {span.row: span.entries[0] for span in spans}
        if all(own[-1] < len(self._cells[row]) for row, own in columns.items()):
            pool, cells = self._hidden, [self._cells[row][own] for row, own in columns.items()]
        else:
            pool = self._cache.kv.hidden
            cells = [self._table.entries(row)[CELL, own - 1] for row, own in columns.items()]
        before = _take(pool, padded(places := np.concatenate(cells), bucket(len(places))))
        return self._cache.step(self._model, spans, self._capacity.max_outputs, before)[0]

    def _step_calls(self, spans: list[Span], target: PagedCache) -> Iterator[Call]:
        assert target.hidden is not None  # the head's own pool has the same shape
        shape = bucket(len(spans)), target.hidden.shape[1]
        yield _take.call(target.hidden, padded([], shape[0]))
        before = jax.ShapeDtypeStruct(shape, np.float32, sharding=self._model.kernels.sharding())
        yield self._cache.step_call(self._model, spans, self._capacity.max_outputs, before)


def _taken(pool: Float[Array, "cells hidden"], cells: Int[Array, " tokens"]) -> Array:
    return pool[cells].astype(np.float32)


_take = Program(_taken)
