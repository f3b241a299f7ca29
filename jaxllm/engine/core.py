"""Putting a scheduler and a runner together."""

from typing import NamedTuple

import jax

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.drafts import Drafter
from jaxllm.engine.inputs import InputProcessor
from jaxllm.engine.runner.burst import burst_length
from jaxllm.engine.runner.cache import DeviceCache
from jaxllm.engine.runner.runner import Runner
from jaxllm.engine.runner.variants import Variants
from jaxllm.engine.scheduler.idle import IdleRows
from jaxllm.engine.scheduler.lookahead import DraftLimits, Lookahead
from jaxllm.engine.scheduler.reuse import Reuse
from jaxllm.engine.scheduler.scheduler import Scheduler
from jaxllm.engine.scheduler.table import Table
from jaxllm.kv.snapshot import Snapshot
from jaxllm.models.model import Model

_EARLIER_STATES = 3  # in a file, beside the last: the next prompt may part from it before its end


class Core(NamedTuple):
    """All of an engine that takes memory, and that a failed step spoils."""

    scheduler: Scheduler
    runner: Runner

    @classmethod
    def allocate(
        cls,
        model: Model,
        inputs: InputProcessor,
        capacity: Capacity,
        drafter: Drafter | None = None,
        drafts: DraftLimits | None = None,
        page_size: int | None = None,
    ) -> "Core":
        window_cells, *larger = capacity.window_cells(model.config, inputs.window)
        sizes = capacity.cells, page_size or model.kernels.page_size, window_cells
        table = Table(capacity.rows, capacity.context, *sizes, model.config.has_sequence_state)
        reuse, outputs = Reuse(IdleRows(table, larger), inputs.window), capacity.max_outputs
        cache_type = inputs.identity.cache_type
        keeps_hidden = drafter is not None and drafter.reads_hidden
        cache = DeviceCache(model, table, cache_type, keeps_hidden, max(larger, default=0))
        free_tokens = 8 if jax.default_backend() == "cpu" else 128
        lookahead = Lookahead(burst_length(model), free_tokens, drafts if drafter else None)
        variants = Variants(model, inputs.adapters, table.rows)
        return cls(
            Scheduler(reuse, capacity.slots, capacity.batch_size, outputs, lookahead),
            Runner(variants, cache, inputs.tokenizer, inputs.grammars, outputs, drafter),
        )

    def cache(self) -> DeviceCache:
        """The device's cache, with the edits that have been made since the last step."""
        self.runner.cache.apply(self.scheduler.table.take_edits())
        return self.runner.cache

    def snapshot(self, row: int) -> Snapshot:
        """A row on the host, for a file."""
        earlier = self.scheduler.idle.snapshots(row)
        earlier.pop(self.scheduler.table.lengths[row], None)
        parts = self.scheduler.table.contents(row, [*earlier.values()][-_EARLIER_STATES:])
        return self.cache().snapshot(parts)
