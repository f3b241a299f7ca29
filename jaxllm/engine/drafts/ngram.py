"""Guesses that a text goes on as it did when its last few tokens were last seen."""

from weakref import WeakKeyDictionary

from jaxllm.engine.drafts import Drafter
from jaxllm.engine.runner.samplers import Samplers
from jaxllm.engine.scheduler.plan import Scheduled
from jaxllm.engine.sequence import Sequence
from jaxllm.kv.paged import PagedCache

_SIZES = (6, 3, 2)


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        # Where each n-gram was last followed by a token, and how many tokens are indexed.
        self._indexes = WeakKeyDictionary[Sequence, tuple[dict[tuple[int, ...], int], int]]()

    def guess(
        self, scheduled: list[Scheduled], samplers: Samplers, cache: PagedCache
    ) -> dict[Sequence, list[int]]:
        return {x.sequence: self._continue(x.sequence, x.draft) for x in scheduled if x.draft}

    def _continue(self, sequence: Sequence, length: int) -> list[int]:
        tokens, context = sequence.tokens, sequence.request.policy.context
        followers, indexed = self._indexes.get(sequence, ({}, 0))
        if len(followers) > 4 * len(_SIZES) * context:
            followers, indexed = {}, 0  # an endless text forgets its distant past
        for end in range(max(indexed, len(tokens) - context), len(tokens)):
            followers |= {tuple(tokens[end - size : end]): end for size in _SIZES if end >= size}
        self._indexes[sequence] = followers, len(tokens)
        for size in _SIZES:
            if (start := followers.get(tuple(tokens[-size:]))) is not None:
                return (tokens[start : start + length] * length)[:length]
        return []
