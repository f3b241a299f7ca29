"""Who runs, in which row, and with which tokens. It knows of a pool, and nothing of a model."""

import contextlib
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from jaxllm.engine.pool import Pool
from jaxllm.engine.window import Window
from jaxllm.kv.snapshot import Snapshot
from jaxllm.steps import bucket
from jaxllm.text.prefix import common_prefix

WORTH_WAITING = 16  # tokens of a prefix that another sequence is about to evaluate


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # every token so far, those shifted out too
    window: Window
    evaluated: int = 0
    snapshot: Snapshot | None = None  # its cells, while it has no row
    row: int = -1
    cached: int = 0  # tokens that it did not have to evaluate

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.evaluated

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from a true prefix. The last gives the logits."""
        return min(len(self.tokens) - 1, self.window.room(0, 0))


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """First come, first served. Rows that nobody runs in keep their tokens, for reuse.

    When cells run short, idle rows are evicted, least recently used first; then the youngest
    sequences move to the host. The pool holds a whole context, so the oldest can always go on.
    """

    def __init__(self, pool: Pool, slots: int, batch_size: int) -> None:
        self.pool = pool
        self.slots = slots
        self.batch_size = batch_size
        self.max_outputs = bucket(max(64, slots))  # logits a step: one for each slot, and drafts
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self._admitted: list[S] = []
        self._idle = list(range(pool.cache.sequences))  # least recently used first

    def plan(self) -> dict[S, int]:
        """Readies the pool for a step, and says how many tokens each sequence evaluates in it."""
        while self.waiting and len(self.running) < self.slots and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
            self._admitted.append(self.running[-1])
        for sequence in self.running:
            while not self.room(sequence):
                sequence.window.make_room(self.pool, sequence.row)
        while True:
            plan = self._share_out()
            if self.free_cells(sum(plan.values())):
                return plan
            self._preempt(self.running[-1])

    def take_admitted(self) -> list[S]:
        """Those that have got a row since the last call, for the first time or again."""
        admitted, self._admitted = self._admitted, []
        return [sequence for sequence in admitted if sequence.row >= 0]

    def room(self, sequence: S) -> int:
        row = sequence.row
        return sequence.window.room(self.pool.length(row), self.pool.next_position(row))

    def release(self, sequence: S) -> None:
        if sequence.row < 0:
            with contextlib.suppress(ValueError):  # it was never queued
                self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._idle.append(sequence.row)
        sequence.row = -1

    def free_cells(self, count: int) -> bool:
        """Evicts idle rows until `count` cells are free, and says whether they are."""
        for row in self._idle:
            if self.pool.free >= count:
                break
            self.pool.truncate(row, 0)
        return self.pool.free >= count

    def _share_out(self) -> dict[S, int]:
        """Decodes go first, so that a long prompt delays them by one chunk at most."""
        plan, budget = {}, self.batch_size
        for sequence in sorted(self.running, key=lambda sequence: sequence.pending > 1):
            if count := min(sequence.pending, self.room(sequence), budget):
                plan[sequence] = count
                budget -= count
        return plan

    def _admit(self, sequence: S) -> bool:
        promised = sum(min(other.pending, self.room(other)) + 1 for other in self.running)
        row = min(self._idle, key=lambda row: self.pool.length(row) > 0)
        if sequence.snapshot is not None:
            needed = min(len(sequence.snapshot.tokens) + sequence.pending, sequence.window.context)
            if not self.free_cells(needed + promised):
                return False
            self.pool.truncate(row, 0)
            self.pool.restore(row, sequence.snapshot)
            sequence.snapshot = None
        else:
            head = sequence.tokens[: sequence.reusable]
            matches = self.pool.matches(head)
            source, shared = int(matches.argmax()), int(matches.max())
            if any(self._will_evaluate(other, head, shared) for other in self.running):
                return False
            if source in self._idle and self.pool.length(source) <= shared + 1:
                row = source  # it only continues that row
            self.pool.share(source, row, shared)
            self._idle.remove(row)
            needed = min(len(sequence.tokens), sequence.window.context) - shared
            fits = self.free_cells(needed + promised)
            self._idle.append(row)
            if not fits:
                return False
            sequence.evaluated = sequence.cached = shared
        self._idle.remove(row)
        sequence.row = row
        return True

    def _will_evaluate(self, other: S, head: list[int], shared: int) -> bool:
        """Whether `other` is on its way to a prefix of `head` that is worth waiting for."""
        if (
            not self.pool.is_true_prefix(other.row)
            or self.pool.length(other.row) != other.evaluated
        ):
            return False
        coming = min(common_prefix(other.tokens, head), other.window.room(0, 0))
        return coming > shared and (coming - shared >= WORTH_WAITING or coming == len(head))

    def _preempt(self, sequence: S) -> None:
        # Its cells are kept, not recomputed later: those of a shifted sequence could not be.
        sequence.snapshot = self.pool.snapshot(sequence.row)
        self.pool.truncate(sequence.row, 0)
        self.release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
