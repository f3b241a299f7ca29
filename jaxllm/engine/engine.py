"""The engine's boundary: all that its clients call. Every method is safe from any thread."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from jaxllm.engine import occupancy, saving
from jaxllm.engine.background import Background
from jaxllm.engine.core import Core
from jaxllm.engine.inputs import InputProcessor
from jaxllm.engine.interrupts import deferred_interrupt
from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.engine.roster import Roster
from jaxllm.engine.texts import text_stream
from jaxllm.engine.weights import Update, Weights
from jaxllm.errors import JaxllmError
from jaxllm.files.prompt_cache import SavedState
from jaxllm.models.model import Model


class Engine:
    """Whoever waits for a request runs steps, for everyone. `ready` has a thread do that."""

    def __init__(
        self, inputs: InputProcessor, weights: Weights, allocate: Callable[[Model], Core]
    ) -> None:
        self.inputs = inputs
        self.weights = weights
        weights.engines[self] = None
        self._allocate = allocate
        self._core: Core | None = None
        self._roster = Roster(inputs)
        self._lock = threading.RLock()
        self._callers: list[None] = []  # one for each call that holds or wants the lock
        self._depth = 0
        self.background = Background()
        self._cancelled: deque[tuple[Output, JaxllmError | None, bool]] = deque()

    def submit(self, requests: Iterable[Request]) -> list[Output]:
        """Queues requests that `inputs` has made, and gives a handle for each."""
        texts = [(request, text_stream(self.inputs.tokenizer, request)) for request in requests]
        self.notice_edits()
        self.weights.release_old()
        self.wake()
        with self.paused() as core:
            return self._roster.add(core, texts)

    def step(self) -> None:
        """Runs one step, for everyone. If it raises, every request has failed."""
        with self.paused() as core:
            try:
                plan = core.scheduler.plan(core.runner.masks.late)
                result = core.runner.run(plan)
                endings = core.scheduler.commit(plan, result)
                self._roster.settle(core, plan, endings)
            except BaseException as cause:
                # The cache may have been given away, or the plan be half made, so start afresh.
                self._core = None
                self._roster.fail(f"a step failed: {cause!r}")
                raise

    def wake(self) -> None:
        """Ends a step early if all that it does is wait for a grammar's mask."""
        if core := self._core:
            core.runner.masks.wake()

    def cancel(
        self, outputs: Iterable[Output], error: JaxllmError | None = None, *, evict: bool = False
    ) -> None:
        """Ends those that have not finished. `evict` frees the cells that they have evaluated."""
        if unfinished := [(output, error, evict) for output in outputs if not output.finished]:
            with self.paused():
                self._cancelled += unfinished

    def update(self, update: Update) -> None:
        """Finishes every request, and then takes other weights and an empty cache."""
        engines = [*self.weights.engines]
        with contextlib.ExitStack() as locks:
            for engine in engines:
                locks.enter_context(engine._lock)
            model = self.weights.checked(update, may_adapt=not self.inputs.adapters)
            for engine in engines:
                engine._drain()
            with deferred_interrupt():
                for engine in engines:
                    engine._core = None
                digest: Any = self.weights.take(model)
                self.inputs.identity = replace(self.inputs.identity, weights=digest)

    def notice_edits(self) -> None:
        """An assignment to one of the dicts in `LLM.model` is an update like any other."""
        if self.weights.edited:
            self.update(self.weights.shown)

    def stats(self) -> occupancy.Stats:
        with self.paused() as core:
            return occupancy.stats(core.scheduler)

    def rows(self) -> list[occupancy.Row]:
        """Where the cells lie."""
        with self.paused() as core:
            return occupancy.rows(core.scheduler)

    def save(self, output: Output) -> SavedState | None:
        """Hands over, once, the latest state that the request's `save_` fields asked for."""
        return self._roster.saved.pop(output, None)

    def restore(self, request: Request, state: SavedState) -> Request:
        """The same request, starting from as many of the saved cells as match its prompt."""
        return saving.restore(self.inputs, request, state)

    def evict(self, tokens: list[int] | None = None) -> None:
        """Forgets every cached prefix, or those that offer no more than these tokens."""
        with self.paused() as core:
            occupancy.evict(core.scheduler, tokens)

    def advance(self, output: Output) -> None:
        """Runs one step, unless another thread has meanwhile moved this output on."""
        made = len(output.chunks)
        output.read = max(output.read, made)
        if self._callers:  # Python's locks are not fair: let a waiting thread have this one.
            time.sleep(0.001)
        with self.paused():
            if not output.finished and len(output.chunks) <= made:
                self.step()

    def wait(self, output: Output) -> Output:
        while not output.finished:
            self.advance(output)
        return output

    def ready(self, output: Output, chunks: float = math.inf) -> Future[None]:
        """Done when the output has so many chunks, or has finished. It never blocks."""
        output.read = max(output.read, chunks - 1)
        return self.background.ready(self.advance, output, chunks)

    def run(
        self, requests: list[Request], handles: dict[int, Output] | None = None
    ) -> Generator[Output, None, None]:
        """Yields each output when it has finished, in the order given. Closing cancels the rest.

        `handles` gets the outputs, by index, as soon as they exist.
        """
        with self.submitted(requests) as outputs:
            if handles is not None:
                handles.update(enumerate(outputs))
            yield from map(self.wait, outputs)

    @contextlib.contextmanager
    def submitted(self, requests: Iterable[Request]) -> Iterator[list[Output]]:
        """`submit` for a block, at whose end whatever is unfinished is cancelled."""
        outputs: list[Output] = []
        try:
            with deferred_interrupt():  # or Ctrl-C could leave them running with no handle
                outputs += self.submit(requests)
            yield outputs
        finally:
            self.cancel(outputs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[Core]:
        """The engine between two steps, for diagnostics. Its core is allocated on first use."""
        self._callers.append(None)
        try:
            with self._lock, deferred_interrupt():
                core = self._core = self._core or self._allocate(self.weights.model)
                self._depth += 1
                try:
                    yield core
                finally:
                    self._leave(core)
        finally:
            self._callers.pop()

    def _drain(self) -> None:
        """One with `context_shift` and no limit may never end, so it gets one context more."""
        limits = {x: x.request.limit for x in self._roster.unfinished}
        limits |= {x: len(x.chunks) + self.inputs.context for x in limits if limits[x] == math.inf}
        for output, limit in limits.items():
            while not output.finished and len(output.chunks) <= limit:
                self.advance(output)
            self.cancel([output], JaxllmError("an update of the weights ended this request"))

    def _leave(self, core: Core) -> None:
        try:  # The garbage collector can close a stream in mid-step, so cancelling waits till here.
            while self._depth == 1 and self._cancelled:
                self._roster.abandon(core, *self._cancelled.popleft())
        finally:
            self._depth -= 1
