"""The KV cache on the device, which follows the scheduler's table."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.engine.runner.batches import Span, make_batch, padded, step_entries
from jaxllm.engine.runner.programs import Call, Program, compiled
from jaxllm.engine.runner.step import paged_step, step_into
from jaxllm.engine.scheduler import edits
from jaxllm.engine.scheduler.edits import CELL, POS, TOKEN, WINDOW_CELL
from jaxllm.engine.scheduler.table import Table
from jaxllm.kv import memory
from jaxllm.kv.paged import PagedCache
from jaxllm.kv.snapshot import Snapshot
from jaxllm.models.decoder import Seen
from jaxllm.models.model import Model
from jaxllm.models.sharding import cell_layouts

# How many move at a time, so that every length shares one compiled shape.
_CELLS, _ENTRIES = 256, 4096

Arrays = tuple[Array, ...]


class DeviceCache:
    """Holds the one live `PagedCache`, since every step and edit uses up the one before."""

    def __init__(
        self,
        model: Model,
        table: Table,
        cache_type: str,
        keeps_hidden: bool,
        most_window_cells: int = 0,
    ) -> None:
        sizes = [pool.size for pool in table.pools]
        # A pool that grows needs all its programs anew, in mid-reply. So it starts at full size if
        # unused cells take no memory, or if an accelerator has set theirs aside anyway.
        if memory.is_lazy(model.kernels.sharding("heads")) or jax.default_backend() != "cpu":
            sizes[1:] = [max(size, most_window_cells) for size in sizes[1:]]
        self.kv = model.paged_cache(table.rows, cache_type, *sizes)
        if keeps_hidden:
            shape = sizes[0], model.config.hidden_size
            hidden = memory.zeros(shape, jnp.float16, model.kernels.sharding())
            self.kv = self.kv.replace(hidden=hidden)
        self._kernels = model.kernels
        self._large_logits: Array | None = None  # of the last step, whose memory the next may take
        self._layout, self._file_layout = cell_layouts(model, cache_type)
        # For each pool of keys and then of values, the line of a row that lists its cells.
        windows = [len(sizes) > 1 and window for window in model.config.cell_windows]
        self._lines = 2 * [WINDOW_CELL if window else CELL for window in windows]

    def step(
        self,
        model: Model,
        spans: list[Span],
        max_outputs: int,
        before: Array | None = None,
        watched: tuple[str, ...] = (),
    ) -> tuple[Float[Array, "outputs vocab"], Seen]:
        self.kv, logits, seen = self.step_call(model, spans, max_outputs, before, watched).run()
        self._large_logits = logits if self._reuses_logits(len(logits), max_outputs) else None
        return logits, seen

    def step_call(
        self,
        model: Model,
        spans: list[Span],
        max_outputs: int,
        before: Any = None,
        watched: tuple[str, ...] = (),
    ) -> Call:
        on_cpu = jax.default_backend() == "cpu"  # whose compiler options are only for loops
        step = _step if on_cpu else compiled(paged_step, model.kernels, **_HOW)
        batch = make_batch(spans, max_outputs)
        arguments = model, self.kv, batch, step_entries(spans), before
        shape, old = (np.size(batch.outputs), model.config.vocab_size), self._large_logits
        if not self._reuses_logits(shape[0], max_outputs):
            return step.call(*arguments, watched)
        if old is None or old.shape != shape:
            old = memory.zeros(shape, jnp.float32)
        return _step_into.call(old, watched, *arguments)

    def _reuses_logits(self, outputs: int, max_outputs: int) -> bool:
        """A CPU would map a large array afresh for each step, and then fault on every page."""
        return outputs > max_outputs and memory.is_lazy(self._kernels.sharding())

    def edit_calls(self, swaps: bool) -> Iterator[Call]:
        """One of each shape that `apply` makes, with those of pre-emption if it `swaps` rows."""
        yield self._write_call(self._rows(), 0, np.zeros((4, 0), np.int32))
        if self.kv.states:
            yield _fork.call(self.kv.states, 0, 0)
        pools, cells = self._pools(), padded([], _CELLS)
        parts = [(tuple(pools[x] for x in chosen), cells) for chosen in self._groups().values()]
        for arrays, places in [*parts, (self.kv.states, np.array(0))] if swaps else ():
            values = tuple(np.empty(places.shape + x.shape[1:], x.dtype) for x in arrays)
            yield from (_gather.call(arrays, places), _put.call(arrays, places, values))

    def apply(self, changes: Iterable[edits.Edit]) -> dict[int, Snapshot]:
        """Returns the snapshots of the rows that were swapped out."""
        snapshots = {}
        for edit in changes:
            match edit:
                case edits.Write(row, entries):
                    self._write(row, entries)
                case edits.Fork(row, source):
                    self.kv = self.kv.replace(states=_fork(self.kv.states, row, source))
                case edits.SwapOut(row):
                    snapshots[row] = self.snapshot(edit)
                case edits.SwapIn(row, entries, saved):
                    self._restore(row, entries, saved.regrouped(self._file_layout, self._layout))
                case edits.Grow(size):
                    self._grow(size)
        return snapshots

    def snapshot(self, parts: edits.SwapOut) -> Snapshot:
        pools, entries = self._pools(), parts.entries
        for line, chosen in self._groups().items():
            cells = entries[line][entries[line] >= 0]
            own = tuple(pools[index] for index in chosen)
            starts = range(0, max(len(cells), 1), _CELLS)
            chunks = [self._fetch(own, padded(cells[x : x + _CELLS], _CELLS)) for x in starts]
            for index, pieces in zip(chosen, zip(*chunks, strict=True), strict=True):
                pools[index] = np.concatenate(pieces)[: len(cells)]
        states = {n: self._fetch(self.kv.states, np.array(row)) for n, row in parts.states.items()}
        rows = entries[POS], entries[TOKEN], parts.prefix, entries[WINDOW_CELL] >= 0
        return Snapshot(tuple(pools), *rows, states).regrouped(self._layout, self._file_layout)

    def _restore(self, row: int, entries: edits.Row, saved: Snapshot) -> None:
        pools = self._pools()
        for line, chosen in self._groups().items():
            cells = entries[line][saved.held] if line == WINDOW_CELL else entries[line]
            own, wanted = tuple(pools[index] for index in chosen), np.flatnonzero(cells >= 0)
            for start in range(0, len(wanted), _CELLS):
                part = wanted[start : start + _CELLS]
                values = tuple(saved.pools[index][padded(part, _CELLS)] for index in chosen)
                own = _put(own, padded(cells[part], _CELLS), values)
            for index, pool in zip(chosen, own, strict=True):
                pools[index] = pool
        self._set_pools(pools)
        if self.kv.states:
            states = _put(self.kv.states, np.array(row), saved.states[len(saved.tokens)])
            self.kv = self.kv.replace(states=states)

    def _write(self, row: int, entries: edits.Entries) -> None:
        contents = {name: getattr(self.kv, name) for name in ("keys", "values", "states", "hidden")}
        rows = self._rows()
        for start in range(0, entries.shape[1], _ENTRIES):
            rows = self._write_call(rows, row, entries[:, start : start + _ENTRIES]).run()
        self.kv = rows.replace(**contents)

    def _rows(self) -> PagedCache:
        return self.kv.replace(keys=(), values=(), states=(), hidden=None)

    def _write_call(self, rows: PagedCache, row: int, entries: edits.Entries) -> Call:
        seq = padded(np.full(entries.shape[1], row), _ENTRIES)
        return _listing.call(rows, seq, np.stack([padded(line, _ENTRIES) for line in entries]))

    def _grow(self, size: int) -> None:
        pools, sharding = self._pools(), self._kernels.sharding("heads")
        for index in self._groups()[WINDOW_CELL]:
            if len(old := pools[index]) < size:
                larger = memory.zeros((size, *old.shape[1:]), old.dtype, sharding)
                [pools[index]] = _put((larger,), np.arange(len(old)), (old,))
        self._set_pools(pools)

    def _groups(self) -> dict[int, list[int]]:
        """The pools that each line of a row leads to."""
        lines = list(enumerate(self._lines))
        return {line: [index for index, own in lines if own == line] for _, line in lines}

    def _pools(self) -> list[Any]:
        return [*self.kv.keys, *self.kv.values]

    def _set_pools(self, pools: Sequence[Array]) -> None:
        half = len(pools) // 2
        self.kv = self.kv.replace(keys=tuple(pools[:half]), values=tuple(pools[half:]))

    def _fetch(self, arrays: Arrays, places: np.ndarray) -> tuple[np.ndarray, ...]:
        gathered = _gather(arrays, places)
        if not self.kv.cells.is_fully_addressable:  # some heads are on other hosts
            gathered = jax.device_put(gathered, self.kv.cells.sharding)
        return jax.device_get(gathered)


def _gathered(arrays: Arrays, places: Int[Array, "..."]) -> Arrays:
    return tuple(array[places] for array in arrays)


def _scattered(arrays: Arrays, places: Int[Array, "..."], values: Arrays) -> Arrays:
    """A place of -1 is left out."""
    return tuple(
        array.at[places].set(own, mode="drop", wrap_negative_indices=False)
        for array, own in zip(arrays, values, strict=True)
    )


def _forked(states: Arrays, row: Int[Array, ""], source: Int[Array, ""]) -> Arrays:
    # Without the barrier, XLA copies every row so as to read one while it writes another.
    taken = jax.lax.optimization_barrier(_gathered(states, source))
    return _scattered(states, row, taken)


_HOW: dict[str, Any] = {"donate_argnames": "cache", "static_argnames": "watched"}
_step = Program(paged_step, **_HOW)
_step_into = Program(step_into, donate_argnums=(0, 3), static_argnums=1, keep_unused=True)
_listing = Program(PagedCache.listing, donate_argnums=0)
_gather = Program(_gathered)
_put = Program(_scattered, donate_argnames="arrays")
_fork = Program(_forked, donate_argnames="states")
