"""Guessing tokens ahead. A guess is kept only if the model draws it, so only speed changes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from jaxllm.engine.runner.programs import Call
from jaxllm.engine.runner.samplers import Samplers
from jaxllm.engine.scheduler.plan import Scheduled
from jaxllm.engine.sequence import Sequence
from jaxllm.kv.paged import PagedCache


class Drafter(ABC):
    reads_hidden = False  # whether the model's steps must fill `cache.hidden` for it

    @abstractmethod
    def guess(
        self, scheduled: list[Scheduled], samplers: Samplers, cache: PagedCache
    ) -> dict[Sequence, list[int]]:
        """What may follow each sequence's tokens, in at most the length that the plan allows."""

    def calls(self, sizes: list[int], samplers: Samplers, cache: PagedCache) -> Iterable[Call]:
        """One of each shape that guessing for so many sequences may run."""
        return ()
