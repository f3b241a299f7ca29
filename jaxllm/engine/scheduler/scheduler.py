"""Who runs, in which row, and with which tokens. It knows nothing of a model or a device."""

from collections import deque

from jaxllm.engine.output import ADMITTED, PREFILLED
from jaxllm.engine.scheduler.lookahead import Lookahead, can_burst
from jaxllm.engine.scheduler.plan import Outcome, Plan, Result, Scheduled
from jaxllm.engine.scheduler.table import Table
from jaxllm.engine.sequence import Sequence
from jaxllm.errors import JaxllmError
from jaxllm.text.prefix import common_prefix

WORTH_WAITING = 16  # tokens of a prefix that another sequence is about to evaluate

Ending = tuple[str, JaxllmError | None]  # a finish reason, and the error if that is "error"


class Scheduler:
    """First come, first served. Rows that nobody runs in keep their tokens, for reuse.

    When cells run short, idle rows are evicted, least recently used first; then the youngest
    sequences move to the host. The pool holds a whole context, so the oldest can always go on.
    """

    def __init__(
        self, table: Table, slots: int, batch_size: int, max_outputs: int, lookahead: Lookahead
    ) -> None:
        self.table = table
        self.slots = slots
        self.batch_size = batch_size
        self.max_outputs = max_outputs
        self.lookahead = lookahead
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.idle = list(range(table.rows))  # rows, least recently used first
        self.preemptions = 0

    def plan(self) -> Plan:
        old, preempted = len(self.running), {}
        while self.waiting and len(self.running) < self.slots and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        for sequence in self.running:
            while not self._room(sequence):
                pos = sequence.request.policy.make_room(self.table.positions(sequence.row))
                self.table.rewrite(sequence.row, sequence.row, pos)
        while not self.free_cells(sum((counts := self._share_out()).values())):
            youngest = self.running[-1]
            preempted[youngest.row] = youngest
            self._preempt(youngest)
        drafts, rounds = self._look_ahead(counts)
        order = sorted(counts, key=can_burst, reverse=True)
        scheduled = [self._schedule(x, counts[x], drafts.get(x, 0)) for x in order]
        edits, bursting = self.table.take_edits(), sum(map(can_burst, order))
        return Plan(edits, self.running[old:], preempted, scheduled, rounds, bursting)

    def commit(self, plan: Plan, result: Result) -> dict[Sequence, Ending]:
        """Returns those that have ended. They keep their rows until they are given to `finish`."""
        for row, sequence in plan.preempted.items():
            sequence.snapshot = result.snapshots[row]
        pairs = zip(plan.scheduled, result.outcomes, strict=True)
        return {each.sequence: end for each, outcome in pairs if (end := self._take(each, outcome))}

    def finish(self, sequence: Sequence, reason: str, error: JaxllmError | None) -> None:
        if sequence.row < 0:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)
        self.lookahead.speculations.pop(sequence, None)
        sequence.output.end(reason, error)

    def free_cells(self, count: int) -> bool:
        """Evicts idle rows until `count` cells are free, and says whether they are."""
        for row in self.idle:
            if self.table.free >= count:
                break
            self.table.truncate(row, 0)
        return self.table.free >= count

    def _room(self, sequence: Sequence) -> int:
        row = sequence.row
        return sequence.request.policy.room(self.table.lengths[row], self.table.next_position(row))

    def _admit(self, sequence: Sequence) -> bool:
        table, context = self.table, sequence.request.policy.context
        promised = sum(min(other.pending, self._room(other)) + 1 for other in self.running)
        row = min(self.idle, key=lambda row: table.lengths[row] > 0)
        if sequence.snapshot is not None:
            needed = min(len(sequence.snapshot.tokens) + sequence.pending, context)
            if not self.free_cells(needed + promised):
                return False
            table.swap_in(row, sequence.snapshot)
            sequence.snapshot = None
        else:
            head = sequence.tokens[: sequence.request.reusable]
            matches = table.matches(head)
            source, shared = int(matches.argmax()), int(matches.max())
            if any(self._will_evaluate(other, head, shared) for other in self.running):
                return False
            if source in self.idle and table.lengths[source] <= shared + 1:
                row = source  # it only continues that row
            table.share(source, row, shared)
            self.idle.remove(row)
            fits = self.free_cells(min(len(sequence.tokens), context) - shared + promised)
            self.idle.append(row)
            if not fits:
                return False
            sequence.evaluated = sequence.output.cached = shared
        self.idle.remove(row)
        sequence.row = row
        sequence.output.reach(ADMITTED)
        return True

    def _will_evaluate(self, other: Sequence, head: list[int], shared: int) -> bool:
        """Whether `other` is on its way to a prefix of `head` that is worth waiting for."""
        if self.table.prefixes[other.row] != other.evaluated:
            return False
        coming = min(common_prefix(other.tokens, head), other.request.policy.room(0, 0))
        return coming > shared and (coming - shared >= WORTH_WAITING or coming == len(head))

    def _share_out(self) -> dict[Sequence, int]:
        """Decodes go first, so that a long prompt delays them by one chunk at most."""
        counts, budget = {}, self.batch_size
        for sequence in sorted(self.running, key=lambda sequence: sequence.pending > 1):
            if count := min(sequence.pending, self._room(sequence), budget):
                counts[sequence] = count
                budget -= count
        return counts

    def _preempt(self, sequence: Sequence) -> None:
        # Its cells are kept, not recomputed later: those of a shifted sequence could not be.
        self.table.swap_out(sequence.row)
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.idle.append(sequence.row)
        sequence.row = -1

    def _look_ahead(self, counts: dict[Sequence, int]) -> tuple[dict[Sequence, int], int]:
        """The length of each draft, and the number of rounds."""
        decoding = {
            x: int(min(self._room(x), x.output.remaining)) for x in counts if x.output.chunks
        }
        if decoding and (limits := self.lookahead.drafts):
            planned = sum(counts.values())
            spare = min(self.batch_size - planned, self.max_outputs - len(counts))
            self.free_cells(planned + min(spare, len(decoding) * limits.longest))
            spare = min(spare, self.table.free - planned)
            if drafts := self.lookahead.draft_lengths(decoding, spare):
                return drafts, 1
        if decoding and len(decoding) == len(self.running):
            return {}, self.lookahead.burst_rounds(decoding, self.table.free)
        return {}, 1

    def _schedule(self, sequence: Sequence, count: int, draft: int) -> Scheduled:
        skipped, targets = sequence.due_targets(count)
        draws = count == sequence.pending and sequence.request.limit > 0
        tokens = sequence.tokens[sequence.evaluated : sequence.evaluated + count]
        past, outputs = self.table.tokens(sequence.row), max(count - skipped, draws)
        return Scheduled(sequence, past, tokens, outputs, targets, draws, draft)

    def _take(self, scheduled: Scheduled, outcome: Outcome) -> Ending | None:
        sequence, output = scheduled.sequence, scheduled.sequence.output
        sequence.evaluated += len(scheduled.tokens)
        output.scores += outcome.scores
        if prefilled := not sequence.pending and not output.chunks:
            output.reach(PREFILLED)
        kept, reason = 0, None
        for kept, chunk in enumerate(outcome.chunks):  # noqa: B007
            if reason := sequence.append(chunk):
                break
        # Of the tokens evaluated ahead, those stay that were then drawn.
        output.evaluated = sequence.evaluated = sequence.evaluated + kept
        self.table.append(sequence.row, scheduled.tokens + outcome.ahead)
        self.table.truncate(sequence.row, len(scheduled.past) + len(scheduled.tokens) + kept)
        if speculation := self.lookahead.speculations.get(sequence):
            drafted = len(outcome.ahead) if scheduled.draft else 0
            output.drafted = (output.drafted or 0) + drafted
            if drafted:
                speculation.record(drafted, kept)
                output.accepted += kept
            else:
                speculation.rest += kept
        if reason:
            return reason, None
        if outcome.error:
            return "error", outcome.error
        return ("length", None) if prefilled and not sequence.request.limit else None
