"""Who runs, in which row, and with which tokens. It knows nothing of a model or a device."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from jaxllm.engine.output import PREFILLED
from jaxllm.engine.scheduler.admission import Admission, room
from jaxllm.engine.scheduler.foresight import foresee
from jaxllm.engine.scheduler.lookahead import LONGEST_BURST, Lookahead, can_burst
from jaxllm.engine.scheduler.plan import Outcome, Plan, Result, Scheduled
from jaxllm.engine.scheduler.reuse import Reuse
from jaxllm.engine.sequence import Sequence
from jaxllm.errors import JaxllmError

Ending = tuple[str, JaxllmError | None]  # a finish reason, and the error if that is "error"
Late = dict[Sequence, int]  # those that sit a step out, with the steps that each expects to miss


class Scheduler:
    """First come, first served. Rows that nobody runs in keep their tokens, for reuse.

    When cells run short, idle rows are evicted, least recently used first; then the youngest
    sequences move to the host. The pool holds a whole context, so the oldest can always go on.
    """

    def __init__(
        self, reuse: Reuse, slots: int, batch_size: int, max_outputs: int, lookahead: Lookahead
    ) -> None:
        self.reuse, self.idle, self.table = reuse, reuse.idle, reuse.table
        self.admission = Admission(reuse, batch_size)
        self.slots = slots
        self.batch_size = batch_size
        self.max_outputs = max_outputs
        self.lookahead = lookahead
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def plan(self, late_masks: Callable[[list[Sequence]], Late] = lambda running: {}) -> Plan:
        """`late_masks` says which of the running sequences cannot draw a token yet."""
        admitted, unread = self._admit(), [x for x in self.running if x.unread]
        preempted = {x.row: x for x, _ in zip(unread, self._queue(), strict=False)}
        for sequence in preempted.values():
            self._preempt(sequence)
        for sequence in self.running:
            while not room(self.table, sequence):
                self._shift(sequence)
            self.reuse.before_step(sequence.row, sequence.marks, sequence.request)
            sequence.offered = len(sequence.output.chunks)
        late = dict.fromkeys(unread, LONGEST_BURST)
        late |= late_masks([x for x in self.running if x not in late])
        while not self.idle.free_cells(sum((counts := self._share_out(late)).values())):
            youngest = self.running[-1]
            preempted[youngest.row] = youngest
            self._preempt(youngest)
        drafts, rounds = self._look_ahead(counts, late)
        order = sorted(counts, key=can_burst, reverse=True)
        scheduled = [self._schedule(x, counts[x], drafts.get(x, 0), rounds) for x in order]
        edits, bursting = self.table.take_edits(), sum(map(can_burst, order))
        admitted = [x for x in admitted if x.row >= 0]
        loops = all(x.decodes and self.lookahead.prefers_bursts(x) for x in order)
        as_burst = rounds > 1 or (loops and not self.lookahead.drafts)
        begins = any(x.draws and not x.sequence.output.chunks for x in scheduled)
        limit = min(self.batch_size, self.max_outputs)
        coming = foresee(self.running, self.lookahead, limit) if begins else None
        return Plan(edits, admitted, preempted, scheduled, rounds, bursting, as_burst, coming)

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
        if sequence.request.interactive and self.running:  # Its client often asks again at once.
            self.lookahead.expect_arrival()
        sequence.output.end(reason, error)

    def _shift(self, sequence: Sequence) -> None:
        row, length = sequence.row, self.table.lengths[sequence.row]
        pos = sequence.request.policy.make_room(self.table.positions(row))
        sequence.marks.edge = sequence.marks.spaced = 0
        if self.table.recurrent:  # A state cannot forget, so what stays is evaluated afresh.
            kept = self.idle.rewind(row, int(pos.argmin()))
            sequence.evaluated -= length - int((pos < 0).sum()) - kept
            sequence.marks.recent.clear()
        else:
            self.table.move(row, pos)

    def _queue(self) -> Iterator[Sequence]:
        return (sequence for sequence in self.waiting if not sequence.unread)

    def _admit(self) -> list[Sequence]:
        """One is considered for each free slot, so a sequence that is passed over keeps its own."""
        queue = islice(self._queue(), self.slots - len(self.running))
        for sequence in (admitted := self.admission.admit(queue, self.running)):
            self.waiting.remove(sequence)
        self.running += admitted
        return admitted

    def _share_out(self, late: Late) -> dict[Sequence, int]:
        """Decodes go first, so that a long prompt delays them by one chunk at most."""
        counts, budget = {}, self.batch_size
        for sequence in sorted(self.running, key=lambda sequence: sequence.pending > 1):
            stop = self.reuse.until_stop(sequence.row, sequence.marks)
            ready = sequence.pending - (sequence in late)  # Others may be waiting for its prompt.
            if count := min(ready, room(self.table, sequence), stop, budget):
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
        self.reuse.refresh(sequence.row, sequence.marks)
        self.idle.rows.append(sequence.row)
        sequence.row = -1

    def _look_ahead(
        self, counts: dict[Sequence, int], late: Late
    ) -> tuple[dict[Sequence, int], int]:
        """The length of each draft, and the number of rounds."""
        decodes = (x for x in counts if x.decodes)
        decoding = {x: int(min(room(self.table, x), x.output.remaining)) for x in decodes}
        if decoding and (limits := self.lookahead.drafts):
            planned = sum(counts.values())
            spare = min(self.batch_size - planned, self.max_outputs - len(counts))
            self.idle.free_cells(planned + min(spare, len(decoding) * limits.longest))
            spare = min(spare, self.table.free - planned)
            if drafts := self.lookahead.draft_lengths(decoding, spare):
                return drafts, 1
        sitting_out = late.keys() - counts.keys()
        if decoding and len(decoding) == len(counts) == len({*self.running} - sitting_out):
            rounds = self.lookahead.burst_rounds(decoding, self.table.free)
            return {}, max(1, min([rounds, *late.values()]))
        return {}, 1

    def _schedule(self, sequence: Sequence, count: int, draft: int, rounds: int) -> Scheduled:
        row = sequence.row
        if draft and self.table.recurrent:
            self.reuse.keep_recent(row, sequence.marks)
        skipped, targets = sequence.due_targets(count)
        draws = count == sequence.pending and sequence.request.limit > 0
        past, tokens = self.table.entries(row), sequence.next_tokens(self.table.lengths[row], count)
        ahead = draft + (rounds - 1) * can_burst(sequence)
        entries, outputs = self.table.append(row, tokens + [0] * ahead), max(count - skipped, draws)
        return Scheduled(sequence, past, tokens, entries, outputs, targets, draws, draft)

    def _take(self, scheduled: Scheduled, outcome: Outcome) -> Ending | None:
        sequence, output = scheduled.sequence, scheduled.sequence.output
        if (pooling := sequence.request.pooling) and outcome.values is not None:
            output.pooled = pooling.added(output.pooled, sequence.evaluated, outcome.values)
        sequence.evaluated += len(scheduled.tokens)
        output.scores += outcome.scores
        if prefilled := not sequence.pending and not output.chunks:
            output.reach(PREFILLED)
        kept, reason = 0, None
        for kept, chunk in enumerate(outcome.chunks):  # noqa: B007
            if reason := sequence.append(chunk):
                break
        output.sampled_logprobs += outcome.sampled_logprobs[: kept + bool(outcome.chunks)]
        # Of the tokens evaluated ahead, those stay that were then drawn.
        sequence.evaluated += kept
        output.evaluated = max(output.evaluated, sequence.evaluated)
        end = scheduled.past.shape[1] + len(scheduled.tokens)
        self.table.settle(sequence.row, end, outcome.ahead)
        if kept < len(outcome.ahead):
            sequence.evaluated -= end + kept - self.idle.rewind(sequence.row, end + kept)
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
