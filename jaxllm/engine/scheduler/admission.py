"""Which waiting sequences begin, in which rows, and on which prefixes."""

from collections.abc import Iterable

from jaxllm.engine.output import ADMITTED
from jaxllm.engine.scheduler.reuse import NEAR, Match, Reuse
from jaxllm.engine.scheduler.table import Table
from jaxllm.engine.sequence import Sequence
from jaxllm.text.prefix import common_prefix


def room(table: Table, sequence: Sequence) -> int:
    """How many more tokens its row can take before it must shift."""
    row = sequence.row
    return sequence.request.policy.room(table.lengths[row], table.next_position(row))


class Admission:
    def __init__(self, reuse: Reuse, batch_size: int) -> None:
        self.reuse, self.idle, self.table = reuse, reuse.idle, reuse.table
        self.batch_size = batch_size

    def admit(self, queue: Iterable[Sequence], running: list[Sequence]) -> list[Sequence]:
        """Gives rows to the first of the queue, for as long as they fit, and returns those.

        One that waits for a prefix is passed over, and those behind it may fill the step.
        """
        active, passed = [*running], False
        for sequence in queue:
            if passed and sum(other.pending for other in active) >= self.batch_size:
                break
            match = self.reuse.best(sequence.request) if sequence.snapshot is None else None
            if match and self._awaits_prefix(sequence, match.usable, active):
                passed = True
            elif self._place(sequence, match, active):
                active.append(sequence)
            else:
                break
        return active[len(running) :]

    def _place(self, sequence: Sequence, match: Match | None, active: list[Sequence]) -> bool:
        promised = sum(min(other.pending, room(self.table, other)) + 1 for other in active)
        if match:
            row = self._share_prefix(sequence, match, promised)
        else:
            row = self._swap_in(sequence, promised)
        if row is None:
            return False
        self.idle.rows.remove(row)
        sequence.row, self.table.variants[row] = row, sequence.request.variant
        sequence.output.reach(ADMITTED)
        return True

    def _swap_in(self, sequence: Sequence, promised: int) -> int | None:
        request, snapshot, window = sequence.request, sequence.snapshot, self.reuse.window
        assert snapshot is not None
        length = len(snapshot.tokens)
        held = snapshot.held & window.kept(request, length) if window else snapshot.held
        more = min(sequence.pending, request.policy.context - length) + promised
        if not self.idle.free_cells(length + more, int(held.sum()) + min(more, self.batch_size)):
            return None
        self.table.swap_in(row := self.idle.next(), snapshot, held)
        sequence.snapshot, sequence.marks = None, self.reuse.marks(request, length, 0)
        return row

    def _share_prefix(self, sequence: Sequence, match: Match, promised: int) -> int | None:
        request, table, idle = sequence.request, self.table, self.idle
        source, shared, matched = match
        if shared and table.recurrent and source in idle.rows:
            idle.touch(source)  # It stays as a snapshot, for an undo or a retry.
        continues = source in idle.rows and table.lengths[source] <= shared + 1
        row = source if continues and not table.recurrent else idle.next()
        table.share(source, row, shared)
        more = min(len(sequence.tokens), request.policy.context) - shared + promised
        idle.rows.remove(row)
        fits = idle.free_cells(more, min(more, self.batch_size))
        idle.rows.append(row)
        if not fits:
            return None
        sequence.evaluated = sequence.output.cached = shared
        sequence.marks = self.reuse.marks(request, shared, matched)
        return row

    def _awaits_prefix(self, sequence: Sequence, shared: int, active: list[Sequence]) -> bool:
        request = sequence.request
        head = sequence.tokens[: request.reusable]
        alike = (other for other in active if other.request.variant == request.variant)
        return any(self._will_evaluate(other, head, shared) for other in alike)

    def _will_evaluate(self, other: Sequence, head: list[int], shared: int) -> bool:
        """Whether `other` is on its way to a prefix worth waiting for. If so, it stops there."""
        if self.table.prefixes[other.row] != other.evaluated:
            return False
        coming = min(common_prefix(other.tokens, head), other.request.policy.room(0, 0))
        worth = coming - shared >= NEAR or coming == len(head)
        if waits := worth and coming > max(shared, other.evaluated):
            other.marks.stops.add(coming)
        return waits
