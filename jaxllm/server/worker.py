"""The engine's thread, and the only door to it from the event loop.

The loop posts calls, which run between two steps. After each step the thread posts back what is
new. It never waits for a reader, so a slow one delays nobody.
"""

import asyncio
import contextlib
import logging
import math
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk
from jaxllm.server.metrics import Metrics
from jaxllm.server.refusal import Refusal
from jaxllm.server.slots import Slots

T = TypeVar("T")

log = logging.getLogger("jaxllm")


class Update(NamedTuple):
    choice: int  # which of the job's outputs
    chunks: list[Chunk]
    finished: bool
    slot: int


class Job:
    """The engine's requests for one reply. Unless it streams, only their ends are reported."""

    def __init__(self, count: int, stream: bool, slot: int) -> None:
        self.outputs: list[Output] = []  # filled before the first update
        self.stream = stream
        self.slot = slot  # the one asked for, or -1
        self.arrived = time.perf_counter()
        self.updates: asyncio.Queue[Update] = asyncio.Queue()
        self.unfinished = count


@dataclass
class _Progress:
    job: Job
    choice: int
    seen: int = 0
    slot: int = -1


class Worker:
    """`run` is the engine's thread. The other public methods are the event loop's."""

    def __init__(
        self, engine: Engine, loop: asyncio.AbstractEventLoop, metrics: Metrics, max_queue: int
    ) -> None:
        self.slots = Slots(engine)
        self.capacity = len(self.slots) + max_queue
        self._engine = engine
        self._loop = loop
        self._metrics = metrics
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._taken = 0  # the loop's count of requests being prepared and unfinished outputs
        self._active: dict[Output, _Progress] = {}
        self._deadline = math.inf

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place while a request is prepared, so that a full queue costs no such work."""
        self._take(1)
        try:
            yield
        finally:
            self._taken -= 1

    def submit(self, requests: list[Request], stream: bool = False, slot: int = -1) -> Job:
        self._take(len(requests))
        job = Job(len(requests), stream, slot)
        self._inbox.put(lambda: self._begin(job, requests))
        return job

    def cancel(self, job: Job) -> None:
        if job.unfinished:
            self._inbox.put(lambda: self._engine.cancel(job.outputs, evict=True))

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Runs a function on the engine's thread, between two steps."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(run)
        return await asyncio.wrap_future(future)

    def end_by(self, deadline: float) -> None:
        """From this `time.monotonic` on, whatever is unfinished fails. Any thread may call it."""
        self._deadline = deadline

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        while True:
            # Only the calls that are here already, so that a flood of them cannot hold up a step.
            for _ in range(max(self._inbox.qsize(), not self._active)):
                if (call := self._inbox.get()) is None:
                    return
                call()
            if time.monotonic() >= self._deadline:
                self._engine.cancel(self._active, Refusal("the server is stopping", status=503))
            elif self._active:
                self._step()
            self._publish()

    def _take(self, count: int) -> None:
        if self._taken + count > self.capacity:
            raise Refusal("the queue is full; try again soon", status=503)
        self._taken += count

    def _begin(self, job: Job, requests: list[Request]) -> None:
        # Even if it does not stream, the next request to arrive waits for the step to end.
        job.outputs += self._engine.submit(replace(x, interactive=True) for x in requests)
        self._active |= {x: _Progress(job, choice) for choice, x in enumerate(job.outputs)}

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception:  # The engine has failed its requests, and starts afresh for the next.
            log.exception("a step failed")
        self._metrics.steps.inc()

    def _publish(self) -> None:
        news = []
        for output, progress in list(self._active.items()):
            job, finished = progress.job, output.finished
            if progress.slot < 0 and output.evaluated:
                progress.slot = self.slots.assign(output, job.slot)
            chunks = output.chunks[progress.seen :]
            if chunks and not progress.seen:
                self._metrics.first_token.observe(time.perf_counter() - job.arrived)
            progress.seen += len(chunks)
            if finished:
                del self._active[output]
                self._metrics.count(output)
            if finished or (chunks and job.stream):
                news.append((job, Update(progress.choice, chunks, finished, progress.slot)))
        if news:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._deliver, news)

    def _deliver(self, news: list[tuple[Job, Update]]) -> None:
        for job, update in news:
            self._taken -= update.finished
            job.unfinished -= update.finished
            job.updates.put_nowait(update)
