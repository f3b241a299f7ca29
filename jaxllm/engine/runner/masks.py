"""The tokens that each sequence's grammar allows, worked out beside the step, on other threads.

A step waits a little for a mask. A sequence whose mask is later than that sits the step out, which
changes none of its bits. The hosts of one job must decide alike, so there a step waits for all.
"""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from concurrent import futures
from dataclasses import dataclass, field
from itertools import repeat, takewhile
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxllm.engine.runner.samplers import PendingDraw
from jaxllm.engine.sequence import Sequence
from jaxllm.errors import JaxllmError
from jaxllm.text.grammar import Grammar, GrammarCompiler
from jaxllm.text.matcher import Matcher

CHEAP = 0.002  # seconds that a step always waits for a mask, unless the last one took longer
LONGEST_SLEEP = 0.05  # seconds, while there is nothing to run, and so Ctrl-C is held back


def _give_way() -> None:
    if sys.platform == "linux":  # Elsewhere this would lower the whole process's priority.
        with contextlib.suppress(OSError):
            os.nice(10)


# A thread starts only when all are busy, so no mask waits in line behind a slow one.
_THREADS = futures.ThreadPoolExecutor(4096, "mask")
_BACKGROUND = futures.ThreadPoolExecutor(4096, "slow-mask", _give_way)


@dataclass(eq=False)
class _Follower:
    """One sequence's matcher. While there is a job under way, only that job touches it."""

    seen: int  # tokens that the latest job's mask comes after
    matcher: Matcher | None = None
    job: futures.Future[np.ndarray] = field(init=False)
    seconds: float = 0.0  # of CPU time that the last mask took

    def catch_up(self, grammars: GrammarCompiler, grammar: Grammar, new: list[int]) -> np.ndarray:
        start = time.thread_time()
        self.matcher = self.matcher or grammars.matcher(grammar)
        for token in new:
            self.matcher.accept(token)
        mask = self.matcher.mask()
        self.seconds = time.thread_time() - start
        return mask


class Masks:
    """Like a sampler, a matcher follows from a sequence's tokens, and so need never be saved."""

    def __init__(self, grammars: GrammarCompiler) -> None:
        self._grammars = grammars
        self._followers = WeakKeyDictionary[Sequence, _Follower]()
        self._steps = deque[float](maxlen=8)  # their seconds; the least is one of decoding
        self._news = threading.Event()
        self._several_hosts = jax.process_count() > 1

    def note_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def wake(self) -> None:
        """Ends the sleep of a step that has nothing to run. Any thread may call it."""
        self._news.set()

    def late(self, running: list[Sequence]) -> dict[Sequence, int]:
        """Starts the masks that are due. Returns who must sit out, and for about how many steps."""
        constrained = [x for x in running if x.request.grammar and x.request.limit]
        if not constrained:
            return {}
        started = [follower for x in constrained if (follower := self._start(x))]
        awaited = [x.job for x in started if not self._is_slow(x)]
        futures.wait(awaited, self._patience(len(awaited)))
        followers = {x: self._followers[x] for x in constrained}
        if len(followers) == len(running) and not any(x.job.done() for x in followers.values()):
            self._news.wait(LONGEST_SLEEP)
            self._news.clear()
        step = min(self._steps, default=1.0)
        return {x: int(own.seconds / step) for x, own in followers.items() if not own.job.done()}

    def draws(self, sequence: Sequence, output: int, draft: list[int]) -> list[PendingDraw]:
        """One for the next token, and one after each token of the draft that could be drawn."""
        draft = list(takewhile(lambda x: x not in sequence.request.end_tokens, draft))
        masks = self._masks(sequence, draft) if sequence.request.grammar else repeat(None)
        pairs = enumerate(zip([-1, *draft], masks, strict=False), output)
        return [PendingDraw(sequence, index, after, mask) for index, (after, mask) in pairs]

    def _start(self, sequence: Sequence) -> _Follower | None:
        """Returns None if the mask that is due has been started before."""
        follower, grammar = self._followers.get(sequence), sequence.request.grammar
        if follower and follower.seen == len(sequence.tokens):
            return None
        assert grammar
        follower = self._followers[sequence] = follower or _Follower(sequence.request.grammar_start)
        new, follower.seen = sequence.tokens[follower.seen :], len(sequence.tokens)
        threads = _BACKGROUND if self._is_slow(follower) else _THREADS
        follower.job = threads.submit(follower.catch_up, self._grammars, grammar, new)
        follower.job.add_done_callback(lambda _: self.wake())
        return follower

    def _masks(self, sequence: Sequence, draft: list[int]) -> list[np.ndarray]:
        """The draft is cut where its masks come late, or where it leaves the grammar."""
        follower = self._followers.pop(sequence)  # An error's traceback would keep it alive.
        masks = [follower.job.result()]
        self._followers[sequence] = follower
        if draft and follower.matcher and not self._is_slow(follower):
            rest = deque(draft)
            job = _THREADS.submit(_follow_draft, follower.matcher.fork(), rest, masks)
            futures.wait([job], self._patience(len(draft)))
            rest.clear()
        return masks.copy()

    def _patience(self, masks: int) -> float | None:
        """The seconds that a step waits for so many."""
        return None if self._several_hosts else max(CHEAP * masks, min(self._steps, default=0) / 2)

    def _is_slow(self, follower: _Follower) -> bool:
        patience = self._patience(1)
        return patience is not None and follower.seconds > patience


def _follow_draft(matcher: Matcher, draft: deque[int], masks: list[np.ndarray]) -> None:
    """Adds a mask for each token, until none is left or someone empties `draft`."""
    # If the model does draw a token at which the grammar fails, the next step reports that.
    with contextlib.suppress(JaxllmError, IndexError):
        while True:
            matcher.accept(draft.popleft())
            masks.append(matcher.mask())
