"""Continuous batching: the one path from a request to its tokens, safe from any thread."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator

from jaxllm.engine.generation import Generation
from jaxllm.engine.interrupts import deferred_interrupt
from jaxllm.engine.requests import Requests
from jaxllm.engine.stepper import Stepper
from jaxllm.errors import JaxllmError


class Engine:
    """There is no thread of its own: whoever waits for a request runs steps, for everyone."""

    def __init__(self, requests: Requests, make_stepper: Callable[[], Stepper]) -> None:
        self.requests = requests
        self._make_stepper = make_stepper
        self._stepper: Stepper | None = None
        self._lock = threading.RLock()
        self._callers: list[None] = []  # one for each call that holds or wants the lock
        self._depth = 0
        self._cancelled: deque[Generation] = deque()

    @contextlib.contextmanager
    def locked(self) -> Iterator[Stepper]:
        """The engine between two steps. Its cache is allocated on first use."""
        with self._counted(), self._lock, deferred_interrupt():
            self._stepper = self._stepper or self._make_stepper()
            stepper = self._stepper
            self._depth += 1
            try:
                yield stepper
            finally:
                # The garbage collector can close a stream in mid-step, so cancelling waits.
                while self._depth == 1 and self._cancelled:
                    if not (generation := self._cancelled.popleft()).finished:
                        stepper.finish(generation, "cancelled")
                self._depth -= 1

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        self._callers.append(None)
        try:
            yield
        finally:
            self._callers.pop()

    def submit(self, generations: Iterable[Generation]) -> None:
        with self.locked() as stepper:
            stepper.scheduler.waiting.extend(generations)

    def cancel(self, generations: Iterable[Generation]) -> None:
        """Ends those that were submitted and have not finished."""
        if unfinished := [generation for generation in generations if not generation.finished]:
            with self.locked():
                self._cancelled += unfinished

    def advance(self, generation: Generation) -> None:
        """Runs one step, unless another thread has meanwhile moved this generation on."""
        made = len(generation.chunks)
        if self._callers:  # Python's locks are not fair: let a waiting thread have this one.
            time.sleep(0.001)
        with self.locked():
            if not generation.finished and len(generation.chunks) <= made:
                self.step()

    def step(self) -> None:
        """Runs one step, for everyone. If it raises, every request has failed."""
        with self.locked() as stepper:
            scheduler = stepper.scheduler
            try:
                stepper.step()
            except BaseException as cause:
                # The cache may have been given away in mid-step, so start again with a new one.
                self._stepper = None
                for other in [*scheduler.running, *scheduler.waiting]:
                    stepper.finish(other, "error", JaxllmError(f"a step failed: {cause!r}"))
                raise

    def run(self, generations: list[Generation]) -> Generator[Generation, None, None]:
        """Yields each one when it has finished, in the order given. Closing cancels the rest."""
        try:
            self.submit(generations)
            for generation in generations:
                while not generation.finished:
                    self.advance(generation)
                yield generation
        finally:
            self.cancel(generations)
