"""Requests for `await`. Nothing here waits for a step, or for the engine's lock, on the loop."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

import jax

from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.engine.parallel.replicas import local_engines
from jaxllm.engine.parallel.routing import Router
from jaxllm.engine.request import Request
from jaxllm.errors import InputError


class Dispatcher:
    """Runs the requests of any number of tasks, on all copies of the model."""

    def __init__(self, engine: Engine) -> None:
        self._engines = local_engines(engine)
        self._busy = [0] * len(self._engines)

    async def run(self, prepare: Callable[[], list[Request]]) -> list[Output]:
        """The finished outputs, in order. Cancelling the task cancels the requests."""
        require_one_host()
        requests, router = await asyncio.to_thread(lambda: (prepare(), self._router))
        shares = defaultdict[int, list[Request]](list)
        chosen = []
        try:
            for request in requests:
                chosen.append(replica := router.choose(request, self._busy))
                shares[replica].append(request)
                self._busy[replica] += 1
            done = await asyncio.gather(*(_run(self._engines[n], x) for n, x in shares.items()))
        finally:
            for replica in chosen:
                self._busy[replica] -= 1
        outputs = dict(zip(shares, map(iter, done), strict=True))
        return [next(outputs[replica]) for replica in chosen]

    @cached_property
    def _router(self) -> Router:
        return Router(len(self._engines), self._engines[0].stats().slots)


def require_one_host() -> None:
    if jax.process_count() > 1:
        raise InputError("several hosts must keep in step, which tasks do not: use plain calls")


async def _run(engine: Engine, requests: list[Request]) -> list[Output]:
    thread, outputs = engine.background.thread, list[Output]()
    try:
        await asyncio.wrap_future(thread.submit(lambda: outputs.extend(engine.submit(requests))))
        for output in outputs:
            if not output.finished:
                await asyncio.wrap_future(engine.ready(output))
        return outputs
    finally:
        thread.submit(engine.cancel, outputs)  # after they have been submitted, if they were
