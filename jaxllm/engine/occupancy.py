"""What the KV cache holds, as a client may see it, and forgetting what it keeps for reuse."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.engine.scheduler.edits import CELL
from jaxllm.engine.scheduler.scheduler import Scheduler


class Stats(NamedTuple):
    slots: int
    batch_size: int
    cells: int
    used: int  # cells, those of cached prefixes included
    running: int
    waiting: int
    preemptions: int


class Row(NamedTuple):
    """A row of the KV cache that is in use."""

    number: int
    running: bool
    prefix: int
    cells: Int[np.ndarray, " tokens"]


def stats(scheduler: Scheduler) -> Stats:
    cells, free = scheduler.table.pools[0].size, scheduler.table.pools[0].free
    counts = len(scheduler.running), len(scheduler.waiting), scheduler.preemptions
    return Stats(scheduler.slots, scheduler.batch_size, cells, cells - free, *counts)


def rows(scheduler: Scheduler) -> list[Row]:
    table, idle = scheduler.table, scheduler.idle.rows
    return [
        Row(row, row not in idle, table.prefixes[row], table.entries(row)[CELL].copy())
        for row, length in enumerate(table.lengths)
        if length
    ]


def evict(scheduler: Scheduler, tokens: list[int] | None) -> None:
    table = scheduler.table
    matches = table.prefixes if tokens is None else table.matches(tokens)
    for row in scheduler.idle.rows:
        if matches[row] >= table.prefixes[row]:
            table.truncate(row, 0)
