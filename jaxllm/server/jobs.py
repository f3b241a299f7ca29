"""What passes between the event loop and the engines' threads."""

import asyncio
import time
from typing import Any, NamedTuple

from jaxllm.engine.output import Output
from jaxllm.engine.results import Chunk


class Update(NamedTuple):
    choice: int  # which of the job's outputs
    chunks: list[Chunk]
    finished: bool
    slot: int


class Job:
    """The engine's requests for one reply. Unless it streams, only their ends are reported."""

    def __init__(self, count: int, stream: bool, slot: int) -> None:
        unsubmitted: Any = None
        self.outputs: list[Output] = [unsubmitted] * count  # filled before the first update
        self.stream = stream
        self.slot = slot  # the one asked for, or -1
        self.arrived = time.perf_counter()
        self.updates: asyncio.Queue[Update] = asyncio.Queue()
        self.unfinished = count
        self._early: list[Update] = []

    def deliver(self, update: Update) -> None:
        """One replica may have news before another has taken its share of the requests."""
        self.unfinished -= update.finished
        self._early.append(update)
        while self._early and all(self.outputs):
            self.updates.put_nowait(self._early.pop(0))
