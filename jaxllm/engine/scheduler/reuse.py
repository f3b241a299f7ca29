"""What a later request can go on from, and what is kept so that it can.

Attention over a whole row can go on from any prefix. A recurrent layer needs its state as of that
very token, and a sliding-window layer the cells before it, which may have been given back.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxllm.engine.request import Request
from jaxllm.engine.scheduler.idle import IdleRows
from jaxllm.engine.scheduler.shifts import ContextShift
from jaxllm.engine.scheduler.window import SLACK, Columns, Window

NEAR = 16  # tokens that are cheaper to evaluate again than to stop or wait for
_TAIL = 32  # tokens at a prompt's end that a chat template may write differently next time


class Match(NamedTuple):
    row: int  # the one with the longest usable prefix
    usable: int  # that prefix's length
    longest: int  # of the prefixes that any row has, usable or not


@dataclass
class Marks:
    """Where one sequence is to leave snapshots, and where it has."""

    start: int = 0  # the length of the prefix that it reused
    stops: set[int] = field(default_factory=set)
    recent: list[int] = field(default_factory=list)  # its latest two, while it decodes
    spaced: int = 0
    edge: int = 0  # window cells before this column have been given back


class Reuse:
    def __init__(self, idle: IdleRows, window: Window | None = None) -> None:
        self.idle, self.table, self.window = idle, idle.table, window
        # A full context takes at most half of the rows.
        self._spacing = max(512, 2 * self.table.context // self.table.rows)

    def best(self, request: Request) -> Match:
        matches = self.table.matches(list(request.tokens[: request.reusable]), request.variant)
        usable = matches * (matches == self.table.lengths) if self.table.recurrent else +matches
        while self.window and (count := usable[row := int(usable.argmax())]):
            if (found := self.window.usable(self.table.held(row)[:count], request)) == count:
                break
            usable[row] = 0 if self.table.recurrent else found
        return Match(int(usable.argmax()), int(usable.max()), int(matches.max()))

    def marks(self, request: Request, start: int, matched: int) -> Marks:
        """Of a request that begins at `start`, and whose first `matched` tokens were seen before.

        The stops are the end of its first turn, the ends of its last two, the point where it parts
        from other texts, and the end of its prompt.
        """
        if not (self.table.recurrent or self.window):
            return Marks()
        end = request.reusable
        turns = (np.flatnonzero(np.isin(request.tokens[:end], [*request.end_tokens])) + 1).tolist()
        stops = {*turns[:1], *turns[-2:], matched if matched > start + NEAR else 0}
        if max(turns, default=0) < end - SLACK or not turns:
            stops.add(end - _TAIL)
        if isinstance(request.policy, ContextShift):
            stops.add(request.policy.keep)
        least = start + NEAR if self.table.recurrent else NEAR
        return Marks(start, {stop for stop in stops if stop > least} | {end} - {0}, spaced=start)

    def until_stop(self, row: int, marks: Marks) -> int:
        """How many tokens a step may take, for a recurrent state not to run past a stop."""
        length = self.table.lengths[row]
        ahead = (stop - length for stop in marks.stops if stop > length and self.table.recurrent)
        return min(ahead, default=self.table.context)

    def before_step(self, row: int, marks: Marks, request: Request) -> None:
        """Keeps what the next step would put out of reach, and gives back what nobody needs."""
        length = self.table.lengths[row]
        if self.window and (edge := self.window.edge(length)) > marks.edge:
            marks.edge = edge
            self._give_back(row, marks, self.window, self.window.kept(request, length))
        if not (self.table.recurrent and length):
            return
        if length in marks.stops or length >= marks.spaced + self._spacing:
            self._keep(row, marks, length)
            marks.spaced = length
        # A stop string is found late, and the next turn parts from the row where it began.
        elif request.options.stops_late and length >= max([marks.spaced, *marks.recent]) + NEAR:
            self.keep_recent(row, marks)

    def refresh(self, row: int, marks: Marks) -> None:
        """A snapshot that has served is likelier to serve again than those that come after it."""
        if marks.start and (source := self.idle.snapshots(row).get(marks.start)) is not None:
            self.idle.touch(source)

    def keep_recent(self, row: int, marks: Marks) -> None:
        """A snapshot to return to if the next step runs too far."""
        length = self.table.lengths[row]
        if length not in (marks.spaced, *marks.recent):
            if len(marks.recent) == 2:
                self.idle.drop(row, marks.recent.pop(0))
            marks.recent.append(length)
        self.idle.keep(row, length)

    def _keep(self, row: int, marks: Marks, length: int) -> None:
        self.refresh(row, marks)
        self.idle.keep(row, length)

    def _give_back(self, row: int, marks: Marks, window: Window, kept: Columns) -> None:
        """A stop gets its snapshot just before its window goes, unless a state has needed one."""
        held = self.table.held(row)
        for stop in [] if self.table.recurrent else sorted(marks.stops):
            seen = slice(window.first(stop), stop)
            if stop <= self.table.prefixes[row] and held[seen].all() and not kept[seen].all():
                self._keep(row, marks, stop)
        self.table.give_back(row, held & ~kept)
