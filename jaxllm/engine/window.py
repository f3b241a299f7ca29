"""What happens to a row as it fills.

An edit is made just before the token that needs it, and depends only on the row. Chunks and drafts
stop where `room` does, so every way of cutting up a text meets the same edits.
"""

from dataclasses import dataclass

from jaxllm import kv
from jaxllm.engine.pool import Pool
from jaxllm.errors import InputError
from jaxllm.options import Options


@dataclass(frozen=True)
class Window:
    """The plain one makes no edits: a sequence ends when its row is full."""

    context: int

    def room(self, length: int, next_position: int) -> int:
        """How many tokens a row takes before its next edit."""
        return self.context - length

    def make_room(self, pool: Pool, row: int) -> None:
        raise AssertionError("a sequence that cannot shift ends before its row overflows")


@dataclass(frozen=True)
class Rolling(Window):
    """Keeps the first `keep` tokens, drops the next `discard`, and shifts the rest down."""

    keep: int
    discard: int

    def make_room(self, pool: Pool, row: int) -> None:
        pool.edit(kv.remove, row, self.keep, self.keep + self.discard)
        pool.edit(kv.shift, row, self.keep + self.discard, -1, -self.discard)


@dataclass(frozen=True)
class Grouped(Window):
    """Self-extend: each `width` tokens, once evaluated, are squeezed into fewer positions."""

    factor: int
    width: int

    def _groups(self, length: int, next_position: int) -> int:
        return (length - next_position) // (self.width - self.width // self.factor)

    def room(self, length: int, next_position: int) -> int:
        start = self._groups(length, next_position) * (self.width // self.factor)
        return min(max(start + self.width - next_position, 0), self.context - length)

    def make_room(self, pool: Pool, row: int) -> None:
        groups = self._groups(pool.length(row), pool.next_position(row))
        narrow = self.width // self.factor
        start, end = groups * self.width, (groups + 1) * self.width
        pool.edit(kv.shift, row, groups * narrow, -1, start - groups * narrow)
        pool.edit(kv.divide, row, start, end, self.factor)
        pool.edit(kv.shift, row, end, -1, (groups + 1) * narrow - end)


def choose_window(options: Options, context: int, prompt_length: int, has_bos: bool) -> Window:
    if options.group_factor > 1:
        if options.context_shift:
            raise InputError("self-extend (group_factor) and context_shift cannot be used together")
        if options.group_width % options.group_factor:
            raise InputError("group_width must be a multiple of group_factor")
        return Grouped(context, options.group_factor, options.group_width)
    if not options.context_shift:
        return Window(context)
    # Attention leans on the first token, whatever it is, so that one always stays.
    keep = prompt_length if options.keep < 0 else max(options.keep + has_bos, 1)
    if keep >= context:
        raise InputError(f"keep is {keep} tokens, which leaves no room in a context of {context}")
    return Rolling(context, keep, max(1, int((context - keep) * options.discard)))
