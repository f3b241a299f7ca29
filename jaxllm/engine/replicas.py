"""Data parallelism: an engine for each copy of the model, and a list of requests dealt out."""

from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import jax

from jaxllm.engine import hosts
from jaxllm.engine.engine import Engine
from jaxllm.engine.generation import Generation
from jaxllm.engine.requests import Requests
from jaxllm.engine.stepper import Stepper

_NEIGHBOURS = 8  # requests that go to one replica in a row, since they often share a prefix


class Replicas(Engine):
    """The engine of this host's first replica, whose `run` puts all the others to work too.

    Any replica gives the same bits, so a single stream simply runs on the first.
    """

    def __init__(
        self, requests: Requests, make_steppers: Mapping[int, Callable[[], Stepper]], count: int
    ) -> None:
        """`make_steppers` has, by number, those of the `count` replicas that use this host."""
        first = min(make_steppers)
        super().__init__(requests, make_steppers[first])
        self._count = count
        self._engines = {
            number: self if number == first else Engine(requests, make)
            for number, make in make_steppers.items()
        }

    def submit(self, generations: Iterable[Generation]) -> None:
        generations = list(generations)
        if jax.process_count() > 1:
            hosts.agree(generations)
        super().submit(generations)

    def run(self, generations: list[Generation]) -> Generator[Generation, None, None]:
        if self._count == 1:
            yield from super().run(generations)
        elif jax.process_count() == 1:
            yield from self._run_own(generations)
        else:
            hosts.agree(generations)
            list(self._run_own(generations))
            hosts.share_results(generations)
            yield from generations

    def _run_own(self, generations: list[Generation]) -> Generator[Generation, None, None]:
        """Runs the shares of this host's replicas, each on a thread, and yields them in order."""
        run = max(1, min(len(generations) // self._count, _NEIGHBOURS))
        owners = {each: index // run % self._count for index, each in enumerate(generations)}
        futures: dict[Generation, Future] = {}
        with ExitStack() as stack:
            for number, engine in self._engines.items():
                share = [each for each in generations if owners[each] == number]
                if share:
                    thread = stack.enter_context(ThreadPoolExecutor(1))
                    stack.callback(engine.cancel, share)  # which lets the thread end
                    Engine.submit(engine, share)  # the hosts have agreed already
                    futures |= {each: thread.submit(_finish, engine, each) for each in share}
            yield from (futures[each].result() for each in generations if each in futures)


def _finish(engine: Engine, generation: Generation) -> Generation:
    while not generation.finished:
        engine.advance(generation)
    return generation
