"""llama.cpp's slots, over an engine in which every request may reuse every cached prefix.

So a slot owns no cells. It is a name for the text that last ran under it.
"""

import itertools
from typing import Any

import numpy as np

from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.options import variant_settings

_task_numbers = itertools.count()


class Slots:
    """Belongs to the engine's thread. Its slots, rows and cells follow the last replica's."""

    def __init__(self, engine: Engine, replica: int) -> None:
        self._engine, self._replica = engine, replica
        with engine.paused() as (scheduler, _):
            self.ids = range(replica * scheduler.slots, (replica + 1) * scheduler.slots)
            self._first_row = replica * scheduler.table.rows
        self._latest: dict[int, Output | None] = dict.fromkeys(self.ids)
        self._tasks = dict.fromkeys(self.ids, -1)

    def assign(self, output: Output, slot: int) -> int:
        """With -1, takes the idle slot that was used longest ago."""
        if slot < 0:
            slot = min(self.ids, key=lambda slot: (self.is_busy(slot), self._tasks[slot]))
        self._latest[slot], self._tasks[slot] = output, next(_task_numbers)
        return slot

    def is_busy(self, slot: int) -> bool:
        return (output := self._latest[slot]) is not None and not output.finished

    def tokens(self, slot: int) -> list[int]:
        if (output := self._latest[slot]) is None:
            return []
        return [*output.request.tokens, *(x.token for x in output.chunks)][: output.evaluated]

    def text(self, slot: int) -> tuple[list[int], dict[str, Any]]:
        """Its tokens, and the adapter and steering that they were evaluated with."""
        output = self._latest[slot]
        return self.tokens(slot), variant_settings(vars(output.request.options)) if output else {}

    def erase(self, slot: int) -> int:
        """Forgets the slot's text, and the cached prefixes that offer no more than that text."""
        if tokens := self.tokens(slot):
            self._engine.evict(tokens)
        self._latest[slot] = None
        return len(tokens)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "id": slot,
                "id_task": self._tasks[slot],
                "n_ctx": self._engine.inputs.context,
                "is_processing": self.is_busy(slot),
                "params": generation_settings(output) if output else {},
                "next_token": {
                    "has_next_token": self.is_busy(slot),
                    "n_decoded": len(output.chunks) if output else 0,
                    "n_remain": int(output.remaining) if output else -1,
                },
            }
            for slot, output in self._latest.items()
        ]

    def cell_map(self) -> dict[str, Any]:
        """Each sequence's cells, in its own order, as runs of [first cell, count]."""
        sequences, stats = [], self._engine.stats()
        for row, running, prefix, cells in self._engine.rows():
            cells = cells + self._replica * stats.cells
            starts = np.flatnonzero(np.diff(cells, prepend=-2) != 1)
            runs = np.stack([cells[starts], np.diff(starts, append=len(cells))], axis=1)
            sequences.append(
                {
                    "id": self._first_row + row,
                    "running": running,
                    "tokens": len(cells),
                    "true_prefix": prefix,
                    "runs": runs.tolist(),
                }
            )
        return {
            "cells": stats.cells,
            "used": stats.used,
            "waiting": stats.waiting,
            "sequences": sequences,
        }


def generation_settings(output: Output) -> dict[str, Any]:
    """The settings in force, under llama.cpp's names."""
    options = output.request.options
    return {
        **options.sampler_settings(),
        "seed": options.seed,
        "n_predict": -1 if options.max_tokens is None else options.max_tokens,
        "n_keep": options.keep,
        "n_probs": options.top_logprobs,
        "context_shift": options.context_shift,
        "stop": list(options.stop),
    }
