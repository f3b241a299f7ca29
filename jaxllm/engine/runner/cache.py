"""The KV cache on the device, which follows the scheduler's table."""

from collections.abc import Callable, Iterable
from functools import partial

import jax
from jaxtyping import Array, Int

from jaxllm import steps
from jaxllm.engine.runner.batches import padded
from jaxllm.engine.runner.programs import compiled
from jaxllm.engine.scheduler.table import Edit, Rewrite, SwapIn, SwapOut
from jaxllm.kv import KVCache, snapshot
from jaxllm.kv.operations import move
from jaxllm.kv.snapshot import Snapshot
from jaxllm.models.model import Model
from jaxllm.models.sharding import cell_layouts

_CONTENTS = ("keys", "values", "states")  # which no edit touches
_ROW_FIELDS = ("cells", "pos", "tokens", "prefix")


class DeviceCache:
    """Holds the one live `KVCache`, since every step and edit uses up the one before."""

    def __init__(
        self, model: Model, rows: int, cells: int, cache_type: str, page_size: int | None = None
    ) -> None:
        self.kv = model.new_cache(rows, cells=cells, cache_type=cache_type, page_size=page_size)
        self._layout, self._file_layout = cell_layouts(model, cache_type)

    def step(self, model: Model, batch: steps.Batch) -> steps.StepOutput:
        step: Callable = partial(steps.step, donate=True)
        if jax.default_backend() != "cpu":  # A CPU's compiler options are only for loops.
            step = compiled(steps.step, model.kernels, donate_argnames="cache")
        self.kv, out = step(model, self.kv, batch)
        return out

    def apply(self, edits: Iterable[Edit]) -> dict[int, Snapshot]:
        """Returns the snapshots of the rows that were swapped out."""
        snapshots = {}
        for edit in edits:
            match edit:
                case Rewrite(row, source, pos):
                    index = self.kv.replace(**dict.fromkeys(_CONTENTS, ()))
                    index = _rewrite(index, row, source, padded(pos, self.kv.context))
                    self.kv = index.replace(**{x: getattr(self.kv, x) for x in _CONTENTS})
                case SwapOut(row):
                    snapshots[row] = self.snapshot(row)
                case SwapIn(row, saved):
                    saved = saved.regrouped(self._file_layout, self._layout)
                    self.kv = snapshot.restore(self.kv, row, saved)
        return snapshots

    def snapshot(self, row: int) -> Snapshot:
        return snapshot.take(self.kv, row).regrouped(self._layout, self._file_layout)


@partial(jax.jit, donate_argnames="cache")
def _rewrite(
    cache: KVCache, row: Int[Array, ""], source: Int[Array, ""], pos: Int[Array, " context"]
) -> KVCache:
    """Works on a cache of one row, so that the others cost nothing."""
    old, new = cache.cells[row], cache.cells[source]
    users = cache.users.at[new].add(new >= 0).at[old].subtract(old >= 0)
    one = cache.replace(users=users, **{x: getattr(cache, x)[source, None] for x in _ROW_FIELDS})
    one = move(one, pos[None])
    rows = {x: getattr(cache, x).at[row].set(getattr(one, x)[0]) for x in _ROW_FIELDS}
    return cache.replace(users=one.users, **rows)
