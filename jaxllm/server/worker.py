"""The only door from the event loop to the engines: one queue, and a thread for each replica."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from jaxllm.engine.engine import Engine
from jaxllm.engine.occupancy import Stats
from jaxllm.engine.parallel.replicas import local_engines
from jaxllm.engine.parallel.routing import Router
from jaxllm.engine.request import Request
from jaxllm.server.engine_thread import EngineThread, News
from jaxllm.server.jobs import Job as Job
from jaxllm.server.jobs import Update as Update
from jaxllm.server.metrics import Metrics
from jaxllm.server.refusal import Refusal


class Worker:
    """`run` drives the engines. The other public methods are the event loop's."""

    def __init__(
        self, engine: Engine, loop: asyncio.AbstractEventLoop, metrics: Metrics, max_queue: int
    ) -> None:
        self.threads = [
            EngineThread(each, replica, metrics, partial(self._report, replica))
            for replica, each in enumerate(local_engines(engine))
        ]
        self.slots = [thread for thread in self.threads for _ in thread.slots.ids]  # their owners
        self.capacity = len(self.slots) + max_queue
        self._router = Router(len(self.threads), len(self.threads[0].slots.ids))
        self._loop = loop
        self._preparing = 0
        self._busy = [0] * len(self.threads)  # the loop's count of unfinished outputs

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place while a request is prepared, so that a full queue costs no such work."""
        self._require_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def submit(self, requests: list[Request], stream: bool = False, slot: int = -1) -> Job:
        self._require_room(len(requests))
        job, shares = Job(len(requests), stream, slot), defaultdict[int, dict[int, Request]](dict)
        for choice, request in enumerate(requests):
            if slot < 0:
                replica = self._router.choose(request, self._busy)
            else:
                self._router.note(request, replica := self.threads.index(self.slots[slot]))
            shares[replica][choice] = request
            self._busy[replica] += 1
        for replica, share in shares.items():
            self.threads[replica].submit(job, share)
        return job

    def cancel(self, job: Job) -> None:
        for thread in self.threads if job.unfinished else ():
            thread.cancel(job)

    async def stats(self) -> Stats:
        """Summed over the replicas."""
        each = await asyncio.gather(*(x.call(x.engine.stats) for x in self.threads))
        return Stats(*map(sum, zip(*each, strict=True)))

    async def describe_slots(self) -> list[dict[str, Any]]:
        each = await asyncio.gather(*(x.call(x.slots.describe) for x in self.threads))
        return [slot for slots in each for slot in slots]

    async def cell_map(self) -> dict[str, Any]:
        """The replicas' pools, one after another."""
        first, *rest = await asyncio.gather(*(x.call(x.slots.cell_map) for x in self.threads))
        return {name: sum((x[name] for x in rest), own) for name, own in first.items()}

    def end_by(self, deadline: float) -> None:
        """From this `time.monotonic` on, whatever is unfinished fails. Any thread may call it."""
        for thread in self.threads:
            thread.deadline = deadline

    def stop(self) -> None:
        for thread in self.threads:
            thread.stop()

    def run(self) -> None:
        """The caller's thread drives the first replica. If any one fails, all stop."""

        def drive(thread: EngineThread) -> None:
            try:
                thread.run()
            finally:
                self.stop()

        with ThreadPoolExecutor(len(self.threads), "replica") as pool:
            others = pool.map(drive, self.threads[1:])
            drive(self.threads[0])
            list(others)

    def _require_room(self, count: int) -> None:
        if self._preparing + sum(self._busy) + count > self.capacity:
            raise Refusal("the queue is full; try again soon", status=503)

    def _report(self, replica: int, news: News) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._deliver, replica, news)

    def _deliver(self, replica: int, news: News) -> None:
        for job, update in news:
            self._busy[replica] -= update.finished
            job.deliver(update)
