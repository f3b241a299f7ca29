"""Data parallelism: an engine for each copy of the model, and a list of requests dealt out."""

from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import jax

from jaxllm.engine.core import Core
from jaxllm.engine.engine import Engine
from jaxllm.engine.inputs import InputProcessor
from jaxllm.engine.interrupts import deferred_interrupt
from jaxllm.engine.output import Output
from jaxllm.engine.parallel import hosts
from jaxllm.engine.request import Request
from jaxllm.engine.weights import Weights
from jaxllm.models.model import Model

_NEIGHBOURS = 8  # requests that go to one replica in a row, since they often share a prefix


class Replicas(Engine):
    """The engine of this host's first replica, whose `run` puts all the others to work too.

    Any replica gives the same bits, so a single stream simply runs on the first.
    """

    def __init__(
        self,
        inputs: InputProcessor,
        weights: Weights,
        allocators: Mapping[int, Callable[[Model], Core]],
        count: int,
    ) -> None:
        """`allocators` has, by number, those of the `count` replicas that use this host."""
        first = min(allocators)
        super().__init__(inputs, weights, allocators[first])
        self._count = count
        self.engines = {
            n: self if n == first else Engine(inputs, weights, x) for n, x in allocators.items()
        }

    def submit(self, requests: Iterable[Request]) -> list[Output]:
        if jax.process_count() > 1:
            requests = hosts.agree(list(requests), self.inputs.identity.fingerprint)
        return super().submit(requests)

    def run(
        self, requests: list[Request], handles: dict[int, Output] | None = None
    ) -> Generator[Output, None, None]:
        if self._count == 1:
            yield from super().run(requests, handles)
            return
        with ExitStack() as stack:
            start = partial(self._start, stack, {} if handles is None else handles)
            if jax.process_count() == 1:
                yield from (future.result() for future in start(requests).values())
            else:
                requests = hosts.agree(requests, self.inputs.identity.fingerprint)
                own = {index: x.result() for index, x in start(requests).items()}
                yield from hosts.share_outputs(requests, own)

    def _start(
        self, stack: ExitStack, handles: dict[int, Output], requests: list[Request]
    ) -> dict[int, Future[Output]]:
        """Runs the shares of this host's replicas, each on a thread, until `stack` is closed."""
        run = max(1, min(len(requests) // self._count, _NEIGHBOURS))
        futures = {}
        for number, engine in self.engines.items():
            if share := [x for x in range(len(requests)) if x // run % self._count == number]:
                thread = stack.enter_context(ThreadPoolExecutor(1))
                with deferred_interrupt():  # as in `submitted`; the hosts have agreed already
                    outputs = Engine.submit(engine, [requests[x] for x in share])
                    stack.callback(engine.cancel, outputs)  # which lets the thread end
                for index, output in zip(share, outputs, strict=True):
                    handles[index], futures[index] = output, thread.submit(engine.wait, output)
        return dict(sorted(futures.items()))


def local_engines(engine: Engine) -> list[Engine]:
    """One for each copy of the model on this host."""
    return [*engine.engines.values()] if isinstance(engine, Replicas) else [engine]
