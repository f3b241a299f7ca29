"""Which of a row's cells its sliding-window layers still need."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from jaxllm.engine.request import Request
from jaxllm.engine.scheduler.shifts import ContextShift

Columns = Bool[np.ndarray, " columns"]

# The next turn of a chat may part from a prompt, or from its reply, this far before its end.
SLACK = 48


@dataclass(frozen=True)
class Window:
    size: int
    block: int  # Attention reads whole blocks, and zero times another row's infinity would be NaN.

    @property
    def span(self) -> int:
        """The most cells that a row keeps for its end."""
        return self.size + SLACK + self.block

    def first(self, length: int) -> int:
        """The first column that the token after `length` others reads."""
        return max(length + 1 - self.size, 0) // self.block * self.block

    def edge(self, length: int) -> int:
        """Cells before this column have left the window of a row of that length."""
        return self.first(length - SLACK)

    def kept(self, request: Request, length: int) -> Columns:
        """Of the row of a request. A file must serve any prefix, so a text to save keeps all."""
        kept = np.full(length, request.save_prompt or request.save_end)
        prompt = slice(self.edge(len(request.tokens)), len(request.tokens))
        for columns in slice(self.edge(length), None), *(self._for_shifts(request) or [prompt]):
            kept[columns] = True
        return kept

    def usable(self, held: Columns, request: Request) -> int:
        """The longest prefix that the request can go on from, of a row that holds these cells."""
        count = len(held)
        for columns in self._for_shifts(request):
            if not held[columns].all():
                count = min(count, columns.start + int(held[columns].argmin()))
        while not (seen := held[self.first(count) : count]).all():
            count = self.first(count) + int(seen.argmin())
        return count

    def _for_shifts(self, request: Request) -> list[slice]:
        """The cells that a context shift can bring back into the window."""
        if not isinstance(shift := request.policy, ContextShift):
            return []
        if request.save_prompt or request.save_end:  # It may go on with any other shift or cut.
            return [slice(0, None)]
        # Blocks begin elsewhere after a shift, and a short tail lets the window reach the head.
        tail = slice(max(shift.context - self.size - self.block, 0), None)
        return [slice(self.first(shift.context - shift.discard), shift.keep), tail]
