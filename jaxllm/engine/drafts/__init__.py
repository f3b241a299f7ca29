"""Guessing tokens ahead. A guess is kept only if the model draws it, so only speed changes."""

from typing import Protocol

from jaxllm.engine.runner.samplers import Samplers
from jaxllm.engine.scheduler.plan import Scheduled
from jaxllm.engine.sequence import Sequence


class Drafter(Protocol):
    def guess(self, scheduled: list[Scheduled], samplers: Samplers) -> dict[Sequence, list[int]]:
        """What may follow each sequence's tokens, in at most the length that the plan allows."""
