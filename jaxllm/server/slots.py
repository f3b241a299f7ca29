"""llama.cpp's slots, over an engine in which every request may reuse every cached prefix.

So a slot owns no cells. It is a name for the text that last ran under it.
"""

import itertools
from typing import Any

import numpy as np

from jaxllm.engine.generation import Generation
from jaxllm.engine.stepper import Stepper


class Slots:
    """Belongs to the engine's thread."""

    def __init__(self, count: int) -> None:
        self._latest: list[Generation | None] = [None] * count
        self._tasks = [-1] * count
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._latest)

    def assign(self, generation: Generation, slot: int) -> int:
        """With -1, takes the idle slot that was used longest ago."""
        if slot < 0:
            slot = min(range(len(self)), key=lambda slot: (self.is_busy(slot), self._tasks[slot]))
        self._latest[slot], self._tasks[slot] = generation, next(self._numbers)
        return slot

    def is_busy(self, slot: int) -> bool:
        return (generation := self._latest[slot]) is not None and not generation.finished

    def tokens(self, slot: int) -> list[int]:
        generation = self._latest[slot]
        return generation.tokens[: generation.evaluated] if generation else []

    def erase(self, slot: int, stepper: Stepper) -> int:
        """Forgets the slot's text, and empties the idle rows that offer no more than that text."""
        tokens, pool = self.tokens(slot), stepper.pool
        running = {generation.row for generation in stepper.scheduler.running}
        for row in np.flatnonzero(pool.matches(tokens) >= np.asarray(pool.cache.prefix)).tolist():
            if tokens and row not in running:
                pool.truncate(row, 0)
        self._latest[slot] = None
        return len(tokens)

    def describe(self, stepper: Stepper) -> list[dict[str, Any]]:
        return [
            {
                "id": slot,
                "id_task": self._tasks[slot],
                "n_ctx": stepper.requests.context,
                "is_processing": self.is_busy(slot),
                "params": generation_settings(generation) if generation else {},
                "next_token": {
                    "has_next_token": self.is_busy(slot),
                    "n_decoded": len(generation.chunks) if generation else 0,
                    "n_remain": int(generation.remaining) if generation else -1,
                },
            }
            for slot, generation in enumerate(self._latest)
        ]

    def cell_map(self, stepper: Stepper) -> dict[str, Any]:
        """Each sequence's cells, in its own order, as runs of [first cell, count]."""
        cache = stepper.pool.cache
        table, prefixes = np.asarray(cache.cells), np.asarray(cache.prefix)
        running = {generation.row for generation in stepper.scheduler.running}
        sequences = []
        for row in np.flatnonzero(table[:, 0] >= 0).tolist():
            cells = table[row][table[row] >= 0]
            starts = np.flatnonzero(np.diff(cells, prepend=-2) != 1)
            runs = np.stack([cells[starts], np.diff(starts, append=len(cells))], axis=1)
            sequences.append(
                {
                    "id": row,
                    "running": row in running,
                    "tokens": len(cells),
                    "true_prefix": int(prefixes[row]),
                    "runs": runs.tolist(),
                }
            )
        return {
            "cells": len(cache.users),
            "used": len(cache.users) - stepper.pool.free,
            "waiting": len(stepper.scheduler.waiting),
            "sequences": sequences,
        }


def generation_settings(generation: Generation) -> dict[str, Any]:
    """The settings in force, under llama.cpp's names."""
    options = generation.options
    return {
        **options.sampler_settings(),
        "seed": options.seed,
        "n_predict": -1 if options.max_tokens is None else options.max_tokens,
        "n_keep": options.keep,
        "n_probs": options.top_logprobs,
        "context_shift": options.context_shift,
        "stop": list(options.stop),
    }
