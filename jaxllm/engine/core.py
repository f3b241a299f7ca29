"""Putting a scheduler and a runner together."""

from typing import NamedTuple

import jax

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.drafts import Drafter
from jaxllm.engine.inputs import InputProcessor
from jaxllm.engine.runner.burst import burst_length
from jaxllm.engine.runner.cache import DeviceCache
from jaxllm.engine.runner.runner import Runner
from jaxllm.engine.scheduler.lookahead import DraftLimits, Lookahead
from jaxllm.engine.scheduler.scheduler import Scheduler
from jaxllm.engine.scheduler.table import Table
from jaxllm.models.model import Model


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
        table = Table(capacity.rows, capacity.context, capacity.cells)
        outputs = capacity.max_outputs
        cache = DeviceCache(model, table.rows, table.cells, inputs.identity.cache_type, page_size)
        free_tokens = 8 if jax.default_backend() == "cpu" else 128
        lookahead = Lookahead(burst_length(model), free_tokens, drafts if drafter else None)
        return cls(
            Scheduler(table, capacity.slots, capacity.batch_size, outputs, lookahead),
            Runner(model, cache, inputs.tokenizer, inputs.grammars, outputs, drafter),
        )

    def cache(self) -> DeviceCache:
        """The device's cache, with the edits that have been made since the last step."""
        self.runner.cache.apply(self.scheduler.table.take_edits())
        return self.runner.cache
