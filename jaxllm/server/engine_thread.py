"""The thread that drives one copy of the model.

The event loop posts calls, which run between two steps. After each step the thread posts back what
is new. It never waits for a reader, so a slow one delays nobody and holds no slot for longer.
"""

import asyncio
import logging
import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TypeVar

from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.server.jobs import Job, Update
from jaxllm.server.metrics import Metrics
from jaxllm.server.refusal import Refusal
from jaxllm.server.slots import Slots

T = TypeVar("T")
News = list[tuple[Job, Update]]

log = logging.getLogger("jaxllm")


@dataclass
class _Progress:
    job: Job
    choice: int
    seen: int = 0
    slot: int = -1


class EngineThread:
    """`run` is the thread. The other public methods are for any other, and do not wait for it."""

    def __init__(
        self, engine: Engine, replica: int, metrics: Metrics, report: Callable[[News], None]
    ) -> None:
        self.engine = engine
        self.slots = Slots(engine, replica)
        self.deadline = math.inf  # from this `time.monotonic` on, whatever is unfinished fails
        self._metrics = metrics
        self._report = report
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._active: dict[Output, _Progress] = {}

    def submit(self, job: Job, requests: dict[int, Request]) -> None:
        """Takes these of the job's choices."""
        self._post(lambda: self._begin(job, requests))

    def cancel(self, job: Job) -> None:
        self._post(lambda: self.engine.cancel(self._outputs_of(job), evict=True))

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Runs a function between two steps."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self._post(run)
        return await asyncio.wrap_future(future)

    def stop(self) -> None:
        self._post(None)

    def run(self) -> None:
        while True:
            # Only the calls that are here already, so that a flood of them cannot hold up a step.
            for _ in range(max(self._inbox.qsize(), not self._active)):
                if (call := self._inbox.get()) is None:
                    return
                call()
            if time.monotonic() >= self.deadline:
                self.engine.cancel(self._active, Refusal("the server is stopping", status=503))
            elif self._active:
                self._step()
            self._publish()

    def _post(self, call: Callable[[], object] | None) -> None:
        self._inbox.put(call)
        self.engine.wake()

    def _outputs_of(self, job: Job) -> list[Output]:
        return [output for output in job.outputs if output in self._active]

    def _begin(self, job: Job, requests: dict[int, Request]) -> None:
        # Even if it does not stream, the next request to arrive waits for the step to end.
        outputs = self.engine.submit(replace(x, interactive=True) for x in requests.values())
        for choice, output in zip(requests, outputs, strict=True):
            job.outputs[choice], self._active[output] = output, _Progress(job, choice)

    def _step(self) -> None:
        try:
            self.engine.step()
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
            self._report(news)
