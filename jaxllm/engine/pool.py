"""The engine's cache, seen from the host. Counts are read from it, never kept beside it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxllm import kv
from jaxllm.kv import snapshot
from jaxllm.kv.operations import move
from jaxllm.kv.snapshot import CellLayout, Snapshot
from jaxllm.models.model import Model
from jaxllm.models.sharding import cell_layouts

_ROW_FIELDS = ("cells", "pos", "tokens", "prefix")


class Pool:
    def __init__(
        self, cache: kv.KVCache, layouts: tuple[CellLayout, CellLayout] | None = None
    ) -> None:
        """`layouts` are those of the cache's cells and of a snapshot's, if they may differ."""
        self.cache = cache
        self._layouts = layouts

    @classmethod
    def for_model(
        cls, model: Model, rows: int, cells: int, cache_type: str, page_size: int | None = None
    ) -> "Pool":
        cache = model.new_cache(rows, cells=cells, cache_type=cache_type, page_size=page_size)
        return cls(cache, cell_layouts(model, cache_type))

    @property
    def cache(self) -> kv.KVCache:
        return self._cache

    @cache.setter
    def cache(self, cache: kv.KVCache) -> None:
        self._cache = cache
        self._summary: np.ndarray | None = None

    @property
    def free(self) -> int:
        return int(self._counts()[0, 0])

    def length(self, row: int) -> int:
        return int(self._counts()[1, row])

    def next_position(self, row: int) -> int:
        return int(self._counts()[2, row])

    def is_true_prefix(self, row: int) -> bool:
        return int(self._counts()[3, row]) == self.length(row)

    def tokens(self, row: int) -> list[int]:
        return np.asarray(self.cache.tokens)[row, : self.length(row)].tolist()

    def matches(self, tokens: Sequence[int]) -> Int[np.ndarray, " rows"]:
        """For each row, how many of these tokens it holds as a true prefix."""
        wanted = np.asarray(tokens[: self.cache.context], np.int32)
        same = np.asarray(self.cache.tokens)[:, : len(wanted)] == wanted
        return np.minimum(np.logical_and.accumulate(same, 1).sum(1), self._counts()[3])

    def edit(self, operation: Callable[..., kv.KVCache], row: int, *arguments: int) -> None:
        """Applies `kv.remove`, `kv.shift` or `kv.divide` to one row."""
        self._apply(operation, [row], 0, *arguments)

    def truncate(self, row: int, length: int) -> None:
        """Keeps the first `length` tokens of a row."""
        if self.length(row) > length:
            self._apply(_truncate, [row], length)

    def share(self, source: int, row: int, count: int) -> None:
        """Leaves in `row` just the first `count` tokens of a true prefix in `source`."""
        self.truncate(row, count if source == row else 0)
        if count and source != row:
            self._apply(kv.copy, [source, row], 0, 1, 0, count)
            self.truncate(row, count)  # after self-extend, later tokens have those positions too

    def snapshot(self, row: int) -> Snapshot:
        taken = snapshot.take(self.cache, row)
        return taken.regrouped(*self._layouts) if self._layouts else taken

    def restore(self, row: int, saved: Snapshot) -> None:
        saved = saved.regrouped(*reversed(self._layouts)) if self._layouts else saved
        self.cache = snapshot.restore(self.cache, row, saved)

    def fetch(self, *results: Int[Array, "..."]) -> list[np.ndarray]:
        """Brings a step's results to the host, and the new counts too, all in one transfer."""
        words = np.asarray(_bundle(self._tables(), results))
        *parts, summary = np.split(words, list(accumulate(x.size for x in results)))
        self._summary = summary.reshape(4, -1)
        return [part.reshape(x.shape) for part, x in zip(parts, results, strict=True)]

    def _apply(
        self, operation: Callable[..., kv.KVCache], rows: list[int], *arguments: int
    ) -> None:
        edited = _on_rows(operation, self._tables(), np.array(rows, np.int32), *arguments)
        self.cache = edited.replace(keys=self.cache.keys, values=self.cache.values)

    def _tables(self) -> kv.KVCache:
        return self.cache.replace(keys=(), values=())

    def _counts(self) -> np.ndarray:
        if self._summary is None:
            self.fetch()
        assert self._summary is not None
        return self._summary


@jax.jit
def _bundle(cache: kv.KVCache, results: tuple[Array, ...]) -> Int[Array, " words"]:
    counts = cache.free_cells, cache.lengths, cache.next_positions, cache.prefix
    return jnp.concatenate([x.ravel() for x in (*results, *jnp.broadcast_arrays(*counts))])


@partial(jax.jit, static_argnames="operation", donate_argnames="cache")
def _on_rows(
    operation: Callable[..., kv.KVCache], cache: kv.KVCache, rows: Array, *arguments: Array
) -> kv.KVCache:
    """Runs an operation on a cache of these rows alone, so that the others cost nothing."""
    part = cache.replace(**{name: getattr(cache, name)[rows] for name in _ROW_FIELDS})
    part = operation(part, *arguments)
    return part.replace(
        **{name: getattr(cache, name).at[rows].set(getattr(part, name)) for name in _ROW_FIELDS}
    )


def _truncate(cache: kv.KVCache, length: Array) -> kv.KVCache:
    # By place in the row, since positions may repeat.
    return move(cache, jnp.where(jnp.arange(cache.context) < length, cache.pos, -1))
